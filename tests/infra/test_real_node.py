"""Trains in our own image under a real kubelet, through an eviction and a suspension."""

import subprocess

import pytest

from tests.support.clusters.kubelet import CORE
from tests.support.clusters.kubernetes import JOBS
from tests.support.clusters.real_node import cluster_with_a_real_node
from tests.support.modules import write_module
from tests.support.runs import Run, wait_for

pytestmark = pytest.mark.images

SLOW = """
    import time
    def callbacks_fn(context):
        return [keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: time.sleep(0.05))]
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_with_a_real_node(tmp_path_factory.mktemp("cluster")) as started:
        yield started


def admitted(cluster, folder, data):
    """It waits in a queue while the run directory is given to the image's user."""
    folder.mkdir()
    options = {"module": write_module(folder, SLOW), "steps": 400, "checkpoint_every_steps": 100}
    run = Run(folder, data, launcher="kubernetes", set=[*cluster.settings, "queue=a"], **options)
    run.call(detach=True)
    subprocess.run(["chown", "-R", "1000", folder, data.folder], check=True)
    for above in (folder.parent, folder.parent.parent):
        above.chmod(0o755)
    (name,) = cluster.jobs(live=True)
    suspend(cluster, name, False)
    return run, name


def suspend(cluster, name, is_suspended):
    cluster.api("PATCH", f"{JOBS}/{name}", {"spec": {"suspend": is_suspended}})


def running(cluster):
    pods = cluster.api("GET", f"{CORE}/pods")["items"]
    return sorted(pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] == "Running")


def wait_for_success(cluster):
    wait_for(lambda: not cluster.jobs(live=True), 300)
    pods = cluster.api("GET", f"{CORE}/pods")["items"]
    ends = [x["state"] for pod in pods for x in pod["status"].get("containerStatuses", ())]
    assert all(job["status"].get("succeeded") for job in cluster.api("GET", JOBS)["items"]), ends


def test_an_eviction_and_a_suspension_leave_the_same_bits(cluster, data, tmp_path):
    calm, _ = admitted(cluster, tmp_path / "calm", data)
    wait_for_success(cluster)

    run, name = admitted(cluster, tmp_path / "disturbed", data)
    for pod, step in ((1, 30), (0, 120)):
        run.wait_for_status(lambda status, step=step: status.step > step)
        victim = running(cluster)[pod]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": victim}}
        cluster.api("POST", f"{CORE}/pods/{victim}/eviction", eviction)
        wait_for(lambda victim=victim: victim not in running(cluster))
    run.wait_for_status(lambda status: status.step > 220)
    suspend(cluster, name, True)
    wait_for(lambda: not running(cluster))
    assert run.status()["step"] < 400
    suspend(cluster, name, False)
    wait_for_success(cluster)

    status = run.status()
    assert status["state"] == "finished"
    assert len(status["restart_log"]) == 3
    assert all(each["resumed_step"] >= each["step"] for each in status["restart_log"]), "none lost"
    assert run.model_bits() == calm.model_bits()
