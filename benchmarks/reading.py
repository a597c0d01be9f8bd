"""Input alone, on one core, from data too large to stay parsed: ours, and a tuned tf.data's."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from tfx_convoy.config.data_files import find_data_files
from tfx_convoy.config.options import Recipe
from tfx_convoy.data.feed import Feed
from tfx_convoy.data.order import DataOrder
from tfx_convoy.data.packed import PackedFile, PackedSplit
from tfx_convoy.data.packing.orders import Order, carry_out
from tfx_convoy.data.sources.registry import source_of
from tfx_convoy.run import rundir
from tfx_convoy.training.model.features import Features, keys_read_by

FILES, ROWS, BATCH = 4, 76_800, 256
NUMBERS = {"x": tf.io.FixedLenFeature([64], tf.float32), "y": tf.io.FixedLenFeature([], tf.int64)}
VARIED = {"title": tf.io.FixedLenFeature([], tf.string), "seen": tf.io.RaggedFeature(tf.int64)}
SPECS = {"numbers": NUMBERS, "text and lists": NUMBERS | VARIED}
AUTO = tf.data.AUTOTUNE


def write(folder, spec):
    folder.mkdir()
    for number in range(FILES):
        random = np.random.default_rng(number)
        ends = np.cumsum([0, *random.integers(40, size=ROWS)])
        words = random.integers(5000, size=(ROWS, 8)).tolist()
        columns = {
            "x": pa.FixedSizeListArray.from_arrays(random.random(64 * ROWS, np.float32), 64),
            "y": random.integers(10, size=ROWS),
            "title": [" ".join(f"w{word}" for word in row) for row in words],
            "seen": pa.ListArray.from_arrays(ends, random.integers(10**5, size=ends[-1])),
        }
        table = str(folder / f"{number}.parquet")
        pq.write_table(pa.table({key: columns[key] for key in spec}), table, use_dictionary=False)
        with tf.io.TFRecordWriter(str(folder / f"{number}.gz"), "GZIP") as writer:
            for record in source_of(table).read(table, keys_read_by(spec), len):
                writer.write(record)


def from_tfrecords(urls, spec):
    files = tf.data.Dataset.from_tensor_slices(urls).repeat()
    records = files.interleave(
        lambda url: tf.data.TFRecordDataset(url, "GZIP", 1 << 20), FILES, BATCH, AUTO
    )
    batches = records.shuffle(16_384).batch(BATCH, drop_remainder=True)
    return batches.map(lambda batch: tf.io.parse_example(batch, spec), AUTO).prefetch(AUTO)


def from_parquet(urls, spec):
    """tf.data has no reader for it, so Arrow hands over shuffled chunks."""

    def chunks():
        while True:
            for chunk in (x for url in urls for x in pq.ParquetFile(url).iter_batches(60 * BATCH)):
                mixed = chunk.take(np.random.permutation(len(chunk)))
                found = {"x": mixed["x"].flatten().to_numpy().reshape(-1, 64), "y": mixed["y"]}
                if "seen" in spec:
                    lists = mixed["seen"].flatten().to_numpy(), mixed["seen"].offsets.to_numpy()
                    found["seen"] = tf.RaggedTensor.from_row_splits(*lists, validate=False)
                    found["title"] = mixed["title"].to_numpy(False)
                yield found | {"y": mixed["y"].to_numpy()}

    kinds = {
        "x": tf.TensorSpec([None, 64]),
        "seen": tf.RaggedTensorSpec([None, None], tf.int64, 1, tf.int32),
    }
    kinds = {key: kinds.get(key) or tf.TensorSpec([None], spec[key].dtype) for key in spec}

    def cut(chunk):
        starts = tf.data.Dataset.range(0, 60 * BATCH, BATCH, output_type=tf.int32)
        return starts.map(lambda at: {key: x[at : at + BATCH] for key, x in chunk.items()})

    return (
        tf.data.Dataset.from_generator(chunks, output_signature=kinds).flat_map(cut).prefetch(AUTO)
    )


def pack(urls, features, folder):
    """As a worker does, with the check of each record."""
    run, files, manifests = rundir.RunDirectory(str(folder)), find_data_files("train", urls), []
    for place, file in enumerate(files):
        where = {
            "run_dir": run.root,
            "folder": rundir.pack_folder("train", place),
            "cache_dir": None,
        }
        order = Order(file=file, wanted=features.wanted, mix_key=0, term=None, **where)
        manifests.append(carry_out(order).result())
        for records in PackedFile(run, "train", place, manifests[-1]).parts_in_order():
            features.check_records(records, file.url, 0)
    return PackedSplit(run, "train", files, manifests)


def seconds_for_an_epoch(iterator):
    @tf.function
    def take(iterator, count):
        for _ in tf.range(count):
            next(iterator)

    take(iterator, tf.constant(100))
    started = time.monotonic()
    take(iterator, tf.constant(FILES * ROWS // BATCH))
    return time.monotonic() - started


def epochs(urls, spec, peer, folder):
    """The seconds of our first epoch, of a later one, and of the peer's."""
    model = keras.Model()
    model.compile(loss="mse")
    features = Features(spec, Recipe(label_key="y", global_batch_size=BATCH), model, None)
    started = time.monotonic()
    data = pack(urls, features, folder)
    packing = time.monotonic() - started
    order = DataOrder.for_data(data.records, data.record_bytes, BATCH, seed=0)
    ours = seconds_for_an_epoch(Feed(features, range(BATCH)).start(data, order, 0))
    theirs = seconds_for_an_epoch(iter(peer(urls, spec)))
    shutil.rmtree(folder)
    return packing + ours, ours, theirs


def measure(folder, rounds):
    """Yield a title, and for each round our records a second and the peer's."""
    for number, (content, spec) in enumerate(SPECS.items()):
        write(place := folder / f"input-{number}", spec)
        for kind, pattern, peer in (
            ("GZIP TFRecords", "*.gz", from_tfrecords),
            ("Parquet", "*.parquet", from_parquet),
        ):
            urls = sorted(map(str, place.glob(pattern)))
            seconds = [epochs(urls, spec, peer, folder / "packed") for _ in range(rounds)]
            first, later, theirs = FILES * ROWS / np.array(seconds).T
            yield f"{kind}, {content}", later, theirs
            yield "The same, first epoch", first, theirs


if __name__ == "__main__":
    for title, *rates in measure(Path(sys.argv[1]), int(sys.argv[2])):
        print(json.dumps([title, *map(list, rates)]), flush=True)
    os._exit(0)  # the peers' generators never end
