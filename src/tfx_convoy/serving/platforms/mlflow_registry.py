"""MLflow: versions of a registered model, with the labels as aliases."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import yaml

from tfx_convoy.errors import ConvoyError, InputError, require_extra
from tfx_convoy.run import rundir
from tfx_convoy.run.training_record import DEFAULT_SIGNATURE, NAMED_SIGNATURE
from tfx_convoy.serving.platforms.options import MlflowRegistry
from tfx_convoy.serving.registry import Registry
from tfx_convoy.storage import Store
from tfx_convoy.system.scratch import scratch_folder

if TYPE_CHECKING:
    from mlflow.entities.model_registry import ModelVersion

_TAG, _URI = "tfx_convoy.version", "MLFLOW_TRACKING_URI"
_EXPERIMENT = "tfx-convoy pushes"


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except (MlflowException, OSError) as error:
        cause = str(error).replace(os.environ[_URI], _URI)  # The URI may hold a password.
        raise ConvoyError(f"MLflow failed: {cause:.500}") from None


class MlflowPlatform:
    def __init__(self, settings: MlflowRegistry, registry: Registry) -> None:
        require_extra("mlflow", "mlflow", purpose="a push to MLflow")
        from mlflow import MlflowClient

        if not os.environ.get(_URI):
            raise InputError(f"{registry.store.root} is served through MLflow; set {_URI}")
        self._name, self._registry = settings.name, registry
        with _translated():
            self._client = MlflowClient()

    def point(self, labels: Mapping[str, int]) -> None:
        with _translated():
            versions = {number: self._registered(number) for number in sorted({*labels.values()})}
            for label, number in labels.items():
                self._client.set_registered_model_alias(self._name, label, versions[number])

    def forget(self, version: int) -> None:
        with _translated():
            if found := self._found(version):
                self._client.delete_model_version(self._name, found.version)

    def _found(self, version: int) -> "ModelVersion | None":
        tagged = self._client.search_model_versions(f"tags.`{_TAG}` = '{version}'")
        return next((each for each in tagged if each.name == self._name), None)

    def _registered(self, version: int) -> str:
        from mlflow.exceptions import MlflowException

        if found := self._found(version):
            return str(found.version)
        client = self._client
        try:
            client.create_registered_model(self._name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        known = client.get_experiment_by_name(_EXPERIMENT)
        experiment = known.experiment_id if known else client.create_experiment(_EXPERIMENT)
        run = client.create_run(experiment, run_name=f"{self._name} {version}").info
        with scratch_folder() as (scratch, _):
            rundir.publish_model(self._registry.store, str(version), Store(scratch), "saved_model")
            Store(scratch).write("MLmodel", self._description(version))
            client.log_artifacts(run.run_id, scratch, "model")
        client.set_terminated(run.run_id)
        source, tags = f"{run.artifact_uri}/model", {_TAG: str(version)}
        return str(client.create_model_version(self._name, source, run.run_id, tags).version)

    def _description(self, version: int) -> bytes:
        """MLflow's flavor for a SavedModel with signatures. Its own writer takes only objects."""
        from tfx_convoy.serving import graph  # It imports TensorFlow.

        signatures = graph.read_meta_graph(
            Store(self._registry.store.url(str(version)))
        ).signature_def
        flavor = {
            "model_type": "tf1-estimator",
            "saved_model_dir": "saved_model",
            "meta_graph_tags": ["serve"],
            "signature_def_key": NAMED_SIGNATURE
            if NAMED_SIGNATURE in signatures
            else DEFAULT_SIGNATURE,
        }
        flavors = {"tensorflow": flavor, "python_function": {"loader_module": "mlflow.tensorflow"}}
        return str(yaml.safe_dump({"flavors": flavors})).encode()
