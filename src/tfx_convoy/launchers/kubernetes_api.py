"""Requests to Kubernetes, with the official client's configuration and connections.

The client's own calls differ between its versions, and the one that TFX pins cannot read a Job's
failure policy. So objects stay plain JSON.
"""

import functools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import yaml

from tfx_convoy.errors import InputError, require_extra
from tfx_convoy.launchers.kubernetes_objects import Object
from tfx_convoy.launchers.platform import PassingError, refusal_in

if TYPE_CHECKING:
    from kubernetes.client import ApiClient

_REQUEST_SECONDS = 30
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PATHS = {
    "Job": "/apis/batch/v1/namespaces/{}/jobs",
    "TFJob": "/apis/kubeflow.org/v1/namespaces/{}/tfjobs",
    "TrainJob": "/apis/trainer.kubeflow.org/v1alpha1/namespaces/{}/trainjobs",
    "InferenceService": "/apis/serving.kserve.io/v1beta1/namespaces/{}/inferenceservices",
    "NetworkPolicy": "/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies",
    "Service": "/api/v1/namespaces/{}/services",
    "Pod": "/api/v1/namespaces/{}/pods",
    "Event": "/api/v1/namespaces/{}/events",
}


class NotFoundError(InputError):
    pass


class ConflictError(InputError):
    pass


class Api:
    def __init__(self, context: str | None, namespace: str | None) -> None:
        self._context, self._namespace = context, namespace

    @functools.cached_property
    def _connection(self) -> tuple["ApiClient", str]:
        """Return the client and the namespace."""
        require_extra("kubernetes", "kubernetes", purpose="Kubernetes")
        from kubernetes import client, config

        context, configuration = self._context, client.Configuration()
        file = os.environ.get("KUBECONFIG")
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not (file or context):
                config.load_incluster_config(configuration)
                usual = _POD_NAMESPACE.read_text()
            else:
                config.load_kube_config(file, context, configuration)
                contexts, current = config.list_kube_config_contexts(file)
                chosen = next((c for c in contexts if c["name"] == context), current)
                usual = chosen["context"].get("namespace", "default")
        except (config.ConfigException, OSError, yaml.YAMLError) as error:
            raise InputError(f"there is no way into Kubernetes: {error}; set KUBECONFIG") from None
        configuration.retries = 0
        return client.ApiClient(configuration), self._namespace or usual

    def call(
        self, method: str, kind: str, name: str = "", body: Object | None = None, **query: str
    ) -> Any:
        api, namespace = self._connection
        from urllib3.exceptions import HTTPError

        host, path = api.configuration.host, f"{_PATHS[kind].format(namespace)}/{name}".rstrip("/")
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        # Asked for each time, since that also renews a token that has expired.
        logins = api.configuration.auth_settings().values()
        headers = {each["key"]: each["value"] for each in logins if each["value"]}
        try:
            response = api.rest_client.pool_manager.request(
                method,
                f"{host}{path}?{urlencode(query)}",
                body=body and json.dumps(body),
                headers=headers | {"Accept": "application/json", "Content-Type": content},
                timeout=_REQUEST_SECONDS,
            )
        except HTTPError as error:
            cause = type(getattr(error, "reason", error)).__name__
            raise PassingError(f"Kubernetes at {host} is out of reach ({cause})") from None
        if response.status < 300:
            return json.loads(response.data)
        reason = refusal_in(response.data, response.reason)
        if response.status in (408, 429) or response.status >= 500:
            raise PassingError(f"Kubernetes is not answering: {reason}")
        if response.status == 403 and " cannot " in reason:
            reason += "; infra/kubernetes/rbac.yaml lists the rights needed"
        error_kind = {404: NotFoundError, 409: ConflictError}.get(response.status, InputError)
        raise error_kind(f"Kubernetes refused a request for a {kind}: {reason}")
