from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tfx_convoy.training.reduce.reducer import broadcast_bytes
from tfx_convoy.training.reduce.shared_memory import SharedMemory


@pytest.mark.parametrize("shape", [(), (0,), (3, 1)])
@pytest.mark.parametrize("dtype", [bool, np.float16, np.float64, np.int8])
def test_gather_and_broadcast_follow_from_the_sum_and_are_exact(tmp_path, shape, dtype):
    given = [np.full(shape, value).astype(dtype) for value in (-0.0, 1 / 3, -7)]
    members = [SharedMemory(tmp_path, rank, 3) for rank in range(3)]

    def work(member):
        own, text = given[member.rank], b"abc"[member.rank :]
        return member.gather(own), member.broadcast(own), broadcast_bytes(member, text)

    with ThreadPoolExecutor(3) as pool:
        for gathered, sent, text in pool.map(work, members):
            for actual, expected in ((gathered, np.stack(given)), (sent, given[0])):
                np.testing.assert_array_equal(actual, expected, strict=True)
                assert actual.tobytes() == expected.tobytes()
            assert text == b"abc"
