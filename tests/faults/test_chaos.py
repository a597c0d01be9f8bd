from tests.faults import chaos
from tests.support.runs import Run


def test_a_sample_of_random_faults(data, tmp_path):
    reference = Run(tmp_path / "undisturbed", data, steps=chaos.STEPS)
    reference.train()
    run = chaos.survive(tmp_path / "struck", data, seed=3, count=4)
    assert chaos.verdict(run, chaos.final_state(reference), count=4) is None
