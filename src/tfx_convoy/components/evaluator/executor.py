"""TFX's Evaluator, told when there is no baseline, and able to use one that is out of date."""

import contextlib
import copy
import itertools
import json
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import tensorflow_model_analysis as tfma
from google.protobuf import json_format
from tfx.components.evaluator import executor as stock
from tfx.types import artifact_utils
from tfx.utils import path_utils

from tfx_convoy import storage
from tfx_convoy.components import lineage
from tfx_convoy.components.shared import Artifacts, without_absent
from tfx_convoy.config.data_files import find_data_files
from tfx_convoy.data.sources.tfrecord import read_records
from tfx_convoy.errors import InputError
from tfx_convoy.serving import requests
from tfx_convoy.serving.session import SessionModel
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import terminal

_BATCH = 1024
_READABLE = "readable-rows"


class Executor(stock.Executor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: dict[str, Any]
    ) -> None:
        inputs = without_absent(input_dict)
        if not _compares(exec_properties) and _refusal(inputs, "baseline_model"):
            del inputs["baseline_model"]  # TFMA would run it all the same
        try:
            super().Do(inputs, output_dict, exec_properties)
        except Exception as error:
            cause = _refusal(inputs, "baseline_model")
            if not cause or _refusal(inputs, "model"):
                raise
            if not self._compare_in_part(inputs, output_dict, exec_properties, cause):
                raise InputError(
                    "the last blessed model cannot read this data, so the new one cannot be "
                    f"compared with it: {cause}\nIf the data is right, give each threshold "
                    "max_regression=None for one run."
                ) from error
        blessing = artifact_utils.get_single_instance(output_dict["blessing"])
        if blessing.has_custom_property("blessed"):
            is_blessed = blessing.get_int_custom_property("blessed")
            lineage.track_verdict(inputs, verdict="blessed" if is_blessed else "refused")

    def _compare_in_part(
        self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any], cause: str
    ) -> bool:
        """On the rows that the baseline can read. The new model must also pass on all, alone."""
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


def _splits(properties: dict[str, Any]) -> list[str]:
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


def _readable(model: SessionModel, records: list[bytes]) -> list[bytes]:
    try:
        model.predict(records)
    except tf.errors.InvalidArgumentError:
        half = len(records) // 2
        return _readable(model, records[:half]) + _readable(model, records[half:]) if half else []
    return records


def _copy_readable(inputs: Artifacts, splits: list[str], target: Any) -> tuple[int, int]:
    """Return how many rows were copied, and how many there are."""
    kept = rows = 0
    with _loaded(inputs, "baseline_model") as model:
        for split in splits:
            tf.io.gfile.makedirs(folder := artifact_utils.get_split_uri([target], split))
            with tf.io.TFRecordWriter(f"{folder}/rows.gz", "GZIP") as writer:
                for batch in _batches(inputs, split):
                    rows += len(batch)
                    for record in _readable(model, batch):
                        writer.write(record)
                        kept += 1
    return kept, rows


def _compares(exec_properties: dict[str, Any]) -> bool:
    config = json_format.Parse(exec_properties.get("eval_config") or "{}", tfma.EvalConfig())
    return bool(tfma.utils.has_change_threshold(config))


def _refusal(inputs: Artifacts, key: str) -> str | None:
    """Why a model fails on the eval split. Beam's error does not say which model it was."""
    if key not in inputs:
        return None
    # Any other error would only hide Evaluator's own.
    with contextlib.suppress(Exception), _loaded(inputs, key) as model:
        for batch in _batches(inputs, "eval"):
            try:
                model.predict(batch)
            except tf.errors.InvalidArgumentError as error:
                return requests.cause_of(error)
    return None
