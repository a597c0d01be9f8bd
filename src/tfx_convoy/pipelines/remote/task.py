"""What each task of a compiled pipeline runs. This module's name and its flags must not change.

Artifacts are read and written at the local paths that the orchestrator gives. Kubeflow copies those
from and to the store, so TensorFlow meets neither s3:// nor a chance to leave folder markers.
"""

import argparse
import contextlib
import hashlib
import json
import os
import posixpath
import sys
import time
from collections.abc import Iterator

from google.protobuf import json_format
from ml_metadata.proto import metadata_store_pb2
from pydantic import JsonValue
from tfx.components.util import udf_utils
from tfx.dsl.components.base import base_beam_executor, base_executor
from tfx.orchestration import data_types_utils
from tfx.orchestration.portable import data_types, outputs_utils
from tfx.proto.orchestration import driver_output_pb2
from tfx.types import Artifact
from tfx.utils import import_utils

from tfx_convoy.components.shared import STORED_AT, Artifacts, Properties, without_absent
from tfx_convoy.components.trainer import cleanup
from tfx_convoy.config.deployment import readable
from tfx_convoy.errors import ConvoyError, NotBlessedError, StorageError
from tfx_convoy.nights.record import Night, Nights
from tfx_convoy.pipelines.noting import note_artifacts, note_error, note_success, rests
from tfx_convoy.pipelines.remote.protocol import ArtifactLists, ExecutorInput, ExecutorOutput
from tfx_convoy.pipelines.remote.retries import fork_for_each_try
from tfx_convoy.pipelines.remote.step import FOUND, HAS_NEWS, RemoteStep, unpacked
from tfx_convoy.pipelines.remote.views import VIEWS
from tfx_convoy.storage import Store
from tfx_convoy.system.scratch import scratch_folder

# They travel as one text, since metadata turns integers into floats.
_PROPERTIES = "tfx_properties"


class TaskRunner:
    def __init__(self, step: RemoteStep, given: ExecutorInput, paths: dict[str, str]) -> None:
        self._step = step
        self._paths = paths
        self._inputs = given.get("inputs", {}).get("artifacts", {})
        self._outputs = given["outputs"].get("artifacts", {})
        values = given.get("inputs", {}).get("parameterValues", {})
        self._looked = json_format.Parse(values.pop(FOUND, "{}"), driver_output_pb2.DriverOutput())
        values |= {name: int(values[name]) for name in step.integers}
        self._properties: Properties = step.properties | values
        self._nights = Nights(step.nights_root) if step.nights_root else None

    def run(self) -> ExecutorOutput:
        if self._step.action == "check news":
            return {"parameterValues": {HAS_NEWS: "no" if self._rests() else "yes"}}
        if self._step.action == "end the night":
            night = self._nights and self._nights.under_way()
            if self._nights and night:
                self._nights.end(night)
            return {"parameterValues": {"outcome": night.outcome if night else "nothing new"}}
        with self._noting_errors():
            if self._step.action == "look":
                return {"parameterValues": {FOUND: self._look()}}
            with scratch_folder() as (scratch, _):
                return {"artifacts": self._work(scratch)}

    def _rests(self) -> bool:
        """Begin the run's record, and end it if no other task is to run."""
        night, goes_on = Night(pipeline=self._step.pipeline), False
        if self._nights:
            self._nights.begin(night)
        try:
            goes_on = not (self._step.class_path and rests(self._properties, night))
        finally:
            if self._nights and not goes_on:
                self._nights.end(night)
        print(night.reason or "There is something new.")
        return not goes_on

    @contextlib.contextmanager
    def _night(self) -> Iterator[Night]:
        """Yield the run's record, to change. Without one, the changes go nowhere."""
        night = self._nights and self._nights.under_way()
        yield night or Night()
        if self._nights and night:
            self._nights.write(night)

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A driver's error counts as its executor's, which has the same module.
            module = sys.modules.get(self._step.class_path.rpartition(".")[0])
            kind = getattr(module, "Executor", None)
            with contextlib.suppress(StorageError), self._night() as night:
                note_error(night, error, kind)
                night.failed_in = self._step.component
            raise

    def _note(self, artifacts: Artifacts, seconds: float) -> None:
        with self._night() as night:
            if night.failed_in == self._step.component and night.outcome != "refused":
                night.outcome, night.reason, night.failed_in = "running", "", None
            night.seconds[self._step.component] = seconds
            if self._nights:
                records = [(each.type_name, each.mlmd_artifact) for (each,) in artifacts.values()]
                note_artifacts(night, self._nights, records)
            if self._step.is_last:
                note_success(night)

    def _look(self) -> str:
        blank = {
            key: [import_utils.import_class_by_path(t)()] for key, t in self._step.types.items()
        }
        driver = import_utils.import_class_by_path(self._step.class_path)(None)
        found = driver.run(
            data_types.ExecutionInfo(exec_properties=self._properties, output_dict=blank)
        )
        return str(json_format.MessageToJson(found, sort_keys=True, indent=None))

    def _work(self, scratch: str) -> ArtifactLists:
        step, properties = self._step, self._properties
        # What the step does not declare, such as Kubeflow's executor-logs, is left alone.
        inputs = {
            key: [self._artifact(key, self._inputs)] for key in step.types if key in self._inputs
        }
        outputs = {
            key: [self._artifact(key, self._outputs)] for key in step.types if key in self._outputs
        }
        for (artifact,) in inputs.values():  # To be handed one shows that it is on record.
            cleanup.delete_run_of(artifact)
        properties |= data_types_utils.build_value_dict(self._looked.exec_properties)
        for key, (artifact,) in outputs.items():
            if not step.uses_urls:
                Store(artifact.uri).delete_folder("")  # A mounted bucket may hold an earlier try's.
                os.makedirs(artifact.uri, exist_ok=True)
            for marked in self._looked.output_artifacts[key].artifacts:
                artifact.mlmd_artifact.custom_properties.MergeFrom(marked.custom_properties)
        temporary = scratch
        if step.uses_urls:
            temporary = f"{posixpath.dirname(next(iter(outputs.values()))[0].uri)}/.temp"
        if step.module:
            properties |= self._module(f"{scratch}/module", temporary)

        kind = import_utils.import_class_by_path(step.class_path)
        settings: dict[str, object] = {"tmp_dir": temporary, "unique_id": step.component}
        context = base_executor.BaseExecutor.Context
        if issubclass(kind, base_beam_executor.BaseBeamExecutor):
            context = base_beam_executor.BaseBeamExecutor.Context
            settings["beam_pipeline_args"] = list(step.beam_args)
        started = time.monotonic()
        kind(context(**settings)).Do(without_absent(inputs), outputs, properties)
        # A cached task notes nothing, so its artifacts are noted by those that take them.
        self._note(without_absent(inputs) | outputs, time.monotonic() - started)
        if step.fails_on_refusal and not outputs["pushed_model"][0].get_int_custom_property(
            "pushed"
        ):
            raise NotBlessedError("the model was refused, so nothing is pushed")
        outputs_utils.tag_output_artifacts_with_version(outputs)
        return self._published(outputs)

    def _artifact(self, key: str, side: ArtifactLists) -> Artifact:
        (given,) = side[key]["artifacts"]
        artifact = import_utils.import_class_by_path(self._step.types[key])()
        if side is self._inputs:
            json_format.Parse(given["metadata"][_PROPERTIES], artifact.mlmd_artifact)
            artifact.set_string_custom_property(STORED_AT, readable(given["uri"]))
        artifact.id = int.from_bytes(hashlib.sha256(given["uri"].encode()).digest()[:6])
        artifact.uri = given["uri"] if self._step.uses_urls else self._paths[key]
        return artifact

    def _module(self, folder: str, shared_folder: str) -> dict[str, str]:
        sources = unpacked(self._step.module or "")
        for name, text in sources.files.items():
            Store(folder).write(name, text.encode())
        file = f"{folder}/{sources.main}"
        if self._step.uses_urls:  # Beam's workers install it from a wheel
            _, path = udf_utils.package_user_module_file(self._step.component, file, shared_folder)
            return {"module_path": path}
        sys.path.append(folder)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), folder]))
        return {"module_file": file}

    def _published(self, outputs: Artifacts) -> ArtifactLists:
        metadata: dict[str, dict[str, JsonValue]] = {}
        for key, (artifact,) in outputs.items():
            made = artifact.mlmd_artifact
            kept = metadata_store_pb2.Artifact(
                properties=made.properties, custom_properties=made.custom_properties
            )
            texts = {name: value.string_value for name, value in made.custom_properties.items()}
            metadata[key] = {name: text for name, text in texts.items() if text}
            metadata[key][_PROPERTIES] = json_format.MessageToJson(kept, indent=None)
        for name in self._step.views:
            content = VIEWS[name].make(outputs)
            metadata[name] = {**content} if isinstance(content, dict) else {}
            if isinstance(content, bytes):
                Store(self._paths[name]).write("", content)
        return {
            key: {
                "artifacts": [{"name": given.get("name"), "uri": given["uri"], "metadata": values}]
            }
            for key, values in metadata.items()
            for given in self._outputs[key]["artifacts"]
        }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--step", required=True)
    parser.add_argument("--executor-input", required=True, type=json.loads)
    parser.add_argument("--path", nargs=2, action="append", default=[])
    arguments = parser.parse_args()
    os.environ.setdefault("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    outputs = arguments.executor_input["outputs"].get("artifacts", {})
    urls = sorted(each["uri"] for listing in outputs.values() for each in listing["artifacts"])
    fork_for_each_try(f"{readable(urls[0]).rstrip('/')}.gave-up" if urls else None)
    try:
        step = RemoteStep.from_bytes(arguments.step.encode(), "the compiled pipeline")
        output = TaskRunner(step, arguments.executor_input, dict(arguments.path)).run()
        output_file = arguments.executor_input["outputs"]["outputFile"]
        Store(output_file).write("", json.dumps(output).encode())
    except ConvoyError as error:
        print(f"tfx-convoy: error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
