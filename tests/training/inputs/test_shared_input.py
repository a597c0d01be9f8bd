"""Pipelines that workers make in turns, against plain iteration."""

import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.training.inputs.workers import Worker, as_bytes, on_workers, plainly
from tfx_convoy.training.model import plain_data

Dataset = tf.data.Dataset


def numbers(count, first=0):
    return Dataset.range(first, first + count).map(lambda n: n * 3 + 1)


ROW_STAGES = {
    "map": lambda data, n: data.map(lambda x: x * 2 + n),
    "parallel map": lambda data, n: data.map(lambda x: x - n, num_parallel_calls=2),
    "identity": lambda data, n: data.map(lambda x: x),
    "shuffle": lambda data, n: data.shuffle(3 * n, seed=n),
    "fixed shuffle": lambda data, n: data.shuffle(9, seed=n, reshuffle_each_iteration=False),
    "repeat": lambda data, n: data.repeat(1 + n % 2),
    "take": lambda data, n: data.take(10 + n),
    "skip": lambda data, n: data.skip(n % 3),
    "shard": lambda data, n: data.shard(2, n % 2),
    "filter": lambda data, n: data.filter(lambda x: x % 5 != n),
    "cache": lambda data, n: data.cache(),
    "zip": lambda data, n: Dataset.zip(data, numbers(30).shuffle(7, seed=n)).map(tf.add),
    "concatenate": lambda data, n: data.concatenate(numbers(n, 100).shuffle(4, seed=1)),
    "sample": lambda data, n: Dataset.sample_from_datasets([data, numbers(n, 200)], seed=n),
    "interleave": lambda data, n: data.interleave(lambda x: Dataset.range(x, x + 2), 2),
    "unbatch": lambda data, n: data.batch(n).map(lambda x: x - tf.reduce_min(x)).unbatch(),
}
BATCHINGS = {
    "batch": lambda data, n: data.map(lambda x: {"x": x, "text": tf.as_string(x)}).batch(n),
    "drop": lambda data, n: data.batch(n, drop_remainder=True),
    "padded": lambda data, n: data.map(lambda x: tf.range(x % 4)).padded_batch(n),
    "ragged": lambda data, n: data.map(lambda x: tf.range(x % 4)).ragged_batch(n),
    "sparse": lambda data, n: data.map(lambda x: tf.sparse.from_dense([x % 2, x])).batch(n),
    "mixing": lambda data, n: data.batch(n).map(lambda x: (tf.cumsum(x), tf.reduce_sum(x))),
}
LATER_STAGES = ["shuffle", "repeat", "take", "skip", "cache"]


@st.composite
def pipelines(draw):
    def some(names, most):
        return draw(st.lists(st.tuples(st.sampled_from(names), st.integers(1, 4)), max_size=most))

    batching = draw(st.sampled_from([*BATCHINGS])), draw(st.integers(2, 5))
    return some([*ROW_STAGES], 4), batching, some(LATER_STAGES, 2)


def built(plan):
    rows, (batching, size), later = plan
    data = numbers(23)
    for name, number in rows:
        data = ROW_STAGES[name](data, number)
    data = BATCHINGS[batching](data, size)
    for name, number in later:
        data = ROW_STAGES[name](data, number)
    return data


def check_drawn(plan, count, cut):
    expected = as_bytes(plainly(built(plan), 3, 999))
    _, got = on_workers(lambda: built(plan), count, 3, 999, threads=1 + cut % 2)
    assert as_bytes(got) == [expected] * count

    first = Worker(lambda: built(plan))
    first.epochs(1, 999)
    iter(first.feed)
    head = first.read(cut // 2)
    first.feed.note_hooks()  # This makes it store its iterator.
    head += first.read(1 + cut // 2)
    stored = plain_data.to_bytes([first.feed.place, first.feed.index, first.recorder.counts()])
    place, index, counts = plain_data.from_bytes(stored)
    second = Worker(lambda: built(plan))
    second.epochs(1, 1)
    second.recorder.set_counts(counts)
    second.feed.seek(place, index)
    assert as_bytes([head + second.read(999), *second.epochs(1, 999)]) == expected[1:]


DRAWN = pipelines(), st.integers(1, 4), st.integers(0, 7)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(*DRAWN)
def test_a_drawn_pipeline_gives_its_own_batches_on_any_workers_and_after_a_seek(plan, count, cut):
    check_drawn(plan, count, cut)


@pytest.mark.soak
@settings(max_examples=400, deadline=None, derandomize=True)
@given(*DRAWN)
def test_many_drawn_pipelines(plan, count, cut):
    check_drawn(plan, count, cut)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    for number in range(96):
        image = tf.constant(chance.integers(0, 255, (12, 12, 3), np.uint8))
        tf.io.write_file(f"{folder}/images/{number % 3}/{number}.jpg", tf.io.encode_jpeg(image))
        tf.io.write_file(f"{folder}/texts/{number % 3}/{number}.txt", f"line {number}")
        wave = tf.audio.encode_wav(chance.uniform(size=(40, 1)).astype("float32"), 8000)
        tf.io.write_file(f"{folder}/sounds/{number % 3}/{number}.wav", wave)
    for part in range(3):
        with tf.io.TFRecordWriter(f"{folder}/part-{part}") as writer:
            for number in range(part, 96, 3):
                example = tf.train.Example()
                example.features.feature["x"].float_list.value.append(number)
                example.features.feature["ids"].int64_list.value.extend(range(number % 3))
                writer.write(example.SerializeToString())
    return folder


FEATURES = {"x": tf.io.FixedLenFeature([], tf.float32), "ids": tf.io.VarLenFeature(tf.int64)}
OF_LIBRARIES = {
    "images": lambda folder: keras.utils.image_dataset_from_directory(
        folder / "images", batch_size=4, image_size=(8, 8), seed=1, verbose=False
    ),
    "texts": lambda folder: keras.utils.text_dataset_from_directory(
        folder / "texts", batch_size=4, seed=1, verbose=False
    ),
    "sounds": lambda folder: keras.utils.audio_dataset_from_directory(
        folder / "sounds", batch_size=4, seed=1, output_sequence_length=32, verbose=False
    ),
    "series": lambda _: keras.utils.timeseries_dataset_from_array(
        np.arange(99.0), np.arange(99), 4, batch_size=4, shuffle=True, seed=1
    ),
    "features": lambda folder: tf.data.experimental.make_batched_features_dataset(
        f"{folder}/part-*", 4, FEATURES, label_key="x", shuffle_seed=1, num_epochs=1
    ),
    "records": lambda folder: (
        Dataset.list_files(f"{folder}/part-*", seed=1)
        .interleave(tf.data.TFRecordDataset, 2, num_parallel_calls=2)
        .map(lambda record: tf.io.parse_single_example(record, FEATURES))
        .shuffle(20, seed=2)
        .batch(4)
        .prefetch(2)
    ),
}


@pytest.mark.parametrize("name", OF_LIBRARIES)
def test_each_of_three_workers_makes_a_third_of_a_librarys_batches(files, name):
    workers, got = on_workers(lambda: OF_LIBRARIES[name](files), 3, 2, 24)
    assert as_bytes(got) == [as_bytes(plainly(OF_LIBRARIES[name](files), 2, 24))] * 3
    assert [each.notices for each in workers] == [[]] * 3
    assert all(14 <= len(each.made) <= 19 for each in workers)


def test_a_stage_that_needs_the_values_is_named_and_what_follows_is_shared():
    def build():
        return numbers(96).filter(lambda x: x % 2 == 0).map(tf.square).batch(2)

    workers, _ = on_workers(build, 2, 1, 24)
    assert "up to its filter" in workers[0].notices[0]
    assert all(len(each.made) <= 14 for each in workers)


def test_workers_with_other_constants_all_get_the_chiefs_batches():
    offsets = iter([0, 0, 5])

    def build():
        offset = next(offsets)
        return Dataset.range(40).map(lambda x: x + offset * tf.cast(x > 9, tf.int64)).batch(2)

    expected = as_bytes(plainly(build()))
    assert as_bytes(on_workers(build, 2)[1]) == [expected] * 2


def _in_a_loop(x):
    return tf.map_fn(lambda _: tf.random.uniform([]), tf.zeros(2))


NOISES = {
    "draws": lambda: lambda x: tf.stack([tf.random.uniform([]), tf.random.uniform([])]),
    "loop": lambda: _in_a_loop,
    "branch": lambda: lambda x: tf.cond(x >= 0, lambda: tf.random.uniform([2]), lambda: tf.ones(2)),
    "layer": lambda: (
        lambda x, layer=keras.layers.RandomBrightness(0.5, (0, 1), seed=1): tf.stack(  # noqa: B008
            [layer(tf.fill([1, 1, 1], 0.5))[0, 0, 0] for _ in range(2)]
        )
    ),
    "generator": lambda: (
        lambda x, own=tf.random.Generator.from_seed(1): own.uniform([2])  # noqa: B008
    ),
}


@pytest.mark.parametrize("before_a_filter", [False, True])
@pytest.mark.parametrize("name", NOISES)
def test_noise_is_fresh_uniform_and_the_same_on_any_workers_and_after_a_seek(name, before_a_filter):
    def build():
        data = Dataset.range(128).map(NOISES[name]())
        return (data.filter(lambda x: x[0] < 2) if before_a_filter else data).batch(16)

    (alone,), shared = (on_workers(build, count)[1] for count in (1, 3))
    assert as_bytes(shared) == [as_bytes(alone)] * 3
    values = np.ravel(alone)
    assert len(set(values)) > 0.99 * len(values)
    assert (values.mean(), values.std()) == pytest.approx((0.5, 12**-0.5), abs=0.04)

    first, second = Worker(build), Worker(build)
    first.epochs(1, 12)
    first.epochs(1, 3)
    second.epochs(1, 1)
    second.feed.seek(first.feed.place, 3)
    assert as_bytes(second.read(12)) == as_bytes(alone[1][3:])


def test_an_image_and_its_mask_are_flipped_alike():
    image = tf.reshape(tf.range(2.0), [1, 2, 1])

    def build():
        flips = [keras.layers.RandomFlip("horizontal", seed=4) for _ in range(2)]
        flips += [lambda x: tf.image.random_flip_left_right(x, seed=1)] * 2
        each = [Dataset.range(64).map(lambda _, flip=flip: flip(image)[0, 0, 0]) for flip in flips]
        return Dataset.zip(*each).batch(64)

    ((by_layer, mask, by_op, other_mask),) = on_workers(build, 1, 1)[1][0][0]
    assert (by_layer.tolist(), by_op.tolist()) == (mask.tolist(), other_mask.tolist())
    assert 0.2 < by_layer.mean() < 0.8
    assert 0.2 < by_op.mean() < 0.8


def test_a_shuffle_goes_on_from_the_programs_own_passes_and_they_from_the_feeds():
    def build():
        return numbers(20).shuffle(20, seed=3).batch(5)

    worker = Worker(build)
    got = plainly(worker.dataset, 1) + worker.epochs(2, 12) + plainly(worker.dataset, 1)
    assert as_bytes(got) == as_bytes(plainly(build(), 4))


@pytest.mark.parametrize("calls", [None, 1, 2, tf.data.AUTOTUNE])
@pytest.mark.parametrize("is_nested", [False, True])
def test_an_interleave_has_the_plain_order_on_a_worker_with_one_core(calls, is_nested):
    def mixed(_=None):
        return Dataset.range(6).interleave(lambda n: Dataset.range(n, 60, 6), None, None, calls)

    def build():
        return (Dataset.range(1).flat_map(mixed) if is_nested else mixed()).batch(5)

    expected, cores = plainly(build(), 1), os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        got = Worker(build).epochs(1, 12)
    finally:
        os.sched_setaffinity(0, cores)
    assert as_bytes(got) == as_bytes(expected)


def test_a_pass_starts_no_tuner_whose_end_it_would_have_to_wait_for():
    def tuners():
        names = Path("/proc/self/task").glob("*/comm")
        return {each for each in names if each.read_text().startswith("tf_data_model")}

    def build():
        return Dataset.range(99).map(lambda n: n + 1, tf.data.AUTOTUNE).filter(lambda n: n > 1)

    before, worker = tuners(), Worker(lambda: build().batch(2))
    worker.epochs(1, 3)
    assert tuners() <= before
