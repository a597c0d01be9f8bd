"""KServe: an InferenceService's rolled-out revision is stable, and its latest is the canary."""

import time
from collections.abc import Callable, Mapping

from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.launchers.kubernetes_api import Api, NotFoundError
from tfx_convoy.launchers.kubernetes_objects import Object
from tfx_convoy.serving.platforms.options import KServe
from tfx_convoy.serving.registry import Registry

_KIND = "InferenceService"
_LABELS, _REPLACES = "tfx-convoy/labels", "tfx-convoy/replaces"
_POLL_SECONDS = 0.5


class KServePlatform:
    def __init__(self, settings: KServe, registry: Registry, say: Callable[[str], None]) -> None:
        if "://" not in registry.base_path:
            raise InputError(
                f"KServe cannot read {registry.base_path}; push to gs:// or s3://, or give "
                'served_from="pvc://CLAIM/FOLDER"'
            )
        self._settings, self._registry, self._say = settings, registry, say
        self._call = Api(settings.context, settings.namespace).call

    def point(self, labels: Mapping[str, int]) -> None:
        """KServe splits traffic only between its last rollout and its latest revision."""
        stable, canary = labels["stable"], labels["canary"]
        now = self._note(self._found(), _LABELS).split()
        # A second number shows that the first had been rolled out.
        if canary == stable or now[:1] != [str(stable)] or len(now) == 1:
            self._roll_out([stable])
        if canary != stable:
            self._roll_out([stable, canary])

    def forget(self, version: int) -> None:
        """Knative collects the revisions that get no traffic."""

    def _found(self) -> Object:
        try:
            return dict(self._call("GET", _KIND, self._settings.name))
        except NotFoundError:
            return {}

    @staticmethod
    def _note(service: Object, name: str) -> str:
        return str(service.get("metadata", {}).get("annotations", {}).get(name, ""))

    @staticmethod
    def _revision(service: Object, which: str) -> str:
        predictor = service.get("status", {}).get("components", {}).get("predictor", {})
        return str(predictor.get(f"latest{which}Revision", ""))

    def _roll_out(self, versions: list[int]) -> None:
        settings, service, wanted = self._settings, self._found(), " ".join(map(str, versions))
        if self._note(service, _LABELS) != wanted:
            # The status has no generation of this object's, so a new revision shows the change.
            notes = {_LABELS: wanted, _REPLACES: self._revision(service, "Created")}
            notes["serving.kserve.io/enable-tag-routing"] = "true"
            uri = self._registry.base_path_of(versions[-1])
            predictor: Object = {
                "model": {"modelFormat": {"name": "tensorflow"}, "storageUri": uri},
            }
            if len(versions) > 1:
                predictor["canaryTrafficPercent"] = settings.canary_percent
            elif service:
                predictor["canaryTrafficPercent"] = None  # A merge patch removes the field.
            if settings.service_account:
                predictor["serviceAccountName"] = settings.service_account
            body = {
                "apiVersion": "serving.kserve.io/v1beta1",
                "kind": _KIND,
                "metadata": {"name": settings.name, "annotations": notes},
                "spec": {"predictor": predictor},
            }
            method, name = ("PATCH", settings.name) if service else ("POST", "")
            self._call(method, _KIND, name, body, fieldValidation="Strict")
        self._say(f"Waiting for KServe to serve version {versions[-1]}.")
        self._await("Rolledout" if len(versions) == 1 else "Ready")

    def _await(self, stage: str) -> None:
        deadline = time.monotonic() + self._settings.timeout_seconds
        while True:
            service = self._found()
            status, created = service.get("status", {}), self._revision(service, "Created")
            model = status.get("modelStatus", {})
            cause = model.get("lastFailureInfo", {}).get("message", "it gives no reason")
            if status.get("deploymentMode") in ("RawDeployment", "Standard", "ModelMesh"):
                raise InputError(
                    "only KServe's Knative mode can hold a canary; deploy in that mode"
                )
            if created and created != self._note(service, _REPLACES):
                if self._revision(service, stage) == created:
                    return
                if model.get("transitionStatus") == "BlockedByFailedLoad":
                    raise ConvoyError(f"KServe could not load it: {cause}")
            if time.monotonic() > deadline:
                limit = self._settings.timeout_seconds
                raise ConvoyError(f"KServe has not served it in {limit:g} s: {cause}")
            time.sleep(_POLL_SECONDS)
