"""TFX's Evaluator, told when there is no baseline, and able to use one that is out of date.

With a gate, chance refuses no model, and the blessing needs the gate's verdict too.
"""

import contextlib
import copy
import itertools
import json
from collections.abc import Iterator

import tensorflow as tf
import tensorflow_model_analysis as tfma
from google.protobuf import json_format
from tfx.components.evaluator import constants
from tfx.components.evaluator import executor as stock
from tfx.types import Artifact, artifact_utils
from tfx.utils import path_utils

from tfx_convoy import storage
from tfx_convoy.components import lineage
from tfx_convoy.components.evaluator import chance, results
from tfx_convoy.components.evaluator.gating import (
    GateOptions,
    exposure_of,
    profile_of,
    served_in,
    verdict_on,
)
from tfx_convoy.components.shared import (
    OPTIONS_KEY,
    Artifacts,
    Properties,
    options_in,
    without_absent,
)
from tfx_convoy.config.data_files import find_data_files
from tfx_convoy.data.sources.tfrecord import read_records
from tfx_convoy.errors import InputError
from tfx_convoy.gate.models.scores import UnscoredError
from tfx_convoy.gate.models.skew import PROFILE
from tfx_convoy.gate.verdict import VERDICT, Verdict
from tfx_convoy.serving import requests
from tfx_convoy.serving.judging.scorer import skipping_failures
from tfx_convoy.serving.session import SessionModel
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import terminal

_BATCH = 1024
_READABLE, _AGAIN = "readable-rows", "with-intervals"


class Executor(stock.Executor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties
    ) -> None:
        inputs, splits = without_absent(input_dict), _splits(exec_properties)
        options = (
            options_in(exec_properties, GateOptions) if exec_properties.get(OPTIONS_KEY) else None
        )
        evaluated = dict(inputs)
        if options and not _compares(exec_properties):
            evaluated.pop("baseline_model", None)  # The gate compares the two.
        self._evaluate(evaluated, output_dict, exec_properties)
        blessing = artifact_utils.get_single_instance(output_dict["blessing"])
        if not blessing.has_custom_property("blessed"):
            if options:
                raise InputError(
                    "a gate needs an eval_config with a threshold; use our eval_config"
                )
            return
        if options and not _is_blessed(blessing):
            self._excuse_chance(evaluated, output_dict, exec_properties)
        verdict = Verdict()
        if options and _is_blessed(blessing):
            has_bounds = _has_bounds(exec_properties)
            try:
                verdict = verdict_on(inputs, splits, options, has_bounds=has_bounds)
            except UnscoredError as error:
                if not has_bounds:
                    raise InputError(
                        f"the gate cannot score the model ({error}); give thresholds"
                    ) from None
                terminal.console().print(f"Only the thresholds judge the model, since {error}.")
        verdict.exposure, verdict.target = exposure_of(inputs), options.target if options else None
        verdict.baseline = served.version if (served := served_in(inputs)) else None
        verdict.metrics = results.overall_metrics(output_dict["evaluation"][0].uri)
        output = Store(blessing.uri)
        if _is_blessed(blessing) and (profile := profile_of(inputs, splits)):
            output.write(PROFILE, profile.to_bytes())
        output.write(VERDICT, verdict.to_bytes())
        if verdict.refusals:
            output.delete_file(constants.BLESSED_FILE_NAME)
            output.write(constants.NOT_BLESSED_FILE_NAME, b"")
            blessing.set_int_custom_property("blessed", 0)
        lineage.track_verdict(inputs, verdict="blessed" if _is_blessed(blessing) else "refused")

    def _excuse_chance(self, inputs: Artifacts, outputs: Artifacts, properties: Properties) -> None:
        """Intervals take TFMA several times as long, so only a refused model gets them."""
        if not (failures := chance.failed_changes(outputs["evaluation"][0].uri)):
            return
        again = copy.deepcopy(outputs)
        for (artifact,) in again.values():
            artifact.uri = f"{artifact.uri}/{_AGAIN}"
        config = json_format.MessageToJson(chance.with_intervals(_config(properties)))
        self._evaluate(inputs, again, properties | {"eval_config": config}, compares=True)
        is_chance = chance.are_chance(failures, again["evaluation"][0].uri)
        is_excused = is_chance and _is_blessed(again["blessing"][0])
        for (artifact,) in outputs.values():
            folder = Store(artifact.uri)
            if is_excused:
                for name in folder.files(""):
                    if not name.startswith(f"{_AGAIN}/"):
                        folder.delete_file(name)
                for name in folder.files(_AGAIN):
                    folder.copy_from(folder, f"{_AGAIN}/{name}", name)
            folder.delete_folder(_AGAIN)
        outputs["blessing"][0].set_int_custom_property("blessed", int(is_excused))

    def _evaluate(
        self,
        inputs: Artifacts,
        output_dict: Artifacts,
        exec_properties: Properties,
        *,
        compares: bool = False,
    ) -> None:
        splits = _splits(exec_properties)
        if not (compares or _compares(exec_properties)) and _refusal(
            inputs, "baseline_model", splits
        ):
            del inputs["baseline_model"]  # TFMA would run it all the same
        try:
            super().Do(inputs, output_dict, exec_properties)
        except Exception as error:
            cause = _refusal(inputs, "baseline_model", splits)
            if not cause or _refusal(inputs, "model", splits):
                raise
            if not self._compare_in_part(inputs, output_dict, exec_properties, cause):
                raise InputError(
                    "the last blessed model cannot read this data, so the new one cannot be "
                    f"compared with it: {cause}\nIf the data is right, give each threshold "
                    "max_regression=None for one run."
                ) from error

    def _compare_in_part(
        self, inputs: Artifacts, outputs: Artifacts, properties: Properties, cause: str
    ) -> bool:
        """Compare on the rows that the baseline can read.

        The new model must also pass on all, alone.
        """
        blessing = artifact_utils.get_single_instance(outputs["blessing"])
        scratch = Store(f"{blessing.uri}/{_READABLE}")
        part = copy.deepcopy(inputs["examples"][0])
        part.uri = scratch.root
        _clear(outputs)
        kept, rows = _copy_readable(inputs, _splits(properties), part)
        if not kept:
            return False
        terminal.console().print(
            f"The last blessed model can read {kept:,} of the {rows:,} rows, so the two models "
            f"are compared on those. Of the others it says: {cause}"
        )
        super().Do(inputs | {"examples": [part]}, outputs, properties)
        scratch.delete_folder("")
        if blessing.get_int_custom_property("blessed"):
            _clear(outputs)
            alone = {key: some for key, some in inputs.items() if key != "baseline_model"}
            super().Do(alone, outputs, properties)
        return True


def _clear(outputs: Artifacts) -> None:
    for artifact in itertools.chain.from_iterable(outputs.values()):
        folder = Store(artifact.uri)
        folder.at_once(folder.delete_file, folder.files(""))


def _splits(properties: Properties) -> list[str]:
    return json.loads(properties.get("example_splits") or "null") or ["eval"]


@contextlib.contextmanager
def _loaded(inputs: Artifacts, key: str) -> Iterator[SessionModel]:
    folder = path_utils.serving_model_path(artifact_utils.get_single_uri(inputs[key]))
    with storage.local_copy(folder) as place, SessionModel(place) as model:
        yield model


def _batches(inputs: Artifacts, split: str) -> Iterator[list[bytes]]:
    files = find_data_files("eval", artifact_utils.get_split_uris(inputs["examples"], split))
    records = itertools.chain.from_iterable(read_records(file.url) for file in files)
    while batch := list(itertools.islice(records, _BATCH)):
        yield batch


def _copy_readable(inputs: Artifacts, splits: list[str], target: Artifact) -> tuple[int, int]:
    """Return how many rows were copied, and how many there are."""
    kept = rows = 0
    with _loaded(inputs, "baseline_model") as model:

        def tried(records: list[bytes]) -> list[int]:
            model.predict(records)
            return [0] * len(records)

        for split in splits:
            tf.io.gfile.makedirs(folder := artifact_utils.get_split_uri([target], split))
            with tf.io.TFRecordWriter(f"{folder}/rows.gz", "GZIP") as writer:
                for batch in _batches(inputs, split):
                    rows += len(batch)
                    refused = skipping_failures(tried, batch)[1]
                    kept += len(batch) - len(refused)
                    for place in (place for place in range(len(batch)) if place not in refused):
                        writer.write(batch[place])
    return kept, rows


def _is_blessed(blessing: Artifact) -> bool:
    return bool(blessing.get_int_custom_property("blessed"))


def _config(exec_properties: Properties) -> tfma.EvalConfig:
    return json_format.Parse(exec_properties.get("eval_config") or "{}", tfma.EvalConfig())


def _compares(exec_properties: Properties) -> bool:
    return bool(tfma.utils.has_change_threshold(_config(exec_properties)))


def _has_bounds(exec_properties: Properties) -> bool:
    """Tell whether any metric of TFMA's or Keras's is bounded.

    Our own only check the outputs' form.
    """
    return any(
        metric.HasField("threshold") or metric.per_slice_thresholds
        for spec in _config(exec_properties).metrics_specs
        for metric in spec.metrics
        if not metric.module.startswith("tfx_convoy.") and metric.class_name != "ExampleCount"
    )


def _refusal(inputs: Artifacts, key: str, splits: list[str]) -> str | None:
    """Return why a model fails on the examples. Beam's error does not say which model it was."""
    if key not in inputs:
        return None
    # Any other error would only hide Evaluator's own.
    with contextlib.suppress(Exception), _loaded(inputs, key) as model:
        for batch in (each for split in splits for each in _batches(inputs, split)):
            try:
                model.predict(batch)
            except tf.errors.InvalidArgumentError as error:
                return requests.cause_of(error)
    return None
