import pytest

from tests.launchers.contract import ContainerContract, rehearse_a_slice, run_on
from tests.support.clusters.vertex import vertex_cluster
from tfx_convoy.errors import InputError
from tfx_convoy.launchers.cluster import live_job


class TestVertex(ContainerContract):
    start = vertex_cluster
    soaks = ("test_the_run_outlives_its_supervisor_a_worker_and_a_node",)

    @pytest.mark.soak
    def test_with_a_master_and_a_job_that_dies_whole(
        self, cluster, new_jobs, data, tmp_path, undisturbed, monkeypatch
    ):
        monkeypatch.setattr(cluster, "primary", "master")
        run = run_on(cluster, tmp_path, data, [{"at": "step", "step": 90, "do": "SIGKILL agent"}])
        run.call()
        assert len(new_jobs()) == 2
        assert run.model_bits() == undisturbed.model_bits()

    @pytest.mark.parametrize(
        ("options", "settings", "machine", "counts"),
        [
            (
                {"workers": 6},
                "workers_per_node=2 resources.gpus=2 resources.accelerator_type=NVIDIA_TESLA_T4 "
                "resources.cpus=3 resources.memory_gb=20",
                ("n1-highmem-8", 4, ""),
                [1, 2],
            ),
            (
                {"workers": 1, "strategy": "tpu"},
                "resources.tpus=8 resources.accelerator_type=TPU_V3",
                ("cloud-tpu", 8, ""),
                [1],
            ),
            (
                {"workers": 1, "strategy": "tpu"},
                "resources.tpus=4 machine_type=ct5lp-hightpu-4t tpu_topology=2x2",
                ("ct5lp-hightpu-4t", 0, "2x2"),
                [1],
            ),
            (
                {"workers": 4, "strategy": "tpu"},
                "resources.tpus=4 machine_type=ct5lp-hightpu-4t tpu_topology=4x4",
                ("ct5lp-hightpu-4t", 0, "4x4"),
                [1],
            ),
            (
                {"workers": 4, "strategy": "tpu"},
                "resources.tpus=8 resources.accelerator_type=TPU_V2",
                ("cloud-tpu", 32, ""),
                [1],
            ),
        ],
    )
    def test_machines(self, cluster, data, tmp_path, options, settings, machine, counts):
        settings = [*settings.split(), "resources.spot=true", "resources.time_limit_minutes=2"]
        settings += ["network=projects/12/global/networks/ml", "service_account=a@example.invalid"]
        run = run_on(cluster, tmp_path, data, settings=settings, **options)
        run.call(detach=True)
        spec = list(cluster.received.values())[-1].job_spec
        got = spec.worker_pool_specs[-1].machine_spec
        assert (got.machine_type, got.accelerator_count, got.tpu_topology) == machine
        assert [pool.replica_count for pool in spec.worker_pool_specs] == counts
        assert (spec.scheduling.strategy.name, spec.scheduling.timeout.seconds) == ("SPOT", 120)
        assert (spec.network, spec.service_account) == (
            "projects/12/global/networks/ml",
            "a@example.invalid",
        )
        job = live_job(str(run.dir))
        job.kill()
        assert list(job.follow())[-1].state == "stopped"

    @pytest.mark.locked
    @pytest.mark.soak
    def test_a_tpu_slice_of_two_hosts(self, cluster, data, tmp_path):
        settings = ["resources.tpus=2", "machine_type=ct-tests-2t", "tpu_topology=2x2"]
        rehearse_a_slice(cluster, tmp_path, data, settings)
        scheduling = list(cluster.received.values())[-1].job_spec.scheduling
        assert scheduling.timeout.days > 7, "at which Vertex AI would end a job that sets none"

    def test_a_misspelled_native_field(self, cluster, data, tmp_path):
        with pytest.raises(InputError, match='no field named "diskSpek"'):
            run_on(cluster, tmp_path, data, settings=["native_pool.diskSpek={}"]).call()
