"""The run directory's layout, and the manifests that make things in it visible."""

import contextlib
import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from tfx_convoy.config.data_files import Split
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.documents import Document, Record, unchanged
from tfx_convoy.errors import SupersededError
from tfx_convoy.storage import MissingFileError, Store

JOB = "job.json"
RESULT = "result.json"
TERMS = "terms"
LAUNCHES = "launches"
"""A numbered folder stands for one submission to a cluster.

It has `launch.json` (its name and job spec), `chief.json` (where the leading node listens, and its
token), `end.json` (its last status), and `stop` if someone has cancelled it.
"""
DATA = "data"
PREVIEW = f"{DATA}/preview.json"
"""It has the first 32 records and the columns, so that a resume needs no data file."""
SPLIT_CHECKS = "split-checks"
"""Only runs of format version 2 have it, and it is deleted with them."""
CHECKPOINTS = "checkpoints"
FITS = "fits"
"""A numbered folder holds the checkpoint at the end of each of a program's fits.

It has `reading.json` if a replay has read other batches, and `data-has-state` if making a batch
changes the program. `machine.json` has the cores of rank 0's first machine, which order an
`interleave`. `made/` has an empty file for each folder or cache that the program has made, named by
a digest of its path. `files/` has copies of saved files that a later fit has written over.
"""
SET_ASIDE = "set-aside"
BUILD = "build.json"
TRACKING = "tracking.json"
MODEL = "model"
KERAS_FILE = "model.keras"
BESIDE_MODEL = "beside-model"
HANDOVER = "handover"
"""A mesh of format version 2 may have left a copy of the final weights here."""
PUBLISHED = "published"
"""Its token is in the Trainer's model artifact too. Once that is on record, the run is deleted."""
CLEANED = "cleaned"
WORK = "work"
LOGS = "logs"
TENSORBOARD = "tensorboard"
MANIFEST = "manifest.json"
SAVED_MODEL = "saved_model.pb"

IN_CHECKPOINT = r"state-\d+\.(safetensors|json)|state\.npz|part-\d+\.(bin|json)|manifest\.json"
IN_PACK = r"part-\d{5,}|manifest\.json|checked-[0-9a-f]{40}"
IN_SAVED_MODEL = (
    r"(saved_model|fingerprint|keras_metadata)\.pb|variables/variables\.(index|data-\d+-of-\d+)"
    r"|assets\.extra/(tfx_convoy_training\.json|tf_serving_warmup_requests)"
)
"""These are the names that we give files in such folders. No other is deleted there."""

_PIECE = ".from-"
_CHECKPOINT_FILE = re.compile(r"(step-(\d+)-term-(\d+)-attempt-(\d+))/(.+)")
_FIT_END = re.compile(rf"(\d+)/{CHECKPOINTS}/step-(\d+)-term-(\d+)-attempt-(\d+)/{MANIFEST}")

Metrics = dict[str, float | list[float | None] | None]


class LogPiece(NamedTuple):
    file: str
    start: int
    stop: int


class CheckpointId(Record):
    """Names its writer as well as its step, so that no two writers ever share a path."""

    step: int
    term: int
    attempt: int

    @property
    def folder(self) -> str:
        return f"{CHECKPOINTS}/step-{self.step:09d}-term-{self.term}-attempt-{self.attempt}"

    @property
    def age(self) -> tuple[int, ...]:
        """Greater for one that was written later."""
        return self.term, self.attempt, self.step

    @property
    def manifest(self) -> str:
        return f"{self.folder}/{MANIFEST}"


class FitEnd(CheckpointId):
    """The state in which one of a program's fits has ended."""

    fit: int

    @property
    def folder(self) -> str:
        return f"{FITS}/{self.fit:06d}/{super().folder}"


def oldest_first(checkpoints: Iterable[CheckpointId]) -> list[CheckpointId]:
    distinct = {(c.step, c.term, c.attempt): c for c in checkpoints}
    return [distinct[key] for key in sorted(distinct)]


class PackedColumn(Record):
    name: str
    value_type: Literal["int64", "float32", "string"]
    width: int | None
    """A row has this many values or none. None allows any number."""
    is_required: bool


class PackManifest(Document):
    """Commits the repacked copy of one data file."""

    # 2: the parts may be in a cache, and may be of some of the source's columns.
    # 3: the parts may hold pages of rows.
    migrations = (unchanged, unchanged)

    source_url: str
    source_stamp: str
    source_sha256: str
    source_ranges: list[tuple[int, int]] | None = None
    """They are the bytes that the digest is of, if not all."""
    part_records: list[int]
    record_bytes: int
    mix_key: int | None = None
    """It keys the shuffle within each part. None stands for the file's place in its split."""
    cached_at: str | None = None
    """It is the folder of the parts, unless they are beside this file."""
    layout: list[PackedColumn] | None = None
    """With this, the parts hold pages of these columns, and not records."""
    page_rows: int = 1
    is_whole: bool = True
    """It is False once a reader has found a part damaged."""


class Result(Document):
    """Commits the exported model."""

    step: int
    metrics: Metrics
    asked_for: dict[str, int | None]
    files: dict[str, int]


def asked_for(job: JobSpec) -> dict[str, int | None]:
    """Return what may differ between two jobs of one run, and yet changes the result."""
    return job.model_dump(include={"steps", "epochs", "eval_steps"})


def claim_file(term: int) -> str:
    return f"{TERMS}/{term:06d}.claim"


def status_file(term: int) -> str:
    return f"{TERMS}/{term:06d}.json"


def log_file(term: int, process: str) -> str:
    return f"{LOGS}/term-{term}-{process}.log"


def log_piece(log: str, start: int) -> str:
    """Return where an object store, which cannot append, holds a log from this byte on."""
    return f"{log}{_PIECE}{start:012d}" if start else log


def output_log(term: int) -> str:
    """Return what a script prints on the chief."""
    return log_file(term, "output")


def rank_log(folder: str, term: int, rank: int) -> str:
    return f"{folder}/{log_file(term, f'rank-{rank}')}"


def pack_folder(split: Split, file_index: int) -> str:
    return f"{DATA}/{split}/{file_index:05d}"


def json_lines(content: bytes) -> Iterator[Any]:
    """Yield the lines, but for any that a kill has cut short."""
    for line in content.splitlines():
        with contextlib.suppress(ValueError):
            yield json.loads(line)


class RunDirectory(Store):
    """With a `term`, every change is refused once a later term has been claimed."""

    def __init__(self, url: str, term: int | None = None) -> None:
        super().__init__(url, guard=self.check_term)
        self.term = term

    def check_term(self) -> None:
        if self.term is None:
            return
        try:
            # This takes one request, where `exists` takes up to three.
            self.read(claim_file(self.term + 1))
        except MissingFileError:
            return
        raise SupersededError(
            f"another run took over {self.root} while this one was silent; "
            "this one has stopped, and the other goes on"
        )

    def terms(self, suffix: str) -> list[int]:
        stems = (name.removesuffix(suffix) for name in self.files(TERMS))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def pack_manifest(self, split: Split, file_index: int) -> PackManifest | None:
        name = f"{pack_folder(split, file_index)}/{MANIFEST}"
        return self.read_document(name, PackManifest, replaceable=True)

    def pack_manifests(self, split: Split, files: int) -> list[PackManifest | None]:
        return self.at_once(lambda index: self.pack_manifest(split, index), range(files))

    def checkpoints(self, *, committed_only: bool = True) -> list[CheckpointId]:
        matches = map(_CHECKPOINT_FILE.fullmatch, self.files(CHECKPOINTS))
        return oldest_first(
            CheckpointId(step=int(match[2]), term=int(match[3]), attempt=int(match[4]))
            for match in matches
            if match and (match[5] == MANIFEST or not committed_only)
        )

    def fit_ends(self) -> list[FitEnd]:
        matches = map(_FIT_END.fullmatch, self.files(FITS))
        names = "fit", "step", "term", "attempt"
        return [FitEnd(**dict(zip(names, map(int, m.groups()), strict=True))) for m in matches if m]

    def logs(self) -> dict[str, list[LogPiece]]:
        """Return them by their paths in the run directory."""
        found: dict[str, list[LogPiece]] = {}
        for file, size in self.files(LOGS).items():
            name, _, start = f"{LOGS}/{file}".partition(_PIECE)
            first = int(start or 0)
            found.setdefault(name, []).append(LogPiece(f"{LOGS}/{file}", first, first + size))
        return found

    def read_log(self, pieces: list[LogPiece], start: int = 0) -> bytes:
        ranges = []
        for piece in pieces:
            if start < piece.stop:  # While a log is being joined, its first file overlaps the rest.
                ranges.append((piece.file, max(0, start - piece.start), piece.stop - piece.start))
                start = piece.stop
        return b"".join(self.read_ranges(ranges) if ranges else ())

    def log_lines(self, part_of_name: str) -> Iterator[Any]:
        """Yield those of the JSON logs with such a name."""
        wanted = [pieces for name, pieces in self.logs().items() if part_of_name in name]
        for content in self.at_once(self.read_log, wanted):
            yield from json_lines(content)

    def kept_by_run_fn(self) -> list[dict[str, int]]:
        """Return the files in the two folders where a run_fn may keep its checkpoints."""
        return [files for folder in (WORK, TENSORBOARD) if (files := self.files(folder))]

    def delete_checkpoint(self, checkpoint: CheckpointId) -> None:
        self.delete_file(checkpoint.manifest)
        self.delete_like(checkpoint.folder, IN_CHECKPOINT)

    def set_aside(self, checkpoint: CheckpointId) -> None:
        """Set aside one that belongs to another fit. No resume looks at it again."""
        if self.files(checkpoint.folder):
            self.move_folder(checkpoint.folder, f"{SET_ASIDE}/{checkpoint.folder}", MANIFEST)

    def withdraw_model(self) -> None:
        """Delete the exported model, beginning with the file that commits it."""
        result = self.read_document(RESULT, Result, replaceable=True)
        for name in (RESULT, f"{MODEL}/{SAVED_MODEL}", KERAS_FILE):
            self.delete_file(name)
        self.delete_files(
            MODEL, {*(result.files if result else ()), *self.files_like(MODEL, IN_SAVED_MODEL)}
        )

    def finished_result(self, job: JobSpec) -> Result | None:
        """Return the result, if the exported model is whole and is the one that `job` asks for."""
        result = self.read_document(RESULT, Result, replaceable=True)
        if not result or result.asked_for != asked_for(job):
            return None
        return result if result.files.items() <= self.files(MODEL).items() else None


def publish_model(
    source: Store,
    source_folder: str,
    target: Store,
    folder: str,
    extras: Mapping[str, bytes] | None = None,
) -> dict[str, int]:
    """Copy a SavedModel so that a loader sees all of it or refuses the folder.

    No loader opens a folder without saved_model.pb, so that file goes first and comes last.
    `extras` are files to add or replace.
    """
    files = source.files(source_folder)
    target.delete_file(f"{folder}/{SAVED_MODEL}")
    target.delete_like(folder, IN_SAVED_MODEL)
    for name, content in (extras or {}).items():
        target.write(f"{folder}/{name}", content)

    def copy(name: str) -> None:
        target.copy_from(source, posixpath.join(source_folder, name), f"{folder}/{name}")

    target.at_once(copy, sorted(files.keys() - {*(extras or {}), SAVED_MODEL}))
    if SAVED_MODEL in files:
        copy(SAVED_MODEL)
    return files
