"""Reads examples and runs a model on them, for the two gates."""

import contextlib
import heapq
import posixpath
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
from numpy.typing import NDArray
from tfx_bsl.coders import example_coder

from tfx_convoy import storage
from tfx_convoy.config.options import Name, Problem
from tfx_convoy.data.sources.tfrecord import read_records
from tfx_convoy.documents import Settings
from tfx_convoy.gate.manifest import Shard
from tfx_convoy.gate.models.scores import Rows, Scores, UnscoredError
from tfx_convoy.run.training_record import (
    DEFAULT_SIGNATURE,
    TRAINING_RECORD,
    TRANSFORM_SIGNATURE,
    TrainingRecord,
)
from tfx_convoy.serving import requests
from tfx_convoy.serving.session import SessionModel
from tfx_convoy.storage import Store

_BATCH = 1024
_MOST_ROWS = 20_000  # of the judged split, and as many again of the others


class Target(Settings):
    """What a model predicts. The names are among Transform's outputs, or else in the examples."""

    task: Problem
    label_key: Name
    sample_weight_key: Name | None = None


def read_rows(folder: str, shards: Sequence[Shard]) -> Rows:
    """Of many rows, a sample that is the same each time."""
    kept: list[tuple[int, bytes]] = []
    for is_test in (True, False):
        found = (
            (place, record)
            for place, shard in enumerate(shards)
            if (shard.split == "test") == is_test
            for record in read_records(posixpath.join(folder, shard.path))
        )
        kept += heapq.nsmallest(_MOST_ROWS, found, key=lambda item: zlib.crc32(item[1]))
    records = [record for _, record in kept]
    batch = example_coder.ExamplesToRecordBatchDecoder().DecodeBatch(records)
    columns = zip(batch.schema.names, map(_single_values, batch.columns), strict=True)
    features = {name: values for name, values in columns if values is not None}
    return Rows(records, features, np.array([place for place, _ in kept], np.int64))


def _single_values(column: Any) -> NDArray[Any] | None:
    if pa.types.is_null(column.type):
        return None
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if lengths.max() != 1:
        return None
    values = column.flatten()
    if pa.types.is_large_binary(values.type):
        texts = [value[:100].decode(errors="backslashreplace") for value in values.to_pylist()]
        found = np.zeros(len(lengths), f"U{max(1, *map(len, texts))}")
        found[lengths == 1] = texts
        return found
    numbers = np.full(len(lengths), np.nan)
    numbers[lengths == 1] = values.to_numpy()
    return numbers


def readable(model: SessionModel, records: list[bytes]) -> list[bytes]:
    """The records that the model takes."""
    try:
        model.predict(records)
    except tf.errors.InvalidArgumentError:
        half = len(records) // 2
        return readable(model, records[:half]) + readable(model, records[half:]) if half else []
    return records


@dataclass(frozen=True)
class ModelScorer:
    model: SessionModel
    target: Target
    record: TrainingRecord | None

    def reads(self, feature: str) -> bool:
        """A slice by the label itself would show only that no model is always right."""
        return feature in self.record.features if self.record else feature != self.target.label_key

    def __call__(self, rows: Rows) -> Scores:
        places, batches, cause = [], [], "it has no rows"
        for start in range(0, len(rows.records), _BATCH):
            records = rows.records[start : start + _BATCH]
            try:
                batches.append(self._answers(records))
            except tf.errors.InvalidArgumentError as error:
                cause, taken = requests.cause_of(error), set(readable(self.model, records))
                places += [start + n for n, record in enumerate(records) if record in taken]
                batches += [self._answers([r for r in records if r in taken])] if taken else []
            else:
                places += range(start, start + len(records))
        if not batches:
            raise UnscoredError(cause)
        whole = []
        for parts in zip(*batches, strict=True):
            known = np.concatenate(parts).reshape(len(places), -1)
            whole.append(np.full((len(rows.records), known.shape[1]), np.nan))
            whole[-1][places] = known
        return Scores.of(self.target.task, *whole)

    def _answers(self, records: list[bytes]) -> tuple[NDArray[Any], ...]:
        """The labels, the outputs and the weights."""
        outputs = self._run(records, DEFAULT_SIGNATURE)
        if len(outputs) != 1:
            raise UnscoredError(f"it has {len(outputs)} outputs, and the gate compares one")
        weight_key = self.target.sample_weight_key
        weights = self._column(records, weight_key) if weight_key else np.ones(len(records))
        return self._column(records, self.target.label_key), *outputs.values(), weights

    def _column(self, records: list[bytes], name: str) -> NDArray[Any]:
        signatures = self.model.meta_graph.signature_def
        if TRANSFORM_SIGNATURE in signatures and name in signatures[TRANSFORM_SIGNATURE].outputs:
            return self._run(records, TRANSFORM_SIGNATURE, [name])[name]
        values = [requests.values_in(record).get(name) for record in records]
        if not any(values) or isinstance((first := next(filter(None, values)))[0], bytes):
            raise UnscoredError(f"neither it nor the examples have numbers named {name}")
        return np.array([each or [np.nan] * len(first) for each in values], float)

    def _run(
        self, records: list[bytes], signature: str, wanted: Sequence[str] = ()
    ) -> requests.Arrays:
        return self.model.run(
            requests.inputs_for(self.model.signature(signature), records), signature, wanted
        )


@contextlib.contextmanager
def scorer_of(folder: str, target: Target) -> Iterator[ModelScorer]:
    with storage.local_copy(folder) as place, SessionModel(place) as model:
        record = Store(str(place)).read_document(TRAINING_RECORD, TrainingRecord, replaceable=True)
        yield ModelScorer(model, target, record)
