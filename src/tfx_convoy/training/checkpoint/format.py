"""A checkpoint on disk: the variables as one .npz file, then a manifest that commits it."""

import hashlib
import io
import zipfile
from typing import IO, Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from pydantic import Field

from tfx_convoy.documents import Document, NewerFormatError, Record
from tfx_convoy.run.rundir import CheckpointId, RunDirectory
from tfx_convoy.storage import MissingFileError
from tfx_convoy.training.checkpoint.slices import DamagedCheckpointError, Piece, Region, assemble
from tfx_convoy.training.model.plain_data import Encoded

STATE = "state.npz"
_CHUNK_BYTES = 1 << 20


class VariableInfo(Record):
    path: str
    shape: list[int]
    dtype: str

    def __str__(self) -> str:
        return f"{self.path} ({self.dtype}, shape {self.shape})"


class Manifest(Document):
    step: int
    variables: list[VariableInfo]
    """In the order of the file's arrays, which are named arr_0, arr_1 and so on."""
    callbacks: Any
    """Their attributes. Arrays among them follow the variables in the file."""
    pieces: list[Piece] = Field(default_factory=list, exclude_if=lambda pieces: not pieces)
    """Of the sharded variables, whose own arrays in the file are empty."""
    state_bytes: int
    state_sha256: str
    sha256: str = ""
    """Of this manifest, with this field left out."""

    def own_digest(self) -> str:
        return hashlib.sha256(self.model_dump_json(exclude={"sha256"}).encode()).hexdigest()


class _Hashing(io.RawIOBase):
    """Not seekable, so the zip writer streams and never goes back over hashed bytes."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.digest = hashlib.sha256()
        self.size = 0

    def write(self, data: Any) -> int:
        self.digest.update(data)
        self._stream.write(data)
        self.size += len(data)
        return len(data)


def _write_npz(stream: _Hashing, arrays: list[NDArray[Any]]) -> None:
    """What `np.savez` writes, without the 32 MB of buffers that it copies through."""
    with zipfile.ZipFile(stream, "w") as archive:
        for index, array in enumerate(arrays):
            with archive.open(f"arr_{index}.npy", "w", force_zip64=True) as entry:
                header = np.lib.format.header_data_from_array_1_0(array)
                np.lib.format.write_array_header_1_0(entry, header)
                content = array.reshape(-1).view(np.uint8).data
                for start in range(0, len(content), _CHUNK_BYTES):
                    entry.write(content[start : start + _CHUNK_BYTES])


def write_checkpoint(
    run: RunDirectory,
    checkpoint: CheckpointId,
    variables: list[VariableInfo],
    arrays: list[NDArray[Any]],
    callbacks: Encoded,
    pieces: list[Piece],
) -> None:
    with run.writer(f"{checkpoint.folder}/{STATE}") as stream:
        hashing = _Hashing(stream)
        _write_npz(hashing, arrays + callbacks.arrays)
    manifest = Manifest(
        step=checkpoint.step,
        variables=variables,
        callbacks=callbacks.tree,
        pieces=pieces,
        state_bytes=hashing.size,
        state_sha256=hashing.digest.hexdigest(),
    )
    manifest.sha256 = manifest.own_digest()
    run.write(checkpoint.manifest, manifest.to_bytes())


def read_checkpoint(run: RunDirectory, checkpoint: CheckpointId) -> tuple[Manifest, Any]:
    """Return the manifest and the arrays by name, both verified."""
    try:
        text = run.read(checkpoint.manifest)
        manifest = Manifest.from_bytes(text, run.url(checkpoint.manifest))
    except MissingFileError:
        raise DamagedCheckpointError("its manifest is missing") from None
    except (ValueError, NewerFormatError):
        # A later release would have been refused at job.json, so a higher version here is damage.
        raise DamagedCheckpointError("its manifest is unreadable") from None
    if manifest.sha256 != manifest.own_digest() or manifest.step != checkpoint.step:
        raise DamagedCheckpointError("its manifest has a wrong checksum")
    try:
        state = run.read(f"{checkpoint.folder}/{STATE}")
    except MissingFileError:
        raise DamagedCheckpointError(f"{STATE} is missing") from None
    if len(state) != manifest.state_bytes:
        raise DamagedCheckpointError(f"{STATE} has {len(state)} of {manifest.state_bytes} bytes")
    if hashlib.sha256(state).hexdigest() != manifest.state_sha256:
        raise DamagedCheckpointError(f"{STATE} has a wrong checksum")
    return manifest, np.load(io.BytesIO(state), allow_pickle=False)


class SavedState:
    """Making one, or reading from it, may raise `DamagedCheckpointError`."""

    def __init__(self, run: RunDirectory, checkpoint: CheckpointId) -> None:
        self.run = run
        self._checkpoint = checkpoint
        self.manifest, self._arrays = read_checkpoint(run, checkpoint)

    def values(self, index: int, region: Region | None = None) -> NDArray[Any]:
        """Of one variable; by default all."""
        variable = self.manifest.variables[index]
        dtype = tf.as_dtype(variable.dtype).as_numpy_dtype
        region = tuple(map(range, variable.shape)) if region is None else region
        if pieces := [piece for piece in self.manifest.pieces if piece.variable == index]:
            return assemble(self.run, self._checkpoint, pieces, region, dtype)
        # An .npy header cannot name bfloat16, so the bytes are given their type again.
        whole = self._arrays[f"arr_{index}"].view(dtype)
        return np.asarray(whole[tuple(slice(side.start, side.stop) for side in region)], order="C")

    def callbacks(self) -> Encoded:
        rest = range(len(self.manifest.variables), len(self._arrays))
        return Encoded(self.manifest.callbacks, [self._arrays[f"arr_{i}"] for i in rest])
