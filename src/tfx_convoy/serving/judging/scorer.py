"""Reads examples and runs a model on them."""

import contextlib
import heapq
import posixpath
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfx_convoy import storage
from tfx_convoy.data.sources.tfrecord import read_records
from tfx_convoy.errors import InputError
from tfx_convoy.gate.manifest import Shard
from tfx_convoy.gate.models.scores import FeatureArray, Floats, LabelledRows, Scores, UnscoredError
from tfx_convoy.gate.options import Target
from tfx_convoy.run.training_record import (
    DEFAULT_SIGNATURE,
    TRAINING_RECORD,
    TRANSFORM_SIGNATURE,
    TrainingRecord,
)
from tfx_convoy.serving import requests
from tfx_convoy.serving.requests import Array, FeatureValue
from tfx_convoy.serving.session import SessionModel
from tfx_convoy.storage import Store

_BATCH = 1024
_MOST_ROWS = 20_000  # So many come from the test split, and as many again from the others.
_LONGEST_TEXT = 100


def read_rows(folder: str, shards: Sequence[Shard]) -> LabelledRows:
    """Of many rows, return a sample that is the same each time."""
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
    return LabelledRows(
        records, features_of(records), np.array([place for place, _ in kept], np.int64)
    )


def features_of(records: Sequence[bytes]) -> dict[str, FeatureArray]:
    """Return those that have at most one value in a row."""
    columns: dict[str, dict[int, FeatureValue]] = {}
    lists = set()
    for place, record in enumerate(records):
        for name, feature in tf.train.Example.FromString(record).features.feature.items():
            if name not in lists and (kind := feature.WhichOneof("kind")):
                if len(values := getattr(feature, kind).value) > 1:
                    lists.add(name)
                elif values:
                    columns.setdefault(name, {})[place] = values[0]
    return {n: _filled(cells, len(records)) for n, cells in columns.items() if n not in lists}


def _filled(cells: dict[int, FeatureValue], rows: int) -> FeatureArray:
    if any(isinstance(cell, bytes) for cell in cells.values()):
        texts = (cells.get(place, b"") for place in range(rows))
        return np.array([_text(each)[:_LONGEST_TEXT] for each in texts])
    return np.array([cells.get(place, np.nan) for place in range(rows)], float)


def _text(value: FeatureValue) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def skipping_failures(
    ask: Callable[[list[bytes]], ArrayLike], records: list[bytes]
) -> tuple[Floats, dict[int, str]]:
    """Return the answers, with NaN for each refused record, and the causes by place."""
    answers: dict[int, Floats] = {}
    causes = {}
    pending = [(n, min(n + _BATCH, len(records))) for n in range(0, len(records), _BATCH)]
    while pending:
        start, stop = pending.pop()
        try:
            answers[start] = np.asarray(ask(records[start:stop]), float).reshape(stop - start, -1)
        except UnscoredError:
            raise
        except (tf.errors.OpError, InputError) as error:
            if stop - start == 1:
                causes[start] = requests.cause_of(error)
            else:
                pending += [(start, middle := (start + stop) // 2), (middle, stop)]
    whole = np.full((len(records), max((a.shape[1] for a in answers.values()), default=1)), np.nan)
    for start, some in answers.items():
        whole[start : start + len(some)] = some
    return whole, causes


@dataclass(frozen=True)
class LoadedModel:
    session: SessionModel
    record: TrainingRecord | None

    def run(
        self, records: list[bytes], signature: str, wanted: Sequence[str] = ()
    ) -> requests.Arrays:
        inputs = requests.inputs_for(self.session.signature(signature), records)
        return self.session.run(inputs, signature, wanted)

    def outputs(self, records: list[bytes]) -> Array:
        outputs = self.run(records, DEFAULT_SIGNATURE)
        if len(outputs) != 1:
            raise UnscoredError(f"it has {len(outputs)} outputs, and only one can be compared")
        (only,) = outputs.values()
        if only.dtype == object:
            raise UnscoredError("its output is text, and only numbers can be compared")
        return only

    def transforms_into(self, name: str) -> bool:
        signatures = self.session.meta_graph.signature_def
        return TRANSFORM_SIGNATURE in signatures and name in signatures[TRANSFORM_SIGNATURE].outputs

    def column(self, name: str, records: list[bytes]) -> Array:
        """Take it from Transform's outputs, or else from the examples."""
        if self.transforms_into(name):
            return self.run(records, TRANSFORM_SIGNATURE, [name])[name]
        values = [requests.values_in(record).get(name) for record in records]
        if not any(values) or isinstance((first := next(filter(None, values)))[0], bytes):
            raise UnscoredError(f"neither it nor the examples have numbers named {name}")
        return np.array([each or [np.nan] * len(first) for each in values], float)


@contextlib.contextmanager
def loaded_model(folder: str) -> Iterator[LoadedModel]:
    with storage.local_copy(folder) as place, SessionModel(place) as session:
        record = Store(str(place)).read_document(TRAINING_RECORD, TrainingRecord, replaceable=True)
        yield LoadedModel(session, record)


@dataclass(frozen=True)
class ModelScorer:
    model: LoadedModel
    target: Target

    def reads(self, feature: str) -> bool:
        """A slice by the label itself would show only that no model is always right."""
        record = self.model.record
        return feature in record.features if record else feature != self.target.label_key

    def __call__(self, rows: LabelledRows) -> Scores:
        outputs, causes = skipping_failures(self.model.outputs, rows.records)
        if len(causes) == len(rows.records):
            raise UnscoredError(causes.get(0, "there are no rows"))
        label_key, weight_key = self.target.label_key, self.target.sample_weight_key
        weights = np.nan_to_num(self._column(weight_key, rows)) if weight_key else None
        return Scores.of(self.target.task, self._column(label_key, rows), outputs, weights)

    def _column(self, name: str, rows: LabelledRows) -> Floats:
        return skipping_failures(lambda some: self.model.column(name, some), rows.records)[0]


@contextlib.contextmanager
def scorer_of(folder: str, target: Target) -> Iterator[ModelScorer]:
    with loaded_model(folder) as model:
        yield ModelScorer(model, target)
