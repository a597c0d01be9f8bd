import socket

import pytest

from tests.launchers.contract import ElasticContract, run_on
from tests.support.clusters.ray import ray_cluster
from tests.support.runs import Run, cli
from tests.support.servers import free_port
from tfx_convoy.launchers import cluster as following
from tfx_convoy.launchers import ray
from tfx_convoy.launchers.platform import PassingError


class TestRay(ElasticContract):
    start = ray_cluster
    soaks = (
        "test_the_run_outlives_its_supervisor_a_worker_and_a_node",
        "test_a_workers_error_reaches_the_user",
        "test_cancelling_saves_and_ends_the_job",
    )

    def test_rays_variable_replaces_only_the_default_address(
        self, cluster, new_jobs, data, tmp_path, monkeypatch
    ):
        python, address = cluster.settings
        waiting = ["native.licence=1"]
        monkeypatch.setenv("RAY_ADDRESS", f"http://127.0.0.1:{free_port()}")
        given = run_on(cluster, tmp_path / "given", data, settings=waiting)
        given.call(detach=True)
        monkeypatch.setenv("RAY_ADDRESS", address.partition("=")[2])
        usual = Run(tmp_path / "usual", data, launcher="ray", set=[python, *waiting])
        usual.call(detach=True)
        assert len(new_jobs()) == 2
        for run in (given, usual):
            cli("cancel", run.dir, "--now")


def test_a_ray_that_takes_a_request_and_never_answers(data, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")
    monkeypatch.setattr(ray, "_REQUEST_SECONDS", 0.2)
    monkeypatch.setattr(following, "_RETRY_PAUSES", ())
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"address=http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(PassingError, match=r"out of reach \(ReadTimeout"):
            Run(tmp_path, data, launcher="ray", set=address).call()
