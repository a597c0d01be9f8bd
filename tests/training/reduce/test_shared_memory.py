from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tfx_convoy.training.reduce.shared_memory import SharedMemory

SHAPES = [(), (3,), (2, 5), (20_000,), (700_001,)]  # the last takes several chunks


@pytest.mark.parametrize("workers", [2, 3, 5])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_worker_gets_the_sum_in_the_order_of_the_ranks(tmp_path, workers, dtype):
    random = np.random.default_rng(0)
    parts = [random.normal(size=(workers, *shape)).astype(dtype) for shape in SHAPES] * 10
    members = [SharedMemory(tmp_path, rank, workers) for rank in range(workers)]

    def work(rank):
        return [members[rank].sum(np.asarray(part[rank])) for part in parts]

    with ThreadPoolExecutor(workers) as pool:
        for totals in pool.map(work, range(workers)):
            for total, part in zip(totals, parts, strict=True):
                np.testing.assert_array_equal(total, sum(part[1:], part[0]), strict=True)
