import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tfx_convoy.config.options import split_evenly
from tfx_convoy.data.order import DataOrder, permute

orders = st.builds(
    lambda records, batch, span_steps, seed: DataOrder(records, batch, span_steps * batch, seed),
    records=st.integers(1, 40) | st.integers(500, 1500),
    batch=st.integers(1, 40),
    span_steps=st.integers(1, 60),
    seed=st.integers(0, 2**32 - 1),
)


def batches(order, steps, first_step=0, slots=None):
    slots = slots or range(order.batch_size)
    ids = itertools.chain.from_iterable(order.record_ids(first_step, slots))
    return np.fromiter(ids, int, steps * len(slots)).reshape(steps, len(slots))


@given(orders)
def test_each_epoch_has_each_record_once(order):
    stream = batches(order, -(-2 * order.records // order.batch_size)).ravel()
    for epoch in stream[: 2 * order.records].reshape(2, -1):
        assert sorted(epoch) == list(range(order.records))


@given(orders, st.integers(1, 5))
def test_a_global_batch_does_not_depend_on_the_worker_count(order, workers):
    shares = split_evenly(order.batch_size, min(workers, order.batch_size))
    joined = np.hstack([batches(order, 8, slots=slots) for slots in shares])
    assert (joined == batches(order, 8)).all()


@given(orders, st.integers(0, 30))
def test_a_resumed_stream_goes_on_where_the_first_was(order, step):
    assert (batches(order, 3, first_step=step) == batches(order, step + 3)[step:]).all()


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(np.arange(size), size, key)) == list(range(size))


def test_seeds_and_epochs_give_other_orders():
    first, second = batches(DataOrder(1000, 10, 200, seed=0), 200).reshape(2, -1)
    other = batches(DataOrder(1000, 10, 200, seed=1), 100).ravel()
    assert np.mean(first == second) < 0.02
    assert np.mean(first == other) < 0.02


def test_batches_of_sorted_data_are_well_mixed():
    order = DataOrder.for_data(2_000_000, 400_000_000, 256, seed=0)
    upper_half = batches(order, 2000) >= order.records // 2
    assert upper_half.mean(axis=1).std() < 1.5 * np.sqrt(0.25 / 256)


def test_a_far_step_of_huge_data_needs_one_span_of_work():
    order = DataOrder.for_data(10**13, 10**15, 256, seed=0)
    assert order.span <= 1 << 16
    assert len(np.unique(batches(order, 2, first_step=10**12))) == 512


def test_the_order_is_part_of_the_stored_format():
    order = DataOrder.for_data(100_000, 50_000_000, 4, seed=5)
    assert batches(order, 2, first_step=30_000).tolist() == [
        [33191, 64919, 20762, 62565],
        [54621, 88640, 81939, 70551],
    ]
