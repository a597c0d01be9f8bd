"""Runs and recurring runs on Kubeflow Pipelines."""

import contextlib
import hashlib
import io
import json
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypedDict

from tfx_convoy.config.deployment import Target
from tfx_convoy.errors import ConvoyError, InputError, require_extra
from tfx_convoy.launchers.platform import refusal_in
from tfx_convoy.schedules.base import ParameterValue, Request, Schedule

if TYPE_CHECKING:
    from kfp import Client
    from kfp_server_api import V2beta1RecurringRun, V2beta1Trigger

_PAGE = 100
_UNDER_WAY = ("PENDING", "RUNNING", "CANCELING", "PAUSED")


class _RunArguments(TypedDict):
    """kfp's client takes these for one run and for a recurring run alike."""

    experiment_id: str
    pipeline_package_path: str
    pipeline_root: str
    params: dict[str, ParameterValue]
    service_account: str | None


class Kubeflow:
    target: Target = "kubeflow"

    def __init__(self, host: str, namespace: str | None) -> None:
        require_extra("kubeflow", "kfp", purpose="Kubeflow Pipelines")
        self._host = host.rstrip("/")
        self._namespace = namespace
        self._client: Client | None = None

    def submit(self, request: Request) -> str:
        with self._calling() as client:
            run = client.run_pipeline(job_name=request.name, **self._run_arguments(client, request))
        return f"{self._host}/#/runs/details/{run.run_id}"

    def schedules(self) -> list[Schedule]:
        with self._calling() as client:
            pages = [client.list_recurring_runs("", _PAGE, namespace=self._namespace)]
            while token := pages[-1].next_page_token:
                pages.append(client.list_recurring_runs(token, _PAGE, namespace=self._namespace))
        found = [each for page in pages for each in page.recurring_runs or ()]
        return [
            Schedule(
                each.recurring_run_id, each.display_name, _cron(each.trigger), _is_paused(each)
            )
            for each in found
        ]

    def apply(self, request: Request, name: str, cron: str, old: Schedule | None) -> None:
        """Kubeflow cannot change a recurring run, so a new one takes the old one's place."""
        facts = [request.file.read_text(), request.parameters, request.service_account, cron]
        description = f"tfx-convoy {hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]}"
        with self._calling() as client:
            if old and client.get_recurring_run(old.id).description == description:
                return
            if old:
                self._check_idle(client, old)
            # Paused, so that two never run at once, and the old one stays if this is refused.
            new = client.create_recurring_run(
                job_name=name,
                description=description,
                cron_expression=f"0 {cron}",  # It counts seconds too.
                max_concurrency=1,
                no_catchup=True,
                enabled=old is None,
                **self._run_arguments(client, request),
            )
            if old:
                client.delete_recurring_run(old.id)
            if old and not old.is_paused:
                client.enable_recurring_run(new.recurring_run_id)

    def set_paused(self, schedule: Schedule, is_paused: bool) -> None:
        with self._calling() as client:
            (client.disable_recurring_run if is_paused else client.enable_recurring_run)(
                schedule.id
            )

    def delete(self, schedule: Schedule) -> None:
        with self._calling() as client:
            self._check_idle(client, schedule)
            client.delete_recurring_run(schedule.id)

    def _check_idle(self, client: "Client", schedule: Schedule) -> None:
        own = {"operation": "EQUALS", "key": "recurring_run_id", "stringValue": schedule.id}
        page = client.list_runs(
            sort_by="created_at desc",
            namespace=self._namespace,
            filter=json.dumps({"predicates": [own]}),
        )
        if any(run.state in _UNDER_WAY for run in page.runs or ()):
            raise InputError(
                f"a run of {schedule.name} is under way, and Kubeflow would end it with its "
                "schedule; pause the schedule, and come back when the run is over"
            )

    def _run_arguments(self, client: "Client", request: Request) -> _RunArguments:
        experiment = client.create_experiment(request.name, namespace=self._namespace)
        return {
            "experiment_id": experiment.experiment_id,
            "pipeline_package_path": str(request.file),
            # The backend never reads the root in the file, and would take the cluster's default.
            "pipeline_root": request.spec["defaultPipelineRoot"],
            "params": request.parameters,
            "service_account": request.service_account,
        }

    @contextlib.contextmanager
    def _calling(self) -> Iterator["Client"]:
        import kfp
        from kfp_server_api import ApiException
        from urllib3.exceptions import HTTPError

        # The client prints links and a warning about its version, whoever calls it.
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            try:
                self._client = self._client or kfp.Client(
                    self._host,
                    namespace=self._namespace or "kubeflow",
                    existing_token=os.environ.get("KFP_TOKEN"),
                )
                yield self._client
            except (HTTPError, TimeoutError):
                raise ConvoyError(
                    f"Kubeflow Pipelines does not answer at {self._host}; check --host"
                ) from None
            except ApiException as error:
                advice = (
                    "; set KFP_TOKEN, and give --namespace" if error.status in (401, 403) else ""
                )
                reason = refusal_in(error.body, error.reason)
                raise InputError(
                    f"Kubeflow Pipelines refused the request: {reason}{advice}"
                ) from None


def _cron(trigger: "V2beta1Trigger") -> str:
    if trigger.cron_schedule:
        return str(trigger.cron_schedule.cron.removeprefix("0 "))
    return f"every {trigger.periodic_schedule.interval_second} s"


def _is_paused(recurring_run: "V2beta1RecurringRun") -> bool:
    return bool(recurring_run.status == "DISABLED" or recurring_run.mode == "DISABLE")
