"""Makes ServingCheck's checks in a process of its own, from an order on its input."""

import contextlib
import itertools
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from tfx_convoy import storage
from tfx_convoy.config.data_files import is_parquet
from tfx_convoy.data.sources import made_up
from tfx_convoy.data.sources.tf_example import keeping
from tfx_convoy.data.sources.tfrecord import is_tfrecord, read_records
from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.run import rundir
from tfx_convoy.run.training_record import (
    NAMED_SIGNATURE,
    TRAINING_RECORD,
    TrainingRecord,
    asset_digests,
)
from tfx_convoy.serving import graph, requests
from tfx_convoy.serving.check import CheckOrder, CheckResult
from tfx_convoy.serving.registry import WARMUP
from tfx_convoy.serving.requests import Arrays
from tfx_convoy.serving.rows import rows_in
from tfx_convoy.serving.scoring import encoder
from tfx_convoy.serving.session import SessionModel
from tfx_convoy.storage import Store
from tfx_convoy.system import linux

_EXAMPLES = 256
_TABLE = re.compile(r"\.(csv|tsv|txt|jsonl?)(\.gz)?$", re.IGNORECASE)
_BATCH = 32
_WARMUP_BATCH = 8
_TIMED_REQUESTS = 100


class _RefusedError(Exception):
    """No later check could run."""


@contextlib.contextmanager
def _refusing(problem: str) -> Iterator[None]:
    try:
        yield
    except _RefusedError:
        raise
    except Exception as error:
        raise _RefusedError(f"{problem}: {requests.cause_of(error)}") from error


class _Inspection:
    def __init__(self, order: CheckOrder, folder: Store, examples: list[bytes]) -> None:
        self.verdict = CheckResult()
        self._order = order
        self._demands = order.demands
        self._signature = order.demands.signature
        self._folder = folder
        self._examples = examples
        self._logs: list[Any] = []
        self._record: TrainingRecord | None = None
        self._tolerance = 0.0
        self._is_repeatable = False

    def run(self) -> None:
        with _refusing("it cannot be read"):
            meta_graph = graph.read_meta_graph(self._folder)
            graph.signature_named(meta_graph.signature_def, self._signature)
            self._record = self._folder.read_document(TRAINING_RECORD, TrainingRecord)
        self._tolerance = graph.tolerance(meta_graph)
        unlabelled = self._without_labels()
        self._check_files(meta_graph)
        if self.verdict.refusals:
            return
        with _refusing("TF Serving's loader cannot load it"):
            model = SessionModel(self._folder.root)
        self.verdict.passed.append("TF Serving's loader loads it")
        with model:
            self._check_answers(model, unlabelled)
            self._check_named(model, unlabelled or self._examples)
            self._check_recorded(model)
            self._check_own_warmup(model)
            self._check_served(model)
            self._check_latency(model, (unlabelled or self._examples)[:1])
        if self._order.warmup_file and not self.verdict.refusals:
            requests.write_logs(self._order.warmup_file, self._logs)

    def _judge(self, problems: list[str], otherwise: str) -> None:
        self.verdict.refusals += problems
        self.verdict.passed += [] if problems else [otherwise]

    def _without_labels(self) -> list[bytes] | None:
        present = {name for record in self._examples for name in requests.values_in(record)}
        labels = set(self._order.label_keys)
        if self._record:  # It also knows the raw features that Transform makes the label from.
            labels |= present - set(self._record.features)
        elif (absent := labels - present) and all(map(is_tfrecord, self._order.examples)):
            raise InputError(
                f"the label {min(absent)} is not in the examples, which have "
                f"{', '.join(sorted(present))}; check the name"
            )
        elif not labels:
            self.verdict.skipped.append("requests without the label: no label key is given")
            return None
        return [keeping(record, lambda name: name not in labels) for record in self._examples]

    def _check_files(self, meta_graph: MetaGraphDef) -> None:
        problems = [
            f"its asset {n} is missing" for n in graph.missing_assets(meta_graph, self._folder)
        ]
        if self._record and not problems:
            changed = self._record.assets.items() - asset_digests(self._folder).items()
            problems = [
                f"its asset {name} has changed since training" for name, _ in sorted(changed)
            ]
        self._judge(problems, "its assets are all there")
        signatures = [self._signature, NAMED_SIGNATURE]
        parts = graph.unservable_parts(meta_graph, signatures, allow_xla=self._demands.allow_xla)
        parts += graph.newer_ops(meta_graph, self._demands.server_version)
        self._judge(parts, f"TF Serving {self._demands.server_version} has its ops")
        size, limit = sum(self._folder.files("").values()) / 1e6, self._demands.max_size_mb
        text = f"its size is {size:.3g} MB"
        self._judge(
            [f"{text}, over the limit of {limit:g}"] if limit and size > limit else [], text
        )

    def _ask(self, model: SessionModel, examples: list[bytes], what: str) -> Arrays:
        with _refusing(f"{self._signature} fails on {what}"):
            outputs = model.predict(examples, self._signature)
        if names := requests.not_finite(outputs):
            raise _RefusedError(f"its output {names[0]} is NaN or infinite for {what}")
        return outputs

    def _check_answers(self, model: SessionModel, unlabelled: list[bytes] | None) -> None:
        examples = unlabelled or self._examples
        kind = " without the label" if unlabelled else ""
        # A model that takes named tensors gets no label either way, and its lists need one length.
        takes_examples = requests.takes_examples(model.signature(self._signature), [])
        labelled = self._ask(model, self._examples[:_BATCH], "a batch") if takes_examples else None
        batches = [examples[start : start + _BATCH] for start in range(0, len(examples), _BATCH)]
        first, *_ = [self._ask(model, batch, f"a batch{kind}") for batch in batches]
        singles = [self._ask(model, [one], f"one example{kind}") for one in batches[0]]
        if takes_examples:
            self._ask(model, self._examples[:1], "one example")
        self.verdict.passed.append(
            f"it answers {len(examples)} examples in finite numbers, singly and in batches"
            + (", with and without the label" if unlabelled else "")
        )

        repeatable = not self._differ(self._ask(model, batches[0], "a batch"), first)
        self._is_repeatable = repeatable
        self._note_warmups(model, examples[:_WARMUP_BATCH])
        if not repeatable:
            self.verdict.skipped.append("comparing answers: the same request gets different ones")
            return
        problems = []
        if labelled and (found := self._differ(labelled, first)):
            problems.append(f"its answers depend on the label: with it, {found}")
        asked_singly = {
            name: np.concatenate([single[name] for single in singles])
            for name, array in first.items()
            if np.shape(array)[:1] == (len(singles),)
            and all(np.shape(single[name]) == (1, *array.shape[1:]) for single in singles)
        }
        if found := self._differ(first, asked_singly):
            problems.append(f"its answers depend on the rest of the batch: in one, {found}")
        self._judge(problems, "its answers depend neither on the label nor on the batch")

    def _note_warmups(self, model: SessionModel, real: list[bytes]) -> None:
        """They are pushed with the model, so they hold no real values."""
        layout = self._record.layout_features if self._record else []
        examples = made_up.answered(real, layout, lambda some: model.predict(some, self._signature))
        if not examples:
            self.verdict.skipped.append("writing warm-up requests: it answers no made-up example")
        for batch in (examples[:1], examples) if examples else ():
            inputs = requests.inputs_for(model.signature(self._signature), batch)
            outputs = model.run(inputs, self._signature) if self._is_repeatable else None
            self._logs.append(requests.prediction_log(self._signature, inputs, outputs))

    def _differ(self, actual: Arrays, expected: Arrays) -> str | None:
        return requests.difference(actual, expected, self._tolerance)

    def _check_named(self, model: SessionModel, examples: list[bytes]) -> None:
        if (
            not (self._record and self._is_repeatable)
            or NAMED_SIGNATURE not in model.meta_graph.signature_def
        ):
            return
        for one in examples:
            try:
                inputs = requests.inputs_for(model.signature(NAMED_SIGNATURE), [one])
            except InputError:  # Only a tf.Example can say what it holds.
                continue
            with _refusing(f"{NAMED_SIGNATURE} fails"):
                found = self._differ(model.run(inputs, NAMED_SIGNATURE), model.predict([one]))
            problem = f"{NAMED_SIGNATURE} answers otherwise than the default signature: {found}"
            self._judge([problem] if found else [], f"{NAMED_SIGNATURE} gives the same answer")
            return

    def _check_recorded(self, model: SessionModel) -> None:
        record = self._record
        if not (record and record.outputs):
            self.verdict.skipped.append(
                "comparing with training: the model has no recorded outputs"
            )
            return
        with _refusing(f"{record.signature} fails on the examples recorded in training"):
            found = self._differ(
                model.predict(record.examples, record.signature), requests.recorded_outputs(record)
            )
        problem = f"its outputs differ from those recorded in training: {found}"
        self._judge([problem] if found else [], "it answers as it did in training")

    def _check_own_warmup(self, model: SessionModel) -> None:
        if self._folder.exists(WARMUP):
            with _refusing("its warm-up file would make TF Serving's load fail"):
                model.warm_up(self._folder)
            self.verdict.passed.append("its warm-up requests run")

    def _check_served(self, model: SessionModel) -> None:
        if self._demands.allow_breaking_change or not self._order.served:
            reason = "breaking changes are allowed" if self._order.served else "none is known"
            self.verdict.skipped.append(f"comparing with the served model: {reason}")
            return
        served = Store(self._order.served)
        problem = f"it breaks clients of {served.root} (unless you allow a breaking change)"
        changes = graph.breaking_changes(graph.read_meta_graph(served), model.meta_graph)
        if not changes:
            with _refusing(problem):
                model.warm_up(served)  # A feature that it newly needs shows only so.
        problems = [f"{problem}: {'; '.join(changes)}"] if changes else []
        self._judge(problems, f"clients of {served.root} keep working")

    def _check_latency(self, model: SessionModel, one: list[bytes]) -> None:
        inputs = requests.inputs_for(model.signature(self._signature), one)
        limit, times = self._demands.max_latency_ms, []
        for _ in range(_TIMED_REQUESTS if limit else _TIMED_REQUESTS // 5):
            started = time.perf_counter()
            model.run(inputs, self._signature)
            times.append(1000 * (time.perf_counter() - started))
        latency = float(np.percentile(times, 95))
        text = f"95% of single requests take up to {latency:.3g} ms"
        over = limit and latency > limit
        self._judge([f"{text}, over the limit of {limit:g}"] if over else [], text)


def _examples_in(url: str, count: int, order: CheckOrder) -> list[bytes]:
    if is_tfrecord(url) or not (is_parquet(url) or _TABLE.search(url)):
        return [*itertools.islice(read_records(url), count)]
    rows = [*itertools.islice(rows_in(url, order.layout, ()), count)]
    signatures = graph.read_meta_graph(Store(order.model)).signature_def
    return (
        [*map(encoder(signatures, order.demands.signature, rows, lambda _: None), rows)]
        if rows
        else []
    )


def inspect(order: CheckOrder) -> CheckResult:
    try:
        if not Store(order.model).exists(rundir.SAVED_MODEL):
            return CheckResult(refusals=[f"{order.model} holds no {rundir.SAVED_MODEL}"])
        each = -(-_EXAMPLES // max(1, len(order.examples)))
        samples = (_examples_in(url, each, order) for url in order.examples)
        examples = list(itertools.islice(itertools.chain.from_iterable(samples), _EXAMPLES))
        if not examples:
            raise InputError(f"there are no examples in {', '.join(order.examples)}")
        with storage.local_copy(order.model) as folder:
            inspection = _Inspection(order, Store(folder), examples)
            try:
                inspection.run()
            except _RefusedError as error:
                inspection.verdict.refusals.append(str(error))
            return inspection.verdict
    except ConvoyError as error:
        return CheckResult(mistake=str(error))


if __name__ == "__main__":
    linux.die_with_parent(int(sys.argv[1]))
    given = CheckOrder.from_bytes(sys.stdin.buffer.read(), "the order")
    Path(sys.argv[2]).write_bytes(inspect(given).to_bytes())
    os._exit(0)  # A store's client may have threads that never end.
