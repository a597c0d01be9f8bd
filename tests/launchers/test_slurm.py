import sys
import time

import pytest

from tests.launchers.contract import Contract, run_on, script
from tests.support.clusters.slurm import slurm_cluster
from tests.support.modules import write_module
from tests.support.pipelines import channel, new_artifact
from tests.support.runs import STOPPED, cli, wait_for
from tfx_convoy.components import Slurm, Trainer
from tfx_convoy.components.trainer.executor import Executor
from tfx_convoy.errors import ConvoyError
from tfx_convoy.storage import Store


class TestSlurm(Contract):
    start = slurm_cluster

    @pytest.mark.soak
    def test_mpi_saves_and_requeues_before_the_time_limit(
        self, cluster, data, tmp_path, undisturbed
    ):
        settings = [f"python={sys.executable}", "resources.time_limit_minutes=10"]
        faults = [{"at": "step", "step": 70, "do": "gate"}]
        run = run_on(cluster, tmp_path, data, faults, settings=settings, strategy="mpi")
        with run.start() as process:
            run.wait_at_gate()
            job = cluster.job_id()
            cluster.ask("scancel", "--batch", "--signal=USR1", job)  # as --signal has Slurm do
            wait_for(lambda: run.events("preempted"))
            run.open_gate()
            wait_for(lambda: cluster.ask("squeue", "-h", "-o", "%T").strip() == "PENDING")
            # Not at once, since Slurm refuses a credential from the second of the requeue.
            cluster.ask("scontrol", "update", f"JobId={job}", "StartTime=now+3seconds")
            output, _ = process.communicate()
        assert process.returncode == 0, output
        assert "Restarts=1" in cluster.ask("scontrol", "show", "job", job)
        assert [restart["lost_steps"] for restart in run.status()["restart_log"]] == [0]
        assert run.model_bits() == undisturbed.model_bits()

    def test_each_task_gets_its_own_gpu_after_the_set_up_lines(self, cluster, data, tmp_path):
        report = f'echo "$SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $LOADED" >> {tmp_path}/tasks'
        settings = [f"python={script(tmp_path / 'python', report)}", "workers_per_node=2"]
        settings += ["resources.gpus=1", "resources.cpus=2", "resources.memory_gb=1.5"]
        settings += [
            "setup=load() { export LOADED=$1; }",
            "setup=load cuda",
            "native=--comment=a b",
        ]
        settings += [f"setup=export PATH={cluster.folder}/bin:$PATH"]  # which a login shell resets
        with pytest.raises(ConvoyError, match="COMPLETED"):
            run_on(cluster, tmp_path, data, settings=settings, workers=4).call()
        tasks = sorted(set((tmp_path / "tasks").read_text().splitlines()))
        assert tasks == [f"127.0.0.{node} {gpu} cuda" for node in (2, 3) for gpu in (0, 1)]
        assert "MinMemoryNode=3G" in cluster.ask("scontrol", "show", "job")

    @pytest.mark.parametrize("by", ["scancel", "a signal"])
    def test_a_job_that_is_cancelled_in_the_queue_is_not_submitted_again(
        self, cluster, new_jobs, data, tmp_path, by
    ):
        run = run_on(cluster, tmp_path, data, settings=["native=--hold"])
        with run.start() as process:
            assert any("Waiting for Slurm: JobHeld" in line for line in process.stdout)
            cluster.ask("scancel", cluster.job_id()) if by == "scancel" else process.terminate()
            assert process.wait(30) == STOPPED
        assert len(new_jobs()) == 1

    def test_the_trainer_takes_the_launcher_as_one_option(self, cluster, new_jobs, data, tmp_path):
        examples, model, model_run = (
            new_artifact(tmp_path, kind) for kind in ("Examples", "Model", "ModelRun")
        )
        examples.split_names = '["train", "eval"]'
        for split in ("train", "eval"):
            Store(examples.uri).write(f"Split-{split}/rows", (data.folder / "eval.gz").read_bytes())
        options = {
            "module_file": write_module(tmp_path),
            "label_key": "label",
            "global_batch_size": 4,
        }
        trainer = Trainer(examples=channel("Examples"), steps=3, launcher=Slurm(), **options)
        outputs = {"model": [model], "model_run": [model_run]}
        Executor().Do({"examples": [examples]}, outputs, trainer.exec_properties)
        assert len(new_jobs()) == 1
        assert Store(model.uri).exists("Format-Serving/saved_model.pb")

    @pytest.mark.soak
    def test_slurms_own_warning_brings_the_requeue(self, cluster, data, tmp_path):
        settings = ["resources.time_limit_minutes=2", "warning_seconds=55"]
        options = {"workers": 1, "steps": 10**8, "checkpoint_every_steps": 10**8}
        run = run_on(cluster, tmp_path, data, settings=settings, **options)
        run.call(detach=True)
        wait_for(
            lambda: (
                "Restarts=1" in cluster.ask("scontrol", "show", "job", cluster.job_id())
                or time.sleep(1)
            )
        )
        status = run.status()
        assert status["checkpoints"][-1]["step"] == status["step"] > 0
        cli("cancel", run.dir)
