import pytest

from tests.faults import chaos


@pytest.mark.parametrize("seed", [0, pytest.param(3, marks=pytest.mark.soak)], ids=chaos.kind_of)
def test_a_sample_of_random_faults(data, tmp_path, seed):
    reference = chaos.new_run(tmp_path / "undisturbed", data, chaos.kind_of(seed))
    reference.train()
    run = chaos.survive(tmp_path / "struck", data, seed, count=4)
    assert chaos.verdict(run, chaos.final_state(reference), count=4) is None
