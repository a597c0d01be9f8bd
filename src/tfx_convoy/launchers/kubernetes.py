"""Runs a job on Kubernetes, as an Indexed Job, a TrainJob or a TFJob."""

import contextlib
import time
from collections.abc import Iterable

import yaml

from tfx_convoy.config.clusters import Kubernetes
from tfx_convoy.errors import InputError, RelaunchError
from tfx_convoy.launchers.kubernetes_api import Api, ConflictError, NotFoundError
from tfx_convoy.launchers.kubernetes_objects import LABEL, LASTING_EXIT_CODES, Object, objects_for
from tfx_convoy.launchers.platform import JobState
from tfx_convoy.run.launch import Launch

_NO_IMAGE = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_OWNER_LABELS = (LABEL, "controller-uid", "batch.kubernetes.io/controller-uid")
_TRACKED = "batch.kubernetes.io/job-tracking"
_AFTER_GRACE_SECONDS = 5
_WITHOUT_OPERATOR = {
    "TFJob": "; install Kubeflow's training operator, or leave out tfjob",
    "TrainJob": "; install Kubeflow Trainer, or leave out runtime",
}


class KubernetesPlatform:
    def __init__(self, settings: Kubernetes) -> None:
        self._settings = settings
        self._kind = settings.job_kind
        self._call = Api(settings.context, settings.namespace).call
        self._ending_since: dict[str, float] = {}

    def render(self, launch: Launch) -> str:
        return str(yaml.safe_dump_all(objects_for(launch, self._settings), sort_keys=False)).strip()

    def submit(self, launch: Launch) -> None:
        *others, job = objects_for(launch, self._settings)
        try:
            self._create(job, dryRun="All")  # A refusal then leaves nothing behind.
        except NotFoundError as error:
            raise InputError(f"{error}{_WITHOUT_OPERATOR.get(self._kind, '')}") from None
        for other in others:
            with contextlib.suppress(ConflictError):
                self._create(other)
        made = self._create(job)
        owner = {key: made[key] for key in ("apiVersion", "kind")}
        owner |= {key: made["metadata"][key] for key in ("name", "uid")}
        for other in others:  # They are then deleted with the job.
            self._call(
                "PATCH", other["kind"], launch.name, {"metadata": {"ownerReferences": [owner]}}
            )

    def look(self, launch: Launch) -> JobState | None:
        try:
            job = self._call("GET", self._kind, launch.name)
        except NotFoundError:
            return None
        conditions = job.get("status", {}).get("conditions") or []
        holding = {each["type"]: each for each in conditions if each["status"] == "True"}
        if holding.keys() & {"Complete", "Succeeded"}:
            return JobState("ended", "it is complete", 0)
        pods = self._pods(launch)
        if failed := holding.get("Failed"):
            words = f"{failed.get('reason')}: {failed.get('message')}"
            codes = [end["exitCode"] for _, end in _container_states(pods, "terminated")]
            lasting = max((code for code in codes if code in LASTING_EXIT_CODES), default=None)
            return JobState("cancelled" if "deadline" in words.lower() else "ended", words, lasting)
        if "Suspended" in holding:
            queue = self._settings.queue
            return JobState(
                "live", f"it is in Kueue's queue {queue}" if queue else "the job is suspended"
            )
        try:
            self._let_go_of(pod for pod in pods if self._holds_up_its_replacement(pod))
        except InputError as error:
            return JobState("live", f"a Pod's replacement is late: {error}")
        return _waiting(pods) if pods else JobState("live", self._creation_problem(launch))

    def cancel(self, launch: Launch) -> None:
        with contextlib.suppress(NotFoundError):
            self._call("DELETE", self._kind, launch.name, propagationPolicy="Background")

    def output(self, launch: Launch) -> str:
        return "\n".join(
            f"{pod} ended with {end['exitCode']}: {end.get('message') or end.get('reason')}"
            for pod, end in _container_states(self._pods(launch), "terminated")
            if end["exitCode"]
        )

    def _holds_up_its_replacement(self, pod: Object) -> bool:
        """A Job waits longer after each preemption, and for ever for a Pod on a dead node."""
        about, status = pod["metadata"], pod["status"]
        if _TRACKED not in about.get("finalizers", []):
            return False
        if status.get("phase") == "Failed":
            codes = [end["exitCode"] for _, end in _container_states([pod], "terminated")]
            conditions = [(each["type"], each["status"]) for each in status.get("conditions", [])]
            return RelaunchError.exit_code in codes or ("DisruptionTarget", "True") in conditions
        if "deletionTimestamp" not in about or status.get("phase") == "Succeeded":
            return False
        waited = time.monotonic() - self._ending_since.setdefault(about["uid"], time.monotonic())
        return bool(waited > about["deletionGracePeriodSeconds"] + _AFTER_GRACE_SECONDS)

    def _let_go_of(self, pods: Iterable[Object]) -> None:
        """The Job then starts another at once. The Pod is still deleted with the Job."""
        for about in (pod["metadata"] for pod in pods):
            change: Object = {"labels": dict.fromkeys(_OWNER_LABELS)}
            if "deletionTimestamp" not in about:  # The Job would otherwise not hear of the change.
                owners = about["ownerReferences"]
                change["ownerReferences"] = [owner | {"controller": False} for owner in owners]
            with contextlib.suppress(NotFoundError):
                self._call("PATCH", "Pod", about["name"], {"metadata": change})

    def _pods(self, launch: Launch) -> list[Object]:
        return list(self._call("GET", "Pod", labelSelector=f"{LABEL}={launch.name}")["items"])

    def _creation_problem(self, launch: Launch) -> str:
        """A quota or a policy that refuses the Pods shows only in an event."""
        selector = f"involvedObject.name={launch.name},type=Warning"
        events = self._call("GET", "Event", fieldSelector=selector)["items"]
        # Each try names another Pod.
        return min((e.get("message", "").split("forbidden: ")[-1] for e in events), default="")

    def _create(self, body: Object, **query: str) -> Object:
        return dict(self._call("POST", body["kind"], "", body, fieldValidation="Strict", **query))


def _container_states(pods: list[Object], state: str) -> list[tuple[str, Object]]:
    return [
        (pod["metadata"]["name"], container["state"][state])
        for pod in pods
        for container in pod["status"].get("containerStatuses", [])
        if state in container.get("state", {})
    ]


def _waiting(pods: list[Object]) -> JobState:
    for _, wait in _container_states(pods, "waiting"):
        if wait.get("reason") in _NO_IMAGE:
            advice = "check the image's name, and that the cluster may pull it"
            return JobState("hopeless", f"{wait.get('message', wait['reason'])}; {advice}")
        if wait.get("reason") == "CreateContainerConfigError":
            return JobState("hopeless", wait.get("message") or wait["reason"])
    conditions = [each for pod in pods for each in pod["status"].get("conditions", [])]
    # An autoscaler may yet add a node, so this is not hopeless.
    unscheduled = [each for each in conditions if each.get("reason") == "Unschedulable"]
    return JobState("live", unscheduled[0].get("message", "no node fits") if unscheduled else "")
