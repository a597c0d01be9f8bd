"""TFRecord files of tf.Example or tf.SequenceExample."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from tfx_convoy.data.sources import feature_lists, tfrecord
from tfx_convoy.data.sources.base import FeatureSpec, RecordSource


class TfExamples(RecordSource):
    record_name = "a tf.Example"

    def claims(self, url: str) -> bool:
        """TFRecords have no magic number, and `read` says what is wrong with any other file."""
        return True

    def read(self, url: str, tap: Callable[[bytes], Any] = lambda _: None) -> Iterator[bytes]:
        return tfrecord.read_records(url, tap)

    def keys_in(self, record: bytes) -> set[str] | None:
        try:
            message = tf.train.SequenceExample.FromString(record)
        except DecodeError:
            return None
        plain = {key for key, each in message.context.feature.items() if each.WhichOneof("kind")}
        return plain | set(message.feature_lists.feature_list)

    def lists_in(self, records: list[bytes]) -> set[str]:
        """The names of their feature lists."""
        valid = [record for record in records if self.keys_in(record)]
        messages = map(tf.train.SequenceExample.FromString, valid)
        return {key for message in messages for key in message.feature_lists.feature_list}

    def parse(self, records: Any, spec: FeatureSpec) -> dict[str, Any]:
        return feature_lists.parse(records, spec)

    def as_example(self, record: bytes, keys: set[str]) -> bytes:
        return tfrecord.keeping(record, keys.__contains__)
