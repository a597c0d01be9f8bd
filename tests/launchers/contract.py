"""What every launcher must do. Each platform's test class inherits these."""

import re
import shlex
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.modules import SPACE, write_module
from tests.support.runs import (
    CLI,
    MODELS,
    Launch,
    Run,
    assert_close_states,
    call,
    cli,
    is_gone,
    wait_for,
)
from tfx_convoy.cli.main import app
from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.launchers.platform import platform_for
from tfx_convoy.run.launch import read_launch

AWKWARD = """it's "a" $(HOME) $$ ${HOME} %j; `id`"""
SECRET = "never-to-be-written-down"


def run_on(cluster, folder, data, faults=(), *, settings=(), **options):
    plan = f"env.FAULT_PLAN={folder / 'faults'}"
    chosen = {each.partition("=")[0]: each for each in [*cluster.settings, plan]}
    kept = [
        each for key, each in chosen.items() if not any(s.startswith(f"{key}=") for s in settings)
    ]
    return Run(folder, data, faults, launcher=cluster.launcher, set=[*kept, *settings], **options)


def agents_of(run):
    def are_running(status):
        return status.workers and all(w.pid and w.exit_code is None for w in status.workers)

    status = run.wait_for_status(are_running)
    return [psutil.Process(worker.pid).parent() for worker in status.workers]


SHRINKING = {"shards": 3, "min_workers": 1, "steps": 10**7, "checkpoint_every_steps": 10**7}


def trains_on(run, workers):
    def is_training(status):
        has_recovered = all(each.recovery_seconds for each in status.restart_log[-1:])
        return status.state == "training" and len(status.workers) == workers and has_recovered

    first = run.wait_for_status(is_training)
    return run.wait_for_status(lambda status: is_training(status) and status.step > first.step)


def finish_as_one_worker_would(run, data, folder, python=sys.executable):
    """On the nodes' own interpreter, since another may have another C library."""
    assert "has stopped" in cli("cancel", run.dir)
    alone = Run(folder / "alone", data, shards=3, workers=1, checkpoint_every_steps=10**7)
    assert call([python, *CLI[1:], *alone.arguments(steps=run.status()["step"])])[0] == 0
    assert "the same at all 1 of these steps" in cli("audit", run.dir, "--against", alone.dir)


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def rehearse_a_slice(cluster, folder, data, settings):
    """Two hosts with two devices each, of which one dies, must train what one host does."""
    options = {"strategy": "tpu", "global_batch_size": 16, "steps": 20, "audit_steps": "1-1"}
    settings = [*settings, f"python={sys.executable}", "env.JAX_PLATFORMS=cpu"]
    faults = [{"at": "commit", "step": 20, "do": "kill"}]
    options |= {"module": MODELS / "sharded.py", "mesh": "batch=2,model=2"}
    run = run_on(cluster, folder / "slice", data, faults, settings=settings, **options)
    run.call()
    status = run.status()
    assert status["placement"]["mesh"] == {"batch": 2, "model": 2}
    assert [restart["resumed_step"] for restart in status["restart_log"]] == [20]
    alone = Run(folder / "alone", data, **options | {"strategy": "keras-distribution"})
    alone.train(workers=1)
    assert_close_states(run.last_state(), alone.last_state())
    assert cli("audit", run.dir) == cli("audit", alone.dir), "each host reads its own rows"


class Contract:
    soaks = ()  # the names of tests that this platform leaves to make chaos

    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory, base_python):
        with cls.start(tmp_path_factory.mktemp("cluster"), base_python) as started:
            yield started

    @pytest.fixture(autouse=True)
    def new_jobs(self, cluster, tmp_path):
        before = set(cluster.jobs())
        yield lambda: set(cluster.jobs()) - before
        try:
            wait_for(lambda: not cluster.jobs(live=True), 10)
        finally:
            for launches in tmp_path.rglob("launches") if cluster.jobs(live=True) else ():
                cli("cancel", launches.parent, "--now")

    def test_a_dry_run_submits_and_writes_nothing(self, cluster, new_jobs, data, tmp_path, capsys):
        run = run_on(cluster, tmp_path, data, dry_run=True)
        run.call()
        assert re.search(r"tfx_convoy\.cli\W+join", capsys.readouterr().out)
        assert not run.dir.exists()
        assert not new_jobs()

    def test_the_run_outlives_its_supervisor_a_worker_and_a_node(
        self, cluster, new_jobs, data, tmp_path, undisturbed, monkeypatch
    ):
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        faults = [
            {"at": "step", "step": 50, "rank": 1, "do": "kill"},
            {"at": "step", "step": 110, "do": "gate"},
        ]
        module = shutil.copytree(MODELS, tmp_path / "code") / "fragile.py"
        run = run_on(cluster, tmp_path / AWKWARD, data, faults, module=module)
        with run.start() as first:
            assert "Submitted convoy-" in first.stdout.readline()
            first.kill()
        with pytest.raises(InputError, match=r"in use by convoy-.* differs in: steps, seed"):
            run.call(steps=300, seed=1)
        with run.start() as second:
            assert "Reattached to convoy-" in second.stdout.readline()
            shutil.rmtree(module.parent)
            run.wait_at_gate()
            status = run.wait_for_status(lambda status: status.restarts)
            agents = agents_of(run)
            assert len(list(run.dir.glob("terms/*.claim"))) == 1, "the restart was not in place"
            assert agents[0] != agents[1]
            cluster.replace_node(agents)
            run.open_gate()
            run.wait_for_status(lambda now: now.restarts > status.restarts)
            chief, other = agents_of(run)
            assert {chief, other} != set(agents)
            wait_for(lambda: is_gone(chief))
            assert is_gone(other), "the chief left first"
            output = second.stdout.read()
        assert second.returncode == 0, output
        assert "rank 1 was killed by SIGKILL" in output
        assert re.search(r"training: step \d+/200, loss", output)
        assert run.model_bits() == undisturbed.model_bits()
        assert len(new_jobs()) == 1

        late = subprocess.run([*read_launch(str(run.dir)).command, "--node=1"], timeout=20)
        assert late.returncode == 0
        run.call(module=MODELS / "fragile.py")
        assert len(new_jobs()) == 1
        written = [file.read_bytes() for file in run.dir.rglob("*") if file.is_file()]
        assert not any(SECRET.encode() in content for content in [*written, output.encode()])

    @pytest.mark.soak
    def test_each_trial_of_a_search_is_a_job(self, cluster, data, tmp_path):
        module = write_module(tmp_path, SPACE % [1e-6, 1.0, 7.0])
        options = {"module": module, "steps": 60, "workers": 1, "trials": 3, "objective": "loss"}
        search = run_on(cluster, tmp_path, data, **options)
        cli("tune", *search.arguments()[1:])
        trials = {trial["values"]["rate"]: trial for trial in search.status()["trials"]}
        assert {rate: trial["state"] for rate, trial in trials.items()} == {
            1e-6: "stopped early",
            1.0: "finished",
            7.0: "failed",
        }
        assert len(list(search.dir.glob("trials/*/launches/*"))) == 4

    @pytest.mark.soak
    def test_a_script_is_launched_and_its_output_shown(self, cluster, tmp_path):
        text = """if True:
            import sys, keras, numpy as np
            model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
            model.compile(keras.optimizers.SGD(0.5), "mse")
            model.fit(np.eye(4), np.arange(4.0), verbose=0)
            print(sys.argv[1], model.get_weights()[0][:, 0].tolist())
        """
        (tmp_path / "script.py").write_text(text)
        options = {"launcher": cluster.launcher, "set": cluster.settings}
        output = Launch(tmp_path, tmp_path / "script.py", AWKWARD, **options).train()
        assert output.count(f"{AWKWARD} [0.0, 0.25, 0.5, 0.75]") == 1

    def test_a_workers_error_reaches_the_user(self, cluster, data, tmp_path):
        module = write_module(tmp_path, "raise KeyError('no such column')")
        with pytest.raises(InputError, match=r"(?s)under_test\.py.*KeyError: 'no such column'"):
            run_on(cluster, tmp_path, data, module=module, workers=1).call()

    def test_cancelling_saves_and_ends_the_job(self, cluster, data, tmp_path, capsys):
        run = run_on(cluster, tmp_path, data, workers=1, steps=10**7, checkpoint_every_steps=10**7)
        run.call(detach=True)
        run.wait_for_status(lambda status: status.step)
        app(["cancel", str(run.dir)], standalone_mode=False)
        status = run.status()
        assert (status["state"], status["checkpoints"][-1]["step"]) == ("stopped", status["step"])
        assert f"has stopped. Step {status['step']} is saved." in capsys.readouterr().out

    def test_a_refused_submission(self, cluster, new_jobs, data, tmp_path):
        settings, message = cluster.refused
        with pytest.raises(InputError, match=message):
            run_on(cluster, tmp_path, data, settings=settings).call()
        assert not new_jobs()

    def test_a_job_that_cannot_be_scheduled(self, cluster, data, tmp_path):
        settings, message = cluster.unschedulable
        run = run_on(cluster, tmp_path, data, settings=[*settings, "queue_timeout_seconds=0.1"])
        run.call(detach=True)
        launch = read_launch(str(run.dir))
        platform = platform_for(launch.job.cluster)
        wait_for(lambda: platform.look(launch).detail or time.sleep(0.2))
        with pytest.raises(InputError, match=message):
            run.call()

    def test_a_run_directory_that_the_nodes_do_not_share(self, cluster, data, tmp_path):
        hide = f'mount -t tmpfs none {tmp_path}/run && exec {sys.executable} "$@"'
        python = script(tmp_path / "python", f'exec unshare -rm sh -c {shlex.quote(hide)} sh "$@"')
        with pytest.raises(InputError, match="do not see the run directory"):
            run_on(cluster, tmp_path, data, settings=[f"python={python}"]).call()

    def test_passing_errors_are_retried_and_submit_no_second_job(
        self, cluster, new_jobs, data, tmp_path
    ):
        cluster.fail_next_requests()
        python = script(tmp_path / "python", "echo No module named tfx_convoy; exit 1")
        with pytest.raises(ConvoyError, match="has ended") as raised:
            run_on(cluster, tmp_path, data, settings=[f"python={python}"], workers=1).call()
        assert re.search("No module named tfx_convoy|stream-logs", str(raised.value))
        assert len(new_jobs()) == 1


class ElasticContract(Contract):
    @pytest.mark.soak
    def test_training_goes_on_while_a_node_is_missing(self, cluster, data, tmp_path):
        run = run_on(cluster, tmp_path, data, node_grace=1, **SHRINKING)
        run.call(detach=True)
        trains_on(run, 2)
        with cluster.without_a_node():
            trains_on(run, 1)
        trains_on(run, 2)
        python = read_launch(str(run.dir)).job.cluster.python
        finish_as_one_worker_would(run, data, tmp_path, python)


class ContainerContract(Contract):
    def test_a_missing_image(self, cluster, data, tmp_path):
        with pytest.raises(ConvoyError, match=r"image.*example.invalid/typo"):
            run_on(cluster, tmp_path, data, settings=["image=example.invalid/typo"]).call()
