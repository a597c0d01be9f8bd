"""A checkpoint on disk, for every back end: a file for each worker that saves, then a manifest.

The arrays are numbered in this order: the model's weights, the optimizer's variables, the learning
rate's scale and the running loss, the metrics' variables, any other variables of the step, and the
callbacks' arrays. A program's checkpoint has the model's variables, and then the others of its
step.
"""

import hashlib
import io
import json
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pydantic_core
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.documents import Document, Record
from tfx_convoy.run.rundir import CheckpointId, RunDirectory
from tfx_convoy.storage import MissingFileError
from tfx_convoy.training.checkpoint import slices
from tfx_convoy.training.checkpoint.migrations import ARCHIVE, MANIFEST_MIGRATIONS
from tfx_convoy.training.checkpoint.slices import DamagedCheckpointError, Receipt, Slice, StateFile
from tfx_convoy.training.collectives.reducer import Alone, Reducer, broadcast_bytes
from tfx_convoy.training.model.plain_data import Encoded
from tfx_convoy.training.step.state import VariableBlock


class VariableInfo(Record):
    path: str
    shape: list[int]
    dtype: str

    def __str__(self) -> str:
        return f"{self.path} ({self.dtype}, shape {self.shape})"


def describe(variables: Sequence[Any]) -> list[VariableInfo]:
    return [VariableInfo(path=v.path, shape=list(v.shape), dtype=v.dtype) for v in variables]


class Manifest(Document):
    migrations = MANIFEST_MIGRATIONS

    step: int
    variables: list[VariableInfo]
    lists_all_variables: bool = True
    """If not, any further ones start afresh."""
    callbacks: Any
    """What they remember, and what they have changed of the step."""
    callback_arrays: list[VariableInfo]
    """Slices number them after the variables."""
    files: list[StateFile]
    """The chief's first."""
    slices: list[Slice]
    sha256: str = ""
    """Of the other fields as they were written, in compact JSON."""


def _digest(fields: dict[str, Any]) -> str:
    others = {name: value for name, value in fields.items() if name != "sha256"}
    return hashlib.sha256(pydantic_core.to_json(others)).hexdigest()


def write_checkpoint(
    run: RunDirectory,
    checkpoint: CheckpointId,
    variables: list[VariableInfo],
    blocks: list[VariableBlock],
    callbacks: Encoded,
    rank: int,
    writers: int,
) -> None:
    """Each of the `writers` calls it with its own blocks. The chief returns once all are there."""
    folder, arrays = checkpoint.folder, [] if rank else callbacks.arrays
    extra = [VariableInfo(path="callbacks", shape=[*a.shape], dtype=str(a.dtype)) for a in arrays]
    blocks = blocks + [
        VariableBlock(n, (0,) * a.ndim, a) for n, a in enumerate(arrays, len(variables))
    ]
    paths = [each.path for each in variables + extra]
    own = slices.write_slices(run, folder, f"state-{rank}.safetensors", blocks, paths)
    if rank:
        run.write(f"{folder}/state-{rank}.json", own.to_bytes())
        return
    receipts = [own, *_await_receipts(run, folder, writers)]
    manifest = Manifest(
        step=checkpoint.step,
        variables=variables,
        callbacks=callbacks.tree,
        callback_arrays=extra,
        files=[receipt.file for receipt in receipts],
        slices=[each for receipt in receipts for each in receipt.slices],
    )
    manifest.sha256 = _digest(manifest.model_dump(mode="json"))
    run.write(checkpoint.manifest, manifest.to_bytes())


def _await_receipts(run: RunDirectory, folder: str, writers: int) -> list[Receipt]:
    """For as long as it takes: if a worker dies first, the agent ends this one too."""
    names = [f"state-{rank}.json" for rank in range(1, writers)]
    while names and not set(names) <= set(run.children(folder)):
        time.sleep(0.01 if run.is_on_disk else 0.5)
    return run.at_once(lambda name: Receipt.from_bytes(run.read(f"{folder}/{name}"), name), names)


def read_manifest(run: RunDirectory, checkpoint: CheckpointId) -> Manifest:
    try:
        text = run.read(checkpoint.manifest)
        # First, so that a flipped bit cannot pass for a later format version.
        if _digest(fields := dict(json.loads(text))) != fields.get("sha256"):
            raise DamagedCheckpointError("its manifest has a wrong checksum")
        manifest = Manifest.from_bytes(text, run.url(checkpoint.manifest))
    except MissingFileError:
        raise DamagedCheckpointError("its manifest is missing") from None
    except (ValueError, TypeError):
        raise DamagedCheckpointError("its manifest is unreadable") from None
    if manifest.step != checkpoint.step:
        raise DamagedCheckpointError("its manifest is that of another step")
    return manifest


class SavedState:
    """Making one, or reading from it, may raise `DamagedCheckpointError`.

    The whole arrays are read at once, since every worker needs them: by rank 0 of the `readers`,
    which passes them on. Each worker reads a sharded variable's slices by itself.
    """

    def __init__(
        self, run: RunDirectory, checkpoint: CheckpointId, readers: Reducer | None = None
    ) -> None:
        self.run = run
        self._folder = checkpoint.folder
        self._whole: dict[int, NDArray[Any]] = {}
        readers, problem = readers or Alone(), ""
        if readers.rank == 0:
            try:
                self._take(read_manifest(run, checkpoint))
                self._check_sizes()
                self._whole = self._read_whole_arrays()
            except DamagedCheckpointError as error:
                problem = str(error)
        if problem := broadcast_bytes(readers, problem.encode()).decode():
            raise DamagedCheckpointError(problem)
        if readers.size > 1:
            self._pass_on(readers)

    def _take(self, manifest: Manifest) -> None:
        self.manifest, self.variables = manifest, manifest.variables
        self.lists_all_variables = manifest.lists_all_variables
        self._shapes = [each.shape for each in manifest.variables + manifest.callback_arrays]
        self._dtypes = [np.dtype(tf.as_dtype(v.dtype).as_numpy_dtype) for v in manifest.variables]
        self._dtypes += [np.dtype(array.dtype) for array in manifest.callback_arrays]

    def _check_sizes(self) -> None:
        sizes = self.run.files(self._folder)
        for file in self.manifest.files:
            if file.name not in sizes:
                raise DamagedCheckpointError(f"{file.name} is missing")
            if sizes[file.name] != file.size:
                raise DamagedCheckpointError(
                    f"{file.name} has {sizes[file.name]} of {file.size} bytes"
                )

    def _pass_on(self, readers: Reducer) -> None:
        manifest = broadcast_bytes(readers, b"" if readers.rank else self.manifest.to_bytes())
        indices = json.loads(broadcast_bytes(readers, json.dumps([*self._whole]).encode()))
        content = broadcast_bytes(readers, b"".join(a.tobytes() for a in self._whole.values()))
        if readers.rank:
            self._take(Manifest.from_bytes(manifest, self._folder))
            offset = 0
            for index in indices:
                shape = self._shapes[index]
                flat = np.frombuffer(content, self._dtypes[index], math.prod(shape), offset)
                self._whole[index] = flat.reshape(shape)
                offset += flat.nbytes

    def _read_whole_arrays(self) -> dict[int, NDArray[Any]]:
        manifest, first = self.manifest, self.manifest.files[0]
        span = first.name, 0, first.header_size, first.header_sha256
        (header,) = slices.read_checked(self.run, self._folder, [span])
        if first.name == ARCHIVE:
            sharded = {each.variable for each in manifest.slices}
            arrays = np.load(io.BytesIO(header), allow_pickle=False)
            return {n: arrays[f"arr_{n}"] for n in range(len(arrays)) if n not in sharded}
        whole = [each for each in manifest.slices if each.shape == self._shapes[each.variable]]
        values = slices.read_slices(self.run, self._folder, whole, self._dtypes)
        return {each.variable: array for each, array in zip(whole, values, strict=True)}

    def values(self, index: int) -> NDArray[Any]:
        if index in self._whole:  # A NumPy archive cannot name bfloat16.
            return np.asarray(self._whole[index].view(self._dtypes[index]), order="C")
        values = np.empty(self._shapes[index], self._dtypes[index])
        for each in (each for each in self.manifest.slices if each.variable == index):
            (values[each.box],) = slices.read_slices(self.run, self._folder, [each], self._dtypes)
        return values

    def callbacks(self) -> Encoded:
        rest = sorted(index for index in self._whole if index >= len(self.manifest.variables))
        return Encoded(self.manifest.callbacks, [np.array(self._whole[index]) for index in rest])
