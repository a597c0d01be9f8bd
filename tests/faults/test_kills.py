import psutil
import pytest

from tests.support.runs import STEPS, Run, is_gone, wait_for


def test_a_worker_killed_mid_epoch_ends_bit_identical(undisturbed, data, tmp_path):
    run = Run(tmp_path, data, [{"at": "step", "step": 73, "rank": 1, "do": "gate"}])
    process = run.start()
    run.wait_at_gate()
    run.wait_for_status(lambda status: status.saved and status.saved[-1].step == 60)
    during = run.status()
    psutil.Process(during["workers"][1]["pid"]).kill()
    output = process.communicate()[0]

    assert process.returncode == 0, output
    assert during["state"] == "training"
    assert run.model_bits() == undisturbed.model_bits()
    status = run.status()
    assert status["metrics"] == undisturbed.status()["metrics"]
    (restart,) = status["restart_log"]
    assert restart["cause"] == "rank 1 was killed by SIGKILL"
    assert (restart["resumed_step"], restart["lost_steps"]) == (restart["step"], 0)
    assert 0 < status["goodput"] < 1
    assert "Restart 1 at step" in output


def test_the_comparison_can_tell_models_apart(undisturbed, data, tmp_path):
    run = Run(tmp_path, data, seed=1)
    run.train()
    assert run.model_bits() != undisturbed.model_bits()


@pytest.mark.parametrize("action", ["kill", pytest.param("kill all", marks=pytest.mark.soak)])
def test_kills_in_every_phase_and_during_recovery(undisturbed, data, tmp_path, action):
    places = [
        {"at": "import", "rank": 1},
        {"at": "build"},
        {"at": "pack"},
        {"at": "step", "step": 5, "rank": 1},
        {"at": "save", "step": 40},
        {"at": "restore", "rank": 1},
        {"at": "commit", "step": 80},
        {"at": "restore"},
        {"at": "step", "step": 131},
        {"at": "evaluate", "rank": 1},
        {"at": "evaluate"},
        {"at": "export"},
        {"at": "export-commit"},
        {"at": "result"},
    ]
    run = Run(tmp_path, data, [place | {"do": action} for place in places], max_restarts=6)
    run.train()
    assert run.faults_fired() == run.status()["restarts"] == len(places)
    assert run.model_bits() == undisturbed.model_bits()
    packed = [event["file"] for event in run.events("packed")]
    assert len(packed) == len(set(packed)) > 0
    assert not list(run.dir.glob("checkpoints/*/.partial*"))
    assert len(list(run.dir.glob("checkpoints/*"))) == 3


def test_a_half_published_model_has_no_saved_model_pb(data, tmp_path):
    run = Run(tmp_path, data, [{"at": "export-commit", "do": "kill"}], steps=1, max_restarts=0)
    assert "rank 0 was killed by SIGKILL" in run.train(expect=1)
    assert (run.dir / "model/variables/variables.index").exists()
    assert not (run.dir / "model/saved_model.pb").exists()


def test_the_agent_and_the_standby_are_replaced_too(undisturbed, data, tmp_path):
    faults = [
        {"at": "step", "step": 50, "do": "kill standby"},
        {"at": "step", "step": 110, "do": "SIGKILL agent"},
    ]
    run = Run(tmp_path, data, faults)
    output = run.train()
    assert run.model_bits() == undisturbed.model_bits()
    assert run.status()["restarts"] == 2
    assert "the agent or its machine died" in output


def test_killing_the_supervisor_leaves_nothing_and_the_same_command_resumes(
    undisturbed, data, tmp_path
):
    run = Run(tmp_path, data, [{"at": "step", "step": 90, "do": "gate"}])
    process = run.start()
    run.wait_at_gate()
    status = run.wait_for_status(lambda status: status.saved and status.saved[-1].step == 80)
    family = psutil.Process(process.pid).children(recursive=True)
    psutil.Process(status.workers[1].pid).suspend()  # even a process that can run no handler
    process.kill()
    process.communicate()

    assert len(family) == 5  # the agent, its janitor, the standby and two workers
    wait_for(lambda: all(map(is_gone, family)), seconds=20)
    assert run.status()["state"] == "interrupted"
    run.train()
    assert [event["step"] for event in run.events("restored")] == [0, 80]
    assert run.status()["step"] == STEPS
    assert run.model_bits() == undisturbed.model_bits()


def test_a_failure_without_progress_uses_up_the_budget(data, tmp_path):
    fault = {"at": "step", "step": 30, "rank": 1, "do": "kill", "always": True}
    run = Run(tmp_path, data, [fault], max_restarts=2)
    output = run.train(expect=1)
    assert "gave up after 2 restarts" in output
    assert "SIGKILL" in output.splitlines()[-1]
    assert run.status()["state"] == "failed"


def test_an_error_that_may_be_bad_luck_gets_one_more_try(data, tmp_path):
    fault = {"at": "step", "step": 30, "rank": 1, "do": "raise", "always": True}
    run = Run(tmp_path, data, [fault])
    output = run.train(expect=2)
    assert run.status()["restarts"] == 1
    assert "the same error came twice: rank 1 raised" in output.splitlines()[-1]
    assert "the flaky service is down" in output.splitlines()[-1]
    assert run.status()["state"] == "failed"


@pytest.mark.soak
def test_faults_with_progress_between_them_do_not(undisturbed, data, tmp_path):
    faults = [{"at": "step", "step": step, "do": "kill"} for step in (39, 119)]
    run = Run(tmp_path, data, faults, max_restarts=1, checkpoint_every_steps=10)
    run.train()
    assert run.status()["restarts"] == 2
    assert run.model_bits() == undisturbed.model_bits()


@pytest.mark.soak
def test_two_devices_of_one_worker_end_with_the_bits_of_two_workers(data, tmp_path, undisturbed):
    run = Run(tmp_path, data, [{"at": "step", "step": 70, "do": "kill"}], workers=1)
    run.train(devices_per_worker=2)
    assert run.status()["restarts"] == 1
    assert run.model_bits() == undisturbed.model_bits()
