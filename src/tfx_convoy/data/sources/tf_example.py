"""Looks into a serialized tf.Example or tf.SequenceExample, whose context is a tf.Example."""

from collections.abc import Callable, Iterable

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from google.protobuf.wrappers_pb2 import BytesValue
from tensorflow.core.example.example_pb2 import SequenceExample


def keys_in(record: bytes) -> set[str] | None:
    """Return None if it is neither."""
    try:
        message = SequenceExample.FromString(record)
    except DecodeError:
        return None
    plain = {key for key, each in message.context.feature.items() if each.WhichOneof("kind")}
    return plain | set(message.feature_lists.feature_list)


def keys_in_any(records: Iterable[bytes]) -> set[str]:
    return set().union(*(keys_in(record) or () for record in records))


def lists_in(records: Iterable[bytes]) -> set[str]:
    """Return the names of their feature lists."""
    messages = map(SequenceExample.FromString, filter(keys_in, records))
    return {key for message in messages for key in message.feature_lists.feature_list}


def may_have_lists(records: Iterable[bytes]) -> bool:
    """Tell whether any of these records has more than a tf.Example's one field.

    Joined messages parse as one, and a BytesValue takes the first field without looking into it.
    """
    try:
        return bool(UnknownFieldSet(BytesValue.FromString(b"".join(records))))
    except DecodeError:  # TensorFlow's parser is more lenient, so it must decide.
        return True


def keeping(record: bytes, wanted: Callable[[str], bool]) -> bytes:
    """Keep only the features whose names are wanted."""
    message = SequenceExample.FromString(record)
    for features in (message.context.feature, message.feature_lists.feature_list):
        for name in [name for name in features if not wanted(name)]:
            del features[name]
    return bytes(message.SerializeToString(deterministic=True))
