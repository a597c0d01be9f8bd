import re

import pytest

from tests.support.runs import Run

# Later threads follow an empty line.
DUMP_START = re.compile(r"(?<!\n\n)(?:Thread|Current thread) 0x")


def test_frozen_and_stuck_ranks_are_named_with_their_stacks(undisturbed, data, tmp_path):
    faults = [
        {"at": "step", "step": 30, "rank": 1, "do": "freeze"},
        {"at": "step", "step": 70, "rank": 1, "do": "stick"},
        {"at": "step", "step": 110, "rank": 0, "do": "stick"},
        {"at": "save", "step": 140, "rank": 0, "do": "freeze"},
    ]
    run = Run(tmp_path, data, faults, hang_timeout=3)
    run.train()
    causes = [restart["cause"].partition(":")[0] for restart in run.status()["restart_log"]]
    assert causes == ["rank 1 froze", "rank 1 hung", "rank 0 hung", "rank 0 froze"]
    for rank in (0, 1):
        log = (run.dir / f"logs/term-1-rank-{rank}.log").read_text()
        assert log.count("in stuck_in_user_code") == 1
        assert len(DUMP_START.findall(log)) == 2
    assert run.model_bits() == undisturbed.model_bits()


@pytest.mark.soak
def test_a_long_build_save_or_export_is_no_hang(undisturbed, data, tmp_path):
    places = [{"at": "build", "rank": 1}, {"at": "save", "step": 40}, {"at": "export"}]
    faults = [place | {"do": "slow", "seconds": 6} for place in places]
    run = Run(tmp_path, data, faults, hang_timeout=2)
    run.train()
    assert (run.faults_fired(), run.status()["restarts"]) == (3, 0)
    assert run.model_bits() == undisturbed.model_bits()


def test_a_peer_that_never_arrives_is_named_at_the_deadline(data, tmp_path):
    fault = {"at": "import", "rank": 1, "do": "stick"}
    run = Run(tmp_path, data, [fault], startup_timeout=4, max_restarts=0)
    assert "rank 1 " in run.train(expect=1).splitlines()[-1]
    assert "in stuck_in_user_code" in (run.dir / "logs/term-1-rank-1.log").read_text()
