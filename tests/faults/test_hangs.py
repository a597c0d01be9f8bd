import re

import pytest

from tests.safety.scripts import Script
from tests.support.modules import write_module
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


def test_filling_a_shuffle_buffer_is_no_hang_but_a_generator_that_sleeps_is(tmp_path):
    text = """
        def slowly():
            if is_first("slept"):
                time.sleep(3600)
            for number in range(100):
                time.sleep(0.04)
                yield number
        def costly(number):
            return number + 0 * tf.cast(tf.reduce_sum(tf.linalg.inv(tf.eye(200) * 2)), tf.int64)
        def rows(numbers):
            pairs = numbers.shuffle(10**6).take(4).map(lambda n: (tf.fill([4], float(n)), 0.0))
            return pairs.batch(2)
        started = time.monotonic()
        tf.data.Dataset.range(50).map(costly).reduce(0, lambda *_: 0)
        native = tf.data.Dataset.range(int(50 * 4 / (time.monotonic() - started))).map(costly)
        from_python = tf.data.Dataset.from_generator(slowly, tf.int64, ())
        dense().fit(rows(from_python), validation_data=rows(native), verbose=0)
    """
    run = Script(tmp_path, text, workers=1, hang_timeout=2)
    run.train()
    (restart,) = run.status()["restart_log"]
    assert restart["cause"].startswith("rank 0 hung: no progress for 2 s")


def test_a_collective_that_hangs_in_the_first_step_is_seen(data, tmp_path):
    """The workers' sums get keys that do not pair up, as they would not with a broken link."""
    lines = """
import os, tfx_convoy
from tfx_convoy.training.collectives.collective import Collective
def apart(self, tensor, key, order, own=Collective.all_reduce_in_graph):
    return own(self, tensor, key + 77 * (key >= 0 and tfx_convoy.is_chief()), order)
Collective.all_reduce_in_graph = apart
"""
    options = {"devices_per_worker": 2, "hang_timeout": 3, "max_restarts": 0}
    run = Run(tmp_path, data, module=write_module(tmp_path, lines), **options)
    assert "an exchange has not ended for 3 s while compiling" in run.train(expect=1)
