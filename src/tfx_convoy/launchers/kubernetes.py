"""An Indexed Job or a TFJob, through the official client.

Objects stay plain JSON: the client's version that TFX pins cannot read a Job's failure policy.
"""

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import Any

import yaml

from tfx_convoy.config.clusters import Kubernetes
from tfx_convoy.errors import InputError, require_extra
from tfx_convoy.launchers.kubernetes_objects import LABEL, LASTING_EXIT_CODES, Object, objects_for
from tfx_convoy.launchers.platform import JobState, PassingError, refusal_in
from tfx_convoy.run.launch import Launch

_REQUEST_SECONDS = 30
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PATHS = {
    "Job": "/apis/batch/v1/namespaces/{}/jobs",
    "TFJob": "/apis/kubeflow.org/v1/namespaces/{}/tfjobs",
    "NetworkPolicy": "/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies",
    "Service": "/api/v1/namespaces/{}/services",
    "Pod": "/api/v1/namespaces/{}/pods",
    "Event": "/api/v1/namespaces/{}/events",
}
_NO_IMAGE = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")


class _NotFoundError(InputError):
    pass


class _ConflictError(InputError):
    pass


class KubernetesPlatform:
    def __init__(self, settings: Kubernetes) -> None:
        self._settings = settings
        self._kind = "TFJob" if settings.tfjob else "Job"

    def render(self, launch: Launch) -> str:
        return str(yaml.safe_dump_all(objects_for(launch, self._settings), sort_keys=False)).strip()

    def submit(self, launch: Launch) -> None:
        *others, job = objects_for(launch, self._settings)
        try:
            self._create(job, dryRun="All")  # so that a refusal leaves nothing behind
        except _NotFoundError as error:
            remedy = "install Kubeflow's training operator, or leave out tfjob"
            raise InputError(f"{error}; {remedy}" if self._settings.tfjob else str(error)) from None
        for other in others:
            with contextlib.suppress(_ConflictError):
                self._create(other)
        made = self._create(job)
        owner = {key: made[key] for key in ("apiVersion", "kind")}
        owner |= {key: made["metadata"][key] for key in ("name", "uid")}
        for other in others:  # which are then deleted with the job
            self._call(
                "PATCH", other["kind"], launch.name, {"metadata": {"ownerReferences": [owner]}}
            )

    def look(self, launch: Launch) -> JobState | None:
        try:
            job = self._call("GET", self._kind, launch.name)
        except _NotFoundError:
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
            return JobState("live", "the job is suspended")
        return _waiting(pods) if pods else JobState("live", self._creation_problem(launch))

    def cancel(self, launch: Launch) -> None:
        with contextlib.suppress(_NotFoundError):
            self._call("DELETE", self._kind, launch.name, propagationPolicy="Background")

    def output(self, launch: Launch) -> str:
        return "\n".join(
            f"{pod} ended with {end['exitCode']}: {end.get('message') or end.get('reason')}"
            for pod, end in _container_states(self._pods(launch), "terminated")
            if end["exitCode"]
        )

    def _pods(self, launch: Launch) -> list[Object]:
        return list(self._call("GET", "Pod", labelSelector=f"{LABEL}={launch.name}")["items"])

    def _creation_problem(self, launch: Launch) -> str:
        """A quota or a policy that refuses the Pods shows only in an event."""
        selector = f"involvedObject.name={launch.name},type=Warning"
        events = self._call("GET", "Event", fieldSelector=selector)["items"]
        # Each try names another Pod.
        return min((e.get("message", "").split("forbidden: ")[-1] for e in events), default="")

    def _create(self, body: Object, **query: str) -> Any:
        return self._call("POST", body["kind"], "", body, fieldValidation="Strict", **query)

    @functools.cached_property
    def _connection(self) -> tuple[Any, str]:
        """The client and the namespace."""
        require_extra("kubernetes", "kubernetes", purpose="launcher kubernetes")
        from kubernetes import client, config

        settings, configuration = self._settings, client.Configuration()
        file = os.environ.get("KUBECONFIG")
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not (file or settings.context):
                config.load_incluster_config(configuration)
                usual = _POD_NAMESPACE.read_text()
            else:
                config.load_kube_config(file, settings.context, configuration)
                contexts, current = config.list_kube_config_contexts(file)
                chosen = next((c for c in contexts if c["name"] == settings.context), current)
                usual = chosen["context"].get("namespace", "default")
        except (config.ConfigException, OSError, yaml.YAMLError) as error:
            raise InputError(f"there is no way into Kubernetes: {error}; set KUBECONFIG") from None
        configuration.retries = 0
        return client.ApiClient(configuration), settings.namespace or usual

    def _call(
        self, method: str, kind: str, name: str = "", body: Object | None = None, **query: str
    ) -> Any:
        api, namespace = self._connection
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            response = api.call_api(
                f"{_PATHS[kind].format(namespace)}/{name}".rstrip("/"),
                method,
                query_params=list(query.items()),
                header_params={"Accept": "application/json", "Content-Type": content},
                body=body,
                auth_settings=["BearerToken"],
                _return_http_data_only=True,
                _preload_content=False,
                _request_timeout=_REQUEST_SECONDS,
            )
            return json.loads(response.data)
        except HTTPError as error:
            cause = type(getattr(error, "reason", error)).__name__
            raise PassingError(
                f"Kubernetes at {api.configuration.host} is out of reach ({cause})"
            ) from None
        except ApiException as error:
            reason = refusal_in(error)
            if error.status in (408, 429) or error.status >= 500:
                raise PassingError(f"Kubernetes is not answering: {reason}") from None
            advice = (
                "; infra/kubernetes/rbac.yaml lists the rights needed"
                if " cannot " in reason
                else ""
            )
            error_kind = {404: _NotFoundError, 409: _ConflictError}.get(error.status, InputError)
            raise error_kind(
                f"Kubernetes refused a request for a {kind}: {reason}{advice}"
            ) from None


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
