"""Input alone, on one core, from data too large to stay parsed: ours, and a tuned tf.data's."""

import gc
import itertools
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
from tfx_convoy.data.feed import RecordFeed
from tfx_convoy.data.layout import layout_for
from tfx_convoy.data.order import DataOrder
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.data.packing.orders import PackOrder, carry_out
from tfx_convoy.data.sources.registry import source_of
from tfx_convoy.run import rundir
from tfx_convoy.training.model.features import Features, keys_read_by

FILES, ROWS, BATCH, EPOCHS = 4, 76_800, 256, 4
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
            for record in itertools.chain(*source_of(table).read(table, keys_read_by(spec), len)):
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


KINDS = {"GZIP TFRecords": ("*.gz", from_tfrecords), "Parquet": ("*.parquet", from_parquet)}


def pack(urls, features, folder):
    """As a worker does, with the check of each record."""
    run, files, manifests = rundir.RunDirectory(str(folder)), find_data_files("train", urls), []
    for place, file in enumerate(files):
        where = {
            "run_dir": run.root,
            "folder": rundir.pack_folder("train", place),
            "cache_dir": None,
        }
        order = PackOrder(
            layout=layout_for(features.spec),
            file=file,
            wanted=features.wanted,
            mix_key=0,
            term=None,
            **where,
        )
        manifests.append(carry_out(order, features.check_records).result())
    return PackedSplit(run, "train", files, manifests)


def seconds_for_an_epoch(iterator):
    @tf.function
    def take(iterator, count):
        for _ in tf.range(count):
            next(iterator)

    take(iterator, tf.constant(100))
    started = time.monotonic()
    take(iterator, tf.constant(EPOCHS * FILES * ROWS // BATCH))
    return (time.monotonic() - started) / EPOCHS


def seconds_of(side, kind, content, place):
    """Return those of the first epoch and of a later one. The peer's are all alike."""
    (pattern, peer), spec = KINDS[kind], SPECS[content]
    urls = sorted(map(str, place.glob(pattern)))
    if side == "theirs":
        return [seconds_for_an_epoch(iter(peer(urls, spec)))] * 2
    model = keras.Model()
    model.compile(loss="mse")
    features = Features(spec, Recipe(label_key="y", global_batch_size=BATCH), model, None)
    started = time.monotonic()
    data = pack(urls, features, place / "packed")
    packing = time.monotonic() - started
    order = DataOrder.for_data(data.records, data.record_bytes, BATCH, seed=0)
    later = seconds_for_an_epoch(RecordFeed(features, range(BATCH)).start(data, order, 0))
    shutil.rmtree(place / "packed")
    return [packing + later, later]


def forked(function, *arguments):
    """Each timing has its own process, since a generator's dataset changes malloc's settings."""
    receiver, sender = os.pipe()
    if not (child := os.fork()):
        os.write(sender, json.dumps(function(*arguments)).encode())
        os._exit(0)
    os.close(sender)
    with open(receiver) as stream:
        answer = json.load(stream)
    os.waitpid(child, 0)
    return answer


def measure(folder, rounds):
    """Yield a title, and for each round our records a second and the peer's."""
    gc.freeze()  # A worker does that too, after its imports.
    for number, (content, spec) in enumerate(SPECS.items()):
        forked(write, place := folder / f"input-{number}", spec)
        for kind in KINDS:
            sides = ["ours", "theirs"] * rounds
            seconds = [forked(seconds_of, side, kind, content, place) for side in sides]
            first, later, theirs, _ = FILES * ROWS / np.reshape(seconds, (rounds, 4)).T
            yield f"{kind}, {content}", later, theirs
            yield "The same, first epoch", first, theirs


if __name__ == "__main__":
    for title, *rates in measure(Path(sys.argv[1]), int(sys.argv[2])):
        print(json.dumps([title, *map(list, rates)]), flush=True)
