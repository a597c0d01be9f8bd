"""TFRecord files of tf.Example."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from tfx_convoy.data.sources import tfrecord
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
            features = tf.train.Example.FromString(record).features.feature
        except DecodeError:
            return None
        return {key for key, feature in features.items() if feature.WhichOneof("kind")}

    def parse(self, records: Any, spec: FeatureSpec) -> dict[str, Any]:
        return dict(tf.io.parse_example(records, spec))

    def as_example(self, record: bytes, keys: set[str]) -> bytes:
        return tfrecord.keeping(tf.train.Example.FromString(record), keys.__contains__)
