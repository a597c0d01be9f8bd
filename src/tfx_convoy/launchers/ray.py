"""Runs a job on an existing Ray cluster, through its Jobs API."""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypedDict

from tfx_convoy.config.clusters import USUAL_RAY_ADDRESS, Ray
from tfx_convoy.errors import InputError, StoppedError, require_extra
from tfx_convoy.launchers.platform import JobState, PassingError
from tfx_convoy.launchers.ray_driver import WAITING, RayPlan
from tfx_convoy.run.launch import Launch

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

_HTTP_STATUS = re.compile(r"status code (\d+)")
_ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
_REQUEST_SECONDS = 60


class _Submission(TypedDict):
    submission_id: str
    entrypoint: str
    runtime_env: dict[str, object]


def _connect(address: str) -> "JobSubmissionClient":
    """Ray's client would prefer those variables to its argument, and wait for ever."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):  # type: ignore[misc]
        def _do_request(self, *args: object, **kwargs: object) -> object:
            return super()._do_request(*args, **{"timeout": _REQUEST_SECONDS} | kwargs)

    hidden = {name: os.environ.pop(name) for name in _ADDRESS_VARIABLES if name in os.environ}
    try:
        return Client(address)
    finally:
        os.environ.update(hidden)


class RayPlatform:
    def __init__(self, settings: Ray) -> None:
        self._settings = settings
        self._client: JobSubmissionClient | None = None
        self._is_placed = False

    def render(self, launch: Launch) -> str:
        request = {"address": self._settings.address, "plan": self._plan(launch).model_dump()}
        return json.dumps({**request, **self._request(launch)}, indent=2)

    def submit(self, launch: Launch) -> None:
        with self._calling() as client:
            client.submit_job(**self._request(launch))

    def look(self, launch: Launch) -> JobState | None:
        with self._calling() as client:
            info = client.get_job_info(launch.name)
            state, words = info.status.value, (info.message or "").partition(", last available")[0]
            if state == "STOPPED" or info.driver_exit_code == StoppedError.exit_code:
                return JobState("cancelled", "it was stopped, or reached its time limit")
            if info.status.is_terminal():
                return JobState("ended", words, info.driver_exit_code)
            if state == "PENDING" or self._is_placed:
                return JobState("live")
            lines = client.get_job_logs(launch.name).splitlines()
            waits = [line.removeprefix(WAITING) for line in lines if line.startswith(WAITING)]
            self._is_placed = "" in waits
            return JobState("live", waits[-1] if waits else "")
        return None

    def cancel(self, launch: Launch) -> None:
        with self._calling() as client:
            client.stop_job(launch.name)

    def output(self, launch: Launch) -> str:
        with self._calling() as client:
            return str(client.get_job_logs(launch.name))
        return ""

    def _plan(self, launch: Launch) -> RayPlan:
        settings, each = self._settings, self._settings.resources
        amounts = {"CPU": each.cpus or 1, "GPU": each.gpus, "TPU": each.tpus}
        amounts["memory"] = int(each.memory_gb * 2**30) if each.memory_gb else None
        labels = {"ray.io/accelerator-type": each.accelerator_type}
        labels["ray.io/market-type"] = "spot" if each.spot else None
        return RayPlan(
            nodes=launch.job.agents,
            bundle={name: float(n * settings.workers_per_node) for name, n in amounts.items() if n}
            | settings.native,
            labels={name: value for name, value in labels.items() if value},
            command=launch.command,
            env=settings.env,
            may_lack_nodes=bool(launch.job.distribution.min_workers),
            most_relaunches=launch.job.recovery.max_restarts + 1,
            time_limit_minutes=each.time_limit_minutes,
        )

    def _request(self, launch: Launch) -> _Submission:
        driver = [self._settings.python, "-P", "-m", "tfx_convoy.launchers.ray_driver"]
        return {
            "submission_id": launch.name,
            "entrypoint": shlex.join([*driver, self._plan(launch).model_dump_json()]),
            "runtime_env": dict(self._settings.runtime_env),
        }

    @contextlib.contextmanager
    def _calling(self) -> Iterator["JobSubmissionClient"]:
        """The block ends quietly if there is no such job."""
        require_extra("ray", "ray", purpose="launcher ray")
        address = self._settings.address
        if address == USUAL_RAY_ADDRESS:
            address = next(filter(None, map(os.environ.get, _ADDRESS_VARIABLES)), address)
        try:
            self._client = self._client or _connect(address)
            yield self._client
        except OSError as error:
            if "Authentication" in type(error).__name__:
                raise InputError(
                    f"Ray at {address} wants a token; set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN, "
                    "or RAY_AUTH_MODE=disabled if it has none"
                ) from None
            raise PassingError(
                f"Ray at {address} is out of reach ({type(error).__name__}); "
                "check the address, which is its dashboard's"
            ) from None
        except Exception as error:
            status = int(match[1]) if (match := _HTTP_STATUS.search(str(error))) else 400
            if status == 404 and self._client:
                return
            reason = str(error).strip().rstrip(".").strip().splitlines()[-1]
            if status == 429 or status >= 500:
                raise PassingError(f"Ray is not answering: {reason}") from None
            raise InputError(f"Ray refused the request: {reason}") from None
