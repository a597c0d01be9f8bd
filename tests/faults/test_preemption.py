import os
import signal

import pytest

from tests.support.modules import write_module
from tests.support.runs import STOPPED, Run


def test_each_kind_of_stop_saves_and_loses_no_step(undisturbed, data, tmp_path):
    faults = [
        {"at": "step", "step": 10, "rank": 1, "do": "SIGTERM worker"},
        {"at": "step", "step": 45, "rank": 0, "do": "SIGTERM worker"},
        {"at": "step", "step": 90, "do": "SIGTERM supervisor"},
    ]
    run = Run(tmp_path, data, faults)
    for fault in faults:
        output = run.train(expect=STOPPED)
        status = run.status()
        assert status["state"] == "stopped"
        assert fault["step"] < status["step"] == status["checkpoints"][-1]["step"]
        assert f"step {status['step']} is saved" in output
        assert [worker["exit_code"] for worker in status["workers"]] == [0, 0]
    run.train()
    assert [restart["lost_steps"] for restart in run.status()["restart_log"]] == [0, 0, 0]
    assert run.model_bits() == undisturbed.model_bits()


def test_ctrl_c_saves_and_says_how_to_resume(data, tmp_path):
    run = Run(tmp_path, data, steps=10**8, checkpoint_every_steps=10**7)
    process = run.start()
    run.wait_for_status(lambda status: status.step > 0)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    output = process.communicate()[0]

    assert process.returncode == STOPPED
    assert "Run the same command again to resume" in output
    assert "Traceback" not in output
    status = run.status()
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [status["step"]]


@pytest.mark.soak
def test_a_stop_before_or_after_training_does_not_wait(undisturbed, data, tmp_path):
    faults = [{"at": "build", "rank": 1, "do": "gate"}, {"at": "export", "do": "gate"}]
    run = Run(tmp_path, data, faults)
    for expected in ("this command saved nothing", "step 200 is saved"):
        process = run.start()
        run.wait_at_gate()
        process.terminate()
        assert expected in process.communicate()[0]
        assert process.returncode == STOPPED
        (run.plan / "at-gate").unlink()
    run.train()
    assert run.model_bits() == undisturbed.model_bits()


def test_the_modules_own_child_processes_can_be_terminated(data, tmp_path):
    changes = """
        import multiprocessing, subprocess, time
        forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        forked.start()
        started = subprocess.Popen(["sleep", "20"])
        time.sleep(0.5)
        forked.terminate(), started.terminate(), forked.join()
        assert forked.exitcode == started.wait() == -15
    """
    run = Run(tmp_path, data, module=write_module(tmp_path, changes), steps=2)
    assert "Finished at step 2" in run.train()
