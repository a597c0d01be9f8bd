"""Keeps a warm start's rows with the values that they were learned for."""

import hashlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from tfx_convoy import storage
from tfx_convoy.errors import InputError
from tfx_convoy.run.training_record import TRAINING_RECORD, TrainingRecord
from tfx_convoy.storage import Store
from tfx_convoy.training import keras_internals
from tfx_convoy.training.model.transform import TransformOutput, read_vocabulary

Moves = dict[int, "Remapping"]
"""By the id of the weight."""


class Remapping:
    """Row i stands for entry i, and any further rows for values that are not in the vocabulary."""

    def __init__(self, name: str, old: list[bytes], new: list[bytes]) -> None:
        self.name = name
        places = {entry: row for row, entry in enumerate(old)}
        self._sizes = len(old), len(new)
        self._pairs = [(row, places[entry]) for row, entry in enumerate(new) if entry in places]

    def __str__(self) -> str:
        return f"{self.name} ({len(self._pairs)} of {self._sizes[1]} values)"

    def apply(self, saved: NDArray[Any], fresh: NDArray[Any]) -> NDArray[Any]:
        """A new value starts afresh. What does not fit is returned as it was saved."""
        old, new = self._sizes
        if len(saved) < old or len(fresh) < new:
            raise InputError(f"the vocabulary {self.name} has more entries than its layer has rows")
        if saved.shape[1:] != fresh.shape[1:]:
            return saved
        rows = np.array(fresh)
        targets, sources = np.array(self._pairs, int).reshape(-1, 2).T
        rows[targets] = saved[sources]
        if len(saved) - old == len(fresh) - new:
            rows[new:] = saved[old:]
        return rows


def lookup_digests(model: keras.Model) -> dict[str, str]:
    lookups = keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.TextVectorization
    return {
        layer.name: hashlib.sha256(
            repr(list(map(str, layer.get_vocabulary()))).encode()
        ).hexdigest()
        for layer in keras_internals.layers_of(model)
        if isinstance(layer, lookups)
    }


def plan_moves(
    model: keras.Model, base: Store, output: TransformOutput | None, rows_of: Mapping[str, str]
) -> Moves:
    """`rows_of` names each layer's vocabulary. A change that nothing accounts for is refused."""
    record = base.read_document(TRAINING_RECORD, TrainingRecord)
    for name, digest in lookup_digests(model).items():
        if record and record.lookups.get(name, digest) != digest:
            raise InputError(
                f"the layer {name} has another vocabulary than in the base model, so later rows "
                "would stand for other values; keep it fixed, or train without a warm start"
            )
    ours = output.vocabulary_files() if output else {}
    changed = {
        name
        for name in base.files("assets").keys() & ours.keys()
        if storage.file_digest(base.url(f"assets/{name}")) != storage.file_digest(ours[name])
    }
    layers = {layer.name: layer for layer in keras_internals.layers_of(model)}
    moves, explained = Moves(), set()
    for layer, vocabulary in rows_of.items():
        url = output and output.vocabulary_file_by_name(vocabulary)
        if not (url and layer in layers and layers[layer].weights):
            raise InputError(
                f"vocabulary_rows_fn pairs the layer {layer} with the vocabulary {vocabulary}, and "
                "the model or Transform has none of that name; check both"
            )
        explained.add(name := url.rpartition("/")[2])
        if name in changed:
            with storage.local_copy(base.url("assets")) as assets:
                old = read_vocabulary(f"{assets}/{name}")
            moves[id(layers[layer].weights[0])] = Remapping(vocabulary, old, read_vocabulary(url))
    if unexplained := changed - explained:
        raise InputError(
            f"the vocabulary {min(unexplained)} differs from the base model's, so its rows would "
            "stand for other values; name its layer in vocabulary_rows_fn, or train without a "
            "warm start"
        )
    return moves
