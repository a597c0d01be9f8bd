import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.runs import CLI, STOPPED, Run, is_gone, wait_for
from tfx_convoy.config.options import Distribution
from tfx_convoy.errors import InputError
from tfx_convoy.system import mpi_launch

MPIRUN = [Path(sys.executable).with_name("mpirun"), "-n", "2", *CLI]


def test_it_survives_faults_with_the_bits_of_any_two_replicas(data, tmp_path, undisturbed):
    faults = [
        {"at": "step", "step": 50, "rank": 1, "do": "kill"},
        {"at": "step", "step": 90, "do": "gate"},
        {"at": "step", "step": 100, "rank": 1, "do": "stick"},
        {"at": "export", "do": "kill"},
    ]
    run = Run(tmp_path, data, faults, strategy="mpi", hang_timeout=4)
    with run.start() as process:
        run.wait_at_gate()
        family = psutil.Process(process.pid).children(recursive=True)
        workers = run.wait_for_status(lambda status: status.restarts).workers
        cores = [set(psutil.Process(worker.pid).cpu_affinity()) for worker in workers]
        run.open_gate()
        output, _ = process.communicate()
    assert process.returncode == 0, output
    assert "on 2 workers (mpi)" in output
    assert "rank 1 hung" in output
    assert run.faults_fired() == 4
    assert run.model_bits() == undisturbed.model_bits()
    assert cores[0].isdisjoint(cores[1]) or len(psutil.Process().cpu_affinity()) == 1
    wait_for(lambda: all(map(is_gone, family)), 20)


@pytest.mark.soak
def test_under_the_users_own_mpirun(data, tmp_path, undisturbed):
    faults = [
        {"at": "step", "step": 70, "rank": 1, "do": "kill"},
        {"at": "step", "step": 130, "rank": 1, "do": "SIGTERM worker"},
    ]
    run = Run(tmp_path, data, faults, strategy="mpi", workers=None)
    command = [*MPIRUN, *run.arguments()]

    def launch():
        return subprocess.run(
            command, env=run.environment, capture_output=True, text=True, timeout=200
        )

    assert launch().returncode
    stopped = launch()
    assert stopped.returncode == STOPPED, stopped
    assert run.status()["checkpoints"][-1]["step"] in range(131, 200)
    finished = launch()
    assert (finished.returncode, finished.stderr) == (0, "")
    assert run.model_bits() == undisturbed.model_bits()
    again = launch()
    assert (again.returncode, "had already finished" in again.stdout) == (0, True)


@pytest.mark.soak
def test_float16_compression_rounds_the_gradients_and_nothing_else(data, tmp_path, undisturbed):
    run = Run(tmp_path, data, strategy="mpi", compression="float16")
    run.train()
    assert run.model_bits() != undisturbed.model_bits()
    assert run.status()["metrics"] == pytest.approx(undisturbed.status()["metrics"], abs=0.02)
    np.testing.assert_array_equal(*(dict(r.last_state())["probe/kept"] for r in (run, undisturbed)))


@pytest.mark.parametrize(
    ("environment", "mpi_rank"),
    [
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, (1, 2)),
        ({"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}, (3, 4)),
        ({"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "8"}, (2, 8)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None),  # a batch script, without srun
    ],
)
def test_each_launchers_environment(environment, mpi_rank):
    assert mpi_launch.external_rank(environment) == mpi_rank


@pytest.mark.parametrize(
    "options",
    [{"strategy": "mpi", "devices_per_worker": 2}, {"compression": "float16", "workers": 1}],
)
def test_options_that_do_not_go_together(options):
    with pytest.raises(InputError, match=r"strategy (multi-worker or )?mpi"):
        Distribution(**options)


def test_a_job_that_rank_0_refuses_ends_the_launch(data, tmp_path):
    run = Run(tmp_path, data, strategy="mpi", workers=None)
    (run.dir / "model").mkdir(parents=True)
    result = subprocess.run(
        [*MPIRUN, *run.arguments()], capture_output=True, text=True, timeout=100
    )
    assert result.returncode == 2
    assert "is not a run directory" in result.stderr
