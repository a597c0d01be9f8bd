"""Vertex AI: versions in the Model Registry with aliases, and an Endpoint with a traffic split."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tfx_convoy.errors import ConvoyError, InputError, require_extra
from tfx_convoy.launchers.google_api import REQUEST_SECONDS, connect, translated
from tfx_convoy.serving.platforms.options import VertexEndpoint
from tfx_convoy.serving.registry import Registry

if TYPE_CHECKING:
    from google.api_core.operation import Operation
    from google.cloud.aiplatform_v1 import Endpoint, Model

_PORT = 8080


class VertexServing:
    def __init__(
        self, settings: VertexEndpoint, registry: Registry, say: Callable[[str], None]
    ) -> None:
        require_extra("vertex", "google.cloud.aiplatform_v1", purpose="a push to Vertex AI")
        from google.api_core.exceptions import NotFound
        from google.cloud.aiplatform_v1 import EndpointServiceClient, ModelServiceClient

        if not registry.base_path.startswith("gs://"):
            raise InputError(
                f"Vertex AI reads models only from gs://, and not from {registry.base_path}; "
                "push there, or give served_from"
            )
        self._settings, self._registry, self._say, self._absent = settings, registry, say, NotFound
        self._models = connect(ModelServiceClient, settings.region, settings.emulator)
        self._endpoints = connect(EndpointServiceClient, settings.region, settings.emulator)
        self._parent = f"projects/{settings.project}/locations/{settings.region}"
        self._model = f"{self._parent}/models/{settings.name}"
        self._endpoint = f"{self._parent}/endpoints/{settings.name}"

    def point(self, labels: Mapping[str, int]) -> None:
        with translated():
            versions = {number: self._registered(number) for number in sorted({*labels.values()})}
            ids = {number: self._deployed(number, name) for number, name in versions.items()}
            stable, canary = ids[labels["stable"]], ids[labels["canary"]]
            share = self._settings.canary_percent if canary != stable else 0
            split = {canary: share} | {stable: 100 - share}
            endpoint = {"name": self._endpoint, "traffic_split": split}
            request = {"endpoint": endpoint, "update_mask": {"paths": ["traffic_split"]}}
            self._endpoints.update_endpoint(request, timeout=REQUEST_SECONDS)
            # Whoever asks the registry for no version gets the default one.
            for alias, number in {**labels, "default": labels["stable"]}.items():
                request = {"name": versions[number], "version_aliases": [alias]}
                self._models.merge_version_aliases(request, timeout=REQUEST_SECONDS)
            for each in self._found_endpoint().deployed_models:
                if each.id not in split and each.display_name.startswith(self._title("")):
                    request = {"endpoint": self._endpoint, "deployed_model_id": each.id}
                    self._wait(self._endpoints.undeploy_model, request)

    def forget(self, version: int) -> None:
        with translated():
            if found := self._found_model(f"{self._model}@v{version}"):
                name = f"{self._model}@{found.version_id}"
                self._wait(self._models.delete_model_version, {"name": name})

    def _title(self, version: object) -> str:
        return f"{self._settings.name}-v{version}"

    def _wait(self, start: Callable[..., "Operation"], request: Mapping[str, object]) -> Any:
        limit = self._settings.timeout_seconds
        try:
            return start(request, timeout=REQUEST_SECONDS).result(limit)
        except concurrent.futures.TimeoutError:
            raise ConvoyError(f"Vertex AI has not finished in {limit:g} s; try again") from None

    def _found_model(self, name: str) -> "Model | None":
        with contextlib.suppress(self._absent):
            return self._models.get_model(name=name, timeout=REQUEST_SECONDS)
        return None

    def _found_endpoint(self) -> "Endpoint":
        with contextlib.suppress(self._absent):
            return self._endpoints.get_endpoint(name=self._endpoint, timeout=REQUEST_SECONDS)
        name = self._settings.name
        request = {"parent": self._parent, "endpoint_id": name, "endpoint": {"display_name": name}}
        return self._wait(self._endpoints.create_endpoint, request)

    def _registered(self, version: int) -> str:
        """Return the resource's name. Our number is an alias, since Vertex AI counts by itself."""
        if found := self._found_model(f"{self._model}@v{version}"):
            return f"{self._model}@{found.version_id}"
        name = self._settings.name
        container = {
            "image_uri": self._settings.image,
            "command": ["tensorflow_model_server"],
            "args": [
                f"--model_name={name}",
                "--model_base_path=$(AIP_STORAGE_URI)",
                f"--rest_api_port={_PORT}",
            ],
            "ports": [{"container_port": _PORT}],
            "predict_route": f"/v1/models/{name}:predict",
            "health_route": f"/v1/models/{name}/metadata",
        }
        model = {
            "display_name": name,
            "version_aliases": [f"v{version}"],
            "artifact_uri": self._registry.base_path_of(version),
            "container_spec": container,
        }
        place = (
            {"parent_model": self._model} if self._found_model(self._model) else {"model_id": name}
        )
        made = self._wait(
            self._models.upload_model, {"parent": self._parent, "model": model} | place
        )
        return f"{self._model}@{made.model_version_id}"

    def _deployed(self, version: int, model: str) -> str:
        """With no split in the request, it gets no traffic yet."""
        settings, endpoint = self._settings, self._found_endpoint()
        for each in endpoint.deployed_models:
            if each.display_name == self._title(version):
                return str(each.id)
        self._say(f"Deploying version {version} to {self._endpoint}.")
        resources = {
            "machine_spec": {"machine_type": settings.machine_type},
            "min_replica_count": settings.min_replicas,
            "max_replica_count": max(settings.min_replicas, settings.max_replicas),
        }
        deployed = {
            "model": model,
            "display_name": self._title(version),
            "dedicated_resources": resources,
            "service_account": settings.service_account,
        }
        request = {"endpoint": self._endpoint, "deployed_model": deployed}
        return str(self._wait(self._endpoints.deploy_model, request).deployed_model.id)
