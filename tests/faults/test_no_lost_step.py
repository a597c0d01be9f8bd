"""The state in the agent's memory, and the workers' comparison of theirs."""

import os
import signal

import psutil
import pytest

from tests.support.runs import Run, is_gone, wait_for

NEVER = 10**6


@pytest.mark.parametrize("workers", [2, pytest.param(1, marks=pytest.mark.soak)])
def test_kills_lose_no_finished_call_with_no_checkpoint(undisturbed, data, tmp_path, workers):
    faults = [
        {"at": "step", "step": 73, "do": "kill"},
        {"at": "keep", "step": 120, "do": "kill"},  # the values are written, and the header is not
    ]
    run = Run(tmp_path, data, faults, checkpoint_every_steps=NEVER, workers=workers)
    run.train(devices_per_worker=3 - workers)
    assert run.model_bits() == undisturbed.model_bits()
    assert [event["step"] for event in run.events("saved")] == [200]
    first, second = run.status()["restart_log"]
    assert 0 < first["resumed_step"] == first["step"] <= 73
    calls = [event["step"] for event in run.events("progress")]
    assert second["resumed_step"] == calls[calls.index(second["step"]) - 1] < 120


@pytest.mark.soak
def test_without_the_copy_a_restart_goes_back_to_the_checkpoint(undisturbed, data, tmp_path):
    run = Run(tmp_path, data, [{"at": "save", "step": 60, "do": "kill"}], no_state_in_memory=True)
    run.train()
    assert [event["step"] for event in run.events("restored")] == [0, 40]
    assert run.model_bits() == undisturbed.model_bits()


@pytest.mark.soak
def test_kills_with_progress_between_them_use_up_no_restarts(data, tmp_path):
    run = Run(tmp_path, data, checkpoint_every_steps=NEVER, steps=NEVER, max_restarts=1)
    with run.start() as process:
        for kills in range(3):
            wait_for(lambda kills=kills: len(run.events("restored")) > kills)
            calls = len(run.events("progress"))
            wait_for(lambda calls=calls: len(run.events("progress")) > calls + 20)
            os.kill(run.events("attempt")[-1]["pids"][0], signal.SIGKILL)
        assert run.wait_for_status(lambda status: status.restarts == 3).failure is None
        process.terminate()


def test_a_killed_agent_leaves_no_file(data, tmp_path):
    run = Run(tmp_path, data, [{"at": "step", "step": 30, "do": "gate"}])
    (temporary := tmp_path / "tmp").mkdir()
    shared = set(os.listdir("/dev/shm"))
    with run.start(environment={"TMPDIR": str(temporary)}) as process:
        run.wait_at_gate()
        assert list(temporary.glob("*/meeting/slots"))
        family = psutil.Process(process.pid).children(recursive=True)
        mapped = {each.path for member in family for each in member.memory_maps()}
        os.killpg(process.pid, signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, family)), 20)
    assert list(temporary.iterdir()) == []
    assert not {f"/dev/shm/{name}" for name in set(os.listdir("/dev/shm")) - shared} & mapped


def test_a_corrupted_worker_is_named_and_the_run_goes_back(data, tmp_path):
    options = {"steps": 60, "shards": 3}
    run = Run(tmp_path / "hit", data, [{"at": "step", "step": 45, "rank": 1, "do": "corrupt"}])
    run.train(workers=3, **options)
    (restart,) = run.status()["restart_log"]
    assert "the state of rank 1 differs from the other workers' at step" in restart["cause"]
    assert "dense/kernel" in restart["cause"]
    assert 40 <= restart["resumed_step"] <= 45
    calm = Run(tmp_path / "calm", data)
    calm.train(workers=1, **options)
    assert run.model_bits() == calm.model_bits()


@pytest.mark.soak
@pytest.mark.parametrize("shards", [None, 2])
def test_a_difference_that_comes_again_is_not_chased_for_ever(data, tmp_path, shards):
    fault = {"at": "step", "step": 45, "rank": 1, "do": "corrupt", "always": True}
    run = Run(tmp_path, data, [fault], shards=shards)
    output = run.train(expect=1 if shards else 0)
    assert ("a restart does not mend that" if shards else "workers do not stay alike") in output
    (restart,) = run.status()["restart_log"]
    assert "the workers' states differ" in restart["cause"]
