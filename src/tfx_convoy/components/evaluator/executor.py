"""TFX's Evaluator, told when there is no baseline, and with a word for one that is out of date."""

import contextlib
import itertools
from typing import Any

import tensorflow as tf
import tensorflow_model_analysis as tfma
from google.protobuf import json_format
from tfx.components.evaluator import executor as stock
from tfx.types import artifact_utils
from tfx.utils import path_utils

from tfx_convoy import storage
from tfx_convoy.components.shared import Artifacts, without_absent
from tfx_convoy.config.spec import find_data_files
from tfx_convoy.data.sources.tfrecord import read_records
from tfx_convoy.errors import InputError
from tfx_convoy.serving import requests
from tfx_convoy.serving.session import SessionModel

_BATCH = 1024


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
            raise InputError(
                f"the last blessed model cannot read this data, so the new one cannot be compared "
                f"with it: {cause}\nIf the data is right, give each threshold max_regression=None "
                "for one run."
            ) from error


def _compares(exec_properties: dict[str, Any]) -> bool:
    config = json_format.Parse(exec_properties.get("eval_config") or "{}", tfma.EvalConfig())
    return bool(tfma.utils.has_change_threshold(config))


def _refusal(inputs: Artifacts, key: str) -> str | None:
    """Why a model fails on the eval split. Beam's error does not say which model it was."""
    if key not in inputs:
        return None
    with contextlib.suppress(Exception):  # which would only hide Evaluator's own error
        folder = path_utils.serving_model_path(artifact_utils.get_single_uri(inputs[key]))
        files = find_data_files("eval", artifact_utils.get_split_uris(inputs["examples"], "eval"))
        records = itertools.chain.from_iterable(read_records(file.url) for file in files)
        with storage.local_copy(folder) as copy, SessionModel(copy) as model:
            while batch := list(itertools.islice(records, _BATCH)):
                try:
                    model.predict(batch)
                except tf.errors.InvalidArgumentError as error:
                    return requests.cause_of(error)
    return None
