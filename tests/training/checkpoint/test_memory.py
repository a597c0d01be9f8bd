import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfx_convoy.system import linux
from tfx_convoy.training.checkpoint.format import VariableInfo
from tfx_convoy.training.checkpoint.memory import VARIABLES, Memory
from tfx_convoy.training.collectives.reducer import Alone
from tfx_convoy.training.model import plain_data

KINDS = [("float32", [3, 2]), ("bool", [3]), ("bfloat16", []), ("int64", [0])]


@pytest.fixture
def files():
    descriptors = [os.memfd_create("test") for _ in range(2)]
    yield descriptors
    for each in descriptors:
        os.close(each)


def write(memory, step, *, commits=True):
    arrays = [np.full(shape, step, dtype) for dtype, shape in KINDS]
    memory.begin(sum(each.nbytes for each in arrays))
    for each in arrays:
        memory.append(each.reshape(-1).view(np.uint8))
    variables = [VariableInfo(path="a\nb", shape=shape, dtype=dtype) for dtype, shape in KINDS]
    if commits:
        notes = plain_data.to_bytes({"best": np.arange(step)})
        memory.commit((1, 1, step), VARIABLES.dump_json(variables), notes)


def recalled_step(files):
    memory = Memory(files)
    if not (newest := memory.newest_of_all(Alone())):
        return None
    state = memory.read(newest, Alone())
    for index, (dtype, shape) in enumerate(KINDS):
        np.testing.assert_array_equal(
            state.values(index), np.full(shape, newest.step, dtype), strict=True
        )
    assert plain_data.decode(state.callbacks())["best"].tolist() == [*range(newest.step)]
    return newest.step


def test_a_state_that_is_half_written_is_never_used(files):
    write(memory := Memory(files), 1, commits=False)
    assert recalled_step(files) is None
    for step in (2, 3, 4):
        write(memory, step)
        write(memory, 9, commits=False)
        assert recalled_step(files) == step
        memory = Memory(files)
    memory.forget()
    assert recalled_step(files) is None


def test_any_flipped_bit_leaves_the_state_before(files):
    write(memory := Memory(files), 1)
    write(memory, 2)
    content = os.pread(files[1], 1 << 20, 0)

    @given(st.integers(0, len(content) - 1), st.integers(0, 7))
    def check(place, bit):
        os.pwrite(files[1], bytes([content[place] ^ 1 << bit]), place)
        assert recalled_step(files) == 1
        os.pwrite(files[1], content, 0)

    check()
    assert recalled_step(files) == 2


def test_it_takes_no_memory_that_the_model_may_need(files):
    with pytest.raises(OSError, match="too little"):
        Memory(files).begin(linux.spare_memory() // 2)
