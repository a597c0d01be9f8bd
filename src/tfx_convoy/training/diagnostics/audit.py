"""Which records each replica really trained on, and which states came of that."""

import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfx_convoy.config.options import StepRange
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import no_run_in

_STEPS_SHOWN = 3
_RECORDS_SHOWN = 8


class AuditLog:
    def __init__(self, folder: str, term: int, attempt: int, steps: StepRange) -> None:
        self._first, self._last = steps
        self._stem = f"{folder}/{rundir.LOGS}/term-{term}-audit"
        self._start = [term, attempt]

    def covers(self, step: Any) -> Any:
        """The step may be a number or a tensor, and the answer is of the same kind."""
        return (self._first <= step) & (step <= self._last)

    def note(self, step: Any, replica: Any, ids: Any, epoch: str | None = None) -> None:
        """For a program, `ids` are checksums of the rows, and `epoch` names their pass."""
        line = {
            "start": self._start,
            "step": int(step),
            "replica": int(replica),
            "ids": ids.tolist(),
        } | ({"epoch": epoch} if epoch else {})
        file = Path(f"{self._stem}-{replica}.jsonl")
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as log:
            print(json.dumps(line), file=log)


def _noted(run: RunDirectory) -> dict[int, dict[int, list[int]]]:
    """By step and replica. Of a step that was redone, the last try counts."""
    tries: dict[int, dict[tuple[int, ...], dict[int, list[int]]]] = {}
    for line in run.log_lines("-audit-"):
        tries.setdefault(line["step"], {}).setdefault(tuple(line["start"]), {})[line["replica"]] = (
            line["ids"]
        )
    return {step: dict(sorted(found[max(found)].items())) for step, found in sorted(tries.items())}


def digests(run: RunDirectory) -> dict[int, str]:
    """Of the state after a step, where the run has noted it. The last try counts."""
    lines = sorted(run.log_lines("-events"), key=lambda line: line["time"])
    return {line["step"]: line["digest"] for line in lines if line["kind"] == "agreed"}


def compare(run: RunDirectory, other: RunDirectory) -> Iterator[str]:
    """Raises at the first step that differs."""
    for each in (run, other):
        if not each.exists(rundir.JOB):
            raise no_run_in(each)
    ours, theirs = digests(run), digests(other)
    if not (steps := sorted(ours.keys() & theirs.keys())):
        raise InputError(
            "the two runs have no digest of the same step; train both with --shards and the same "
            "--audit-steps, or with the same --checkpoint-every-steps"
        )
    for step in steps:
        if ours[step] != theirs[step]:
            raise ConvoyError(f"the states differ at step {step}: {ours[step]}, {theirs[step]}")
        yield f"step {step}, state {ours[step]} in both"
    yield f"The states are the same at all {len(steps)} of these steps."


def describe(run: RunDirectory, steps: list[int]) -> Iterator[str]:
    """In full for the given steps; without any, in short for the first few."""
    job, noted = run.read_document(rundir.JOB, JobSpec), _noted(run)
    if not (job and noted):
        raise InputError(f"{run.root} has no audit; train with --audit-steps, such as 1-500")
    if absent := [step for step in steps if step not in noted]:
        raise InputError(f"step {absent[0]} was not audited, only {min(noted)} to {max(noted)}")
    data = PackedSplit(run, "train", job.train_files) if job.recipe else None

    states = digests(run)

    def names(ids: list[int]) -> list[str]:
        if data is None:
            return [f"{checksum:016x}" for checksum in ids]
        return [f"{Path(job.train_files[f].url).name}:{n + 1}" for f, n in data.origins(ids)]

    for step in steps or list(noted)[:_STEPS_SHOWN]:
        yield f"step {step}" + (f", state {states[step]}" if step in states else "")
        for replica, ids in noted[step].items():
            shown = ids if steps else ids[:_RECORDS_SHOWN]
            more = " …" if len(shown) < len(ids) else ""
            yield f"  replica {replica} got {len(ids)} records: {' '.join(names(shown))}{more}"
    if data is None:
        yield from _repeats(run, noted)
    else:
        yield from _coverage(noted, job.training.global_batch_size, data.records)


def _repeats(run: RunDirectory, noted: dict[int, dict[int, list[int]]]) -> Iterator[str]:
    """A program's rows are known only by their contents."""
    epoch_of = {line["step"]: line["epoch"] for line in run.log_lines("-audit-")}
    epochs = collections.defaultdict[str, list[int]](list)
    for step, replicas in noted.items():
        epochs[epoch_of[step]] += [one for some in replicas.values() for one in some]
    for epoch, ids in epochs.items():
        yield f"{epoch}: {len(ids):,} records audited, {len(set(ids)):,} of them distinct"


def _coverage(
    noted: dict[int, dict[int, list[int]]], batch_size: int, records: int
) -> Iterator[str]:
    """A batch may straddle two epochs, so each row goes by its own position."""
    epochs = collections.defaultdict(list)
    for step, replicas in noted.items():
        ids = [one for some in replicas.values() for one in some]
        for position, one in enumerate(
            ids if len(ids) == batch_size else (), (step - 1) * batch_size
        ):
            epochs[position // records].append(one)
    for epoch, ids in sorted(epochs.items()):
        distinct = len(np.unique(ids))
        if distinct < len(ids):
            yield f"epoch {epoch + 1}: {len(ids) - distinct:,} records came MORE THAN ONCE"
        elif distinct == records:
            yield f"epoch {epoch + 1}: each of the {records:,} records came once"
        else:
            yield f"epoch {epoch + 1}: {distinct:,} of {records:,} records audited, none twice"
