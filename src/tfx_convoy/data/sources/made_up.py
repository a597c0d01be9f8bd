"""Makes up examples with the form of real ones, so that no data travels with a model."""

import random
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

# A text of up to so many bytes keeps its punctuation, so that a date stays a date.
_LONGEST_FORM = 40
# It bounds all the examples together, since each copy of the model carries them.
_LARGEST_BYTES = 2 << 20


def answered(
    records: Sequence[bytes],
    layout_keys: Collection[str],
    ask: Callable[[list[bytes]], Mapping[str, Any]],
) -> list[bytes]:
    """Return those of the first kind to which `ask` gives finite numbers, if any does."""
    chance = random.Random(0)
    for number in (lambda: 2 * chance.random(), lambda: 1.0, lambda: 0.0):
        examples = _few(_made_up(record, layout_keys, number) for record in records)
        if not examples:
            break
        try:
            arrays = [np.asarray(output) for output in ask(examples).values()]
        except (tf.errors.OpError, UnicodeDecodeError):
            continue
        if all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f"):
            return examples
    return []


def _few(examples: Iterable[bytes]) -> list[bytes]:
    kept, room = [], _LARGEST_BYTES
    for example in examples:
        if len(example) <= room:
            kept.append(example)
            room -= len(example)
    return kept


def _made_up(record: bytes, layout_keys: Collection[str], number: Callable[[], float]) -> bytes:
    message = tf.train.SequenceExample.FromString(record)
    features = {name: [each] for name, each in message.context.feature.items()}
    for name, steps in message.feature_lists.feature_list.items():
        features.setdefault(name, []).extend(steps.feature)
    for feature in (f for name in sorted(features.keys() - layout_keys) for f in features[name]):
        if kind := feature.WhichOneof("kind"):
            values = getattr(feature, kind).value
            if kind == "bytes_list":
                values[:] = [_masked(text) for text in values]
            else:
                values[:] = [int(number()) if kind == "int64_list" else number() for _ in values]
    return bytes(message.SerializeToString(deterministic=True))


def _masked(text: bytes) -> bytes:
    if len(text) > _LONGEST_FORM or not re.fullmatch(rb"[ -~]*", text):
        return b"a" * len(text)
    letters = rb"(?!(?<=\d)T\d)[A-Za-z]"  # The T between a date and its time stays.
    return re.sub(rb"\d", b"1", re.sub(letters, b"a", text))
