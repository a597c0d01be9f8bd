import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tfx_convoy.config.options import split_evenly
from tfx_convoy.training.collectives import tree


def by_halves(rows):
    middle = (len(rows) + 1) // 2
    return rows[0] if len(rows) == 1 else by_halves(rows[:middle]) + by_halves(rows[middle:])


@given(st.integers(1, 40), st.integers(1, 40), st.randoms())
def test_the_sum_is_the_same_whoever_adds_which_shards_and_when(shards, workers, chance):
    root = range(shards)
    rows = np.random.default_rng(shards).lognormal(0, 5, (shards, 50)).astype(np.float32)
    expected, nodes, sent = by_halves(rows).tobytes(), [], []
    rows.flags.writeable = False
    for own in split_evenly(shards, min(workers, shards)):
        sums = tree.PartialSums(root)
        for shard in chance.sample(own, len(own)):
            sums.add(range(shard, shard + 1), rows[shard])
        nodes += (whole := tree.whole_nodes(own, root))
        sent += sums.take(whole)
        assert len(whole) <= 2 * shards.bit_length()
    tree.adding(nodes, root)(sent := np.array(sent), sent[0])
    assert sent[0].tobytes() == expected
