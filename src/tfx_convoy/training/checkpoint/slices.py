"""The pieces of sharded variables in a checkpoint. Each worker writes its own into one file."""

import hashlib
import math
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.documents import Document, Record
from tfx_convoy.run.rundir import CheckpointId, RunDirectory
from tfx_convoy.storage import MissingFileError

Region = tuple[range, ...]


class DamagedCheckpointError(Exception):
    """The message says what is wrong with it."""


class Block(NamedTuple):
    """Values of one variable that a worker holds."""

    variable: int
    start: tuple[int, ...] | None
    """None for the whole."""
    values: NDArray[Any]


class Piece(Record):
    variable: int
    start: list[int]
    shape: list[int]
    file: str
    offset: int
    sha256: str

    @property
    def region(self) -> Region:
        return tuple(range(a, a + size) for a, size in zip(self.start, self.shape, strict=True))


class _Part(Document):
    """Tells the chief that a worker's file is whole."""

    pieces: list[Piece]


def write_part(run: RunDirectory, checkpoint: CheckpointId, rank: int, blocks: list[Block]) -> None:
    file, pieces, offset = f"part-{rank}.bin", [], 0
    with run.writer(f"{checkpoint.folder}/{file}") as stream:
        for variable, start, values in blocks:
            content = values.reshape(-1).view(np.uint8).data
            stream.write(content)
            piece = {"variable": variable, "start": start, "shape": values.shape, "offset": offset}
            digest = hashlib.sha256(content).hexdigest()
            pieces.append(Piece.model_validate(piece | {"file": file, "sha256": digest}))
            offset += len(content)
    run.write(f"{checkpoint.folder}/part-{rank}.json", _Part(pieces=pieces).to_bytes())


def await_parts(run: RunDirectory, checkpoint: CheckpointId, workers: int) -> list[Piece]:
    """For as long as it takes: if a worker dies first, the agent ends this one too."""
    names = [f"part-{rank}.json" for rank in range(workers)]
    while not set(names) <= set(run.children(checkpoint.folder)):
        time.sleep(0.01 if run.is_local else 0.5)
    parts = (_Part.from_bytes(run.read(f"{checkpoint.folder}/{name}"), name) for name in names)
    return [piece for part in parts for piece in part.pieces]


def assemble(
    run: RunDirectory, checkpoint: CheckpointId, pieces: list[Piece], region: Region, dtype: Any
) -> NDArray[Any]:
    """A region of one variable, from those of its `pieces` that overlap it, one at a time."""
    values = np.empty([len(side) for side in region], dtype)
    for piece in pieces:
        both = [
            range(max(a.start, b.start), min(a.stop, b.stop))
            for a, b in zip(region, piece.region, strict=True)
        ]
        if all(both):
            values[_within(both, region)] = _read(run, checkpoint, piece, values.dtype)[
                _within(both, piece.region)
            ]
    return values


def _within(inner: list[range], outer: Region) -> tuple[slice, ...]:
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True)
    )


def _read(run: RunDirectory, checkpoint: CheckpointId, piece: Piece, dtype: Any) -> NDArray[Any]:
    end = piece.offset + math.prod(piece.shape) * dtype.itemsize
    try:
        (content,) = run.read_ranges([(f"{checkpoint.folder}/{piece.file}", piece.offset, end)])
    except MissingFileError:
        raise DamagedCheckpointError(f"{piece.file} is missing") from None
    if hashlib.sha256(content).hexdigest() != piece.sha256:
        raise DamagedCheckpointError(f"{piece.file} has a wrong checksum")
    return np.frombuffer(content, dtype).reshape(piece.shape)
