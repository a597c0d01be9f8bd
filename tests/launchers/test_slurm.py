import re
import sys
import time

import pytest

from tests.launchers.contract import Contract, run_on, script
from tests.support.clusters.slurm import slurm_cluster
from tests.support.modules import write_module
from tests.support.runs import STOPPED, cli, wait_for
from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.launchers import slurm
from tfx_convoy.launchers.platform import platform_for
from tfx_convoy.run.launch import read_launch
from tfx_convoy.storage import Store


class TestSlurm(Contract):
    start = slurm_cluster
    soaks = ("test_the_run_outlives_its_supervisor_a_worker_and_a_node",)

    @pytest.mark.soak
    @pytest.mark.locked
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
        seen = "$SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $LOADED$SLURM_GPU_BIND$SLURM_TRES_BIND"
        seen += " $SLURM_JOB_ACCOUNT $SLURM_JOB_NAME"
        report = f'echo "{seen}" >> {tmp_path}/tasks'
        settings = [f"python={script(tmp_path / 'python', report)}", "workers_per_node=2"]
        settings += ["resources.gpus=1", "resources.cpus=2", "resources.memory_gb=1.5"]
        settings += [
            "setup=load() { export LOADED=$1; }",
            "setup=load cuda",
            "native=--comment=a b",
            "native_srun=--job-name=named-step",
            "account=research",
        ]
        settings += [f"setup=export PATH={cluster.folder}/bin:$PATH"]  # which a login shell resets
        with pytest.raises(ConvoyError, match="COMPLETED"):
            run_on(cluster, tmp_path, data, settings=settings, workers=4).call()
        tasks = sorted(set((tmp_path / "tasks").read_text().splitlines()))
        rest = "cuda research named-step"
        assert tasks == [f"127.0.0.{node} {gpu} {rest}" for node in (2, 3) for gpu in (0, 1)]
        shown = cluster.ask("scontrol", "show", "job")
        assert "MinMemoryNode=3G" in shown
        assert re.search("TresPerNode=gres.gpu.2", shown)
        assert not re.search("TresPerTask=.*gpu", shown), "which would hide the other GPUs"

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

    def test_a_job_in_a_hidden_partition_is_found(self, cluster, data, tmp_path):
        run = run_on(cluster, tmp_path, data, settings=["partition=hidden", "native=--hold"])
        run.call(detach=True)
        launch = read_launch(str(run.dir))
        state = platform_for(launch.job.cluster).look(launch)
        cluster.ask("scancel", f"--name={launch.name}")
        assert state.phase == "live"

    def test_a_job_that_is_too_large_for_its_partition_is_cancelled(self, cluster, data, tmp_path):
        with pytest.raises(InputError, match=r"cannot run.*Partition(NodeLimit|Config)"):
            run_on(cluster, tmp_path, data, settings=["partition=small"]).call()

    def test_a_job_waits_for_nodes_that_are_down(self, cluster, data, tmp_path):
        """Slurm's manual says that it may give this reason then. Here a limit makes it do so."""
        run = run_on(cluster, tmp_path, data, settings=["partition=small"])
        run.call(detach=True)
        launch = read_launch(str(run.dir))
        platform = platform_for(launch.job.cluster)
        wait_for(lambda: "PartitionNodeLimit" in platform.look(launch).detail, 20)
        cluster.ask("scontrol", "update", "NodeName=127.0.0.3", "State=DRAIN", "Reason=repair")
        cluster.ask("scontrol", "update", "PartitionName=small", "MaxNodes=2", "State=DOWN")
        try:
            assert slurm._admits("small", 2)
            assert not slurm._admits("small,all", 3)
            assert platform.look(launch).phase == "live"
        finally:
            platform.cancel(launch)
            cluster.ask("scontrol", "update", "PartitionName=small", "MaxNodes=1", "State=UP")
            cluster.ask("scontrol", "update", "NodeName=127.0.0.3", "State=RESUME")

    def test_the_exit_status_is_read(self, cluster, data, tmp_path):
        python = script(tmp_path / "python", "exit 2")
        with pytest.raises(ConvoyError, match="FAILED, exit status 2"):
            run_on(cluster, tmp_path, data, settings=[f"python={python}"], workers=1).call()

    @pytest.mark.locked
    def test_the_trainer_takes_the_launcher_as_one_option(self, cluster, new_jobs, data, tmp_path):
        from tests.support.pipelines import channel, new_artifact
        from tfx_convoy.components import Slurm, Trainer
        from tfx_convoy.components.trainer.executor import Executor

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


@pytest.mark.parametrize(("shown", "code"), [("66:0", 66), ("16896", 66), ("0:9", 0), ("", None)])
def test_both_ways_in_which_squeue_shows_an_exit_status(shown, code):
    assert slurm._exit_code(shown) == code
