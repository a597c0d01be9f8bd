import time

import pytest

from tests.launchers.contract import (
    ContainerContract,
    ElasticContract,
    rehearse_a_slice,
    run_on,
    script,
)
from tests.support.clusters import trainer
from tests.support.clusters.kubelet import CORE
from tests.support.clusters.kubernetes import JOBS, POLICIES, kubernetes_cluster
from tests.support.runs import cli, wait_for
from tests.support.servers import repeating
from tfx_convoy.errors import InputError
from tfx_convoy.launchers.platform import platform_for
from tfx_convoy.run.launch import read_launch


def pods_of(cluster):
    return cluster.api("GET", f"{CORE}/pods")["items"]


class TestKubernetes(ContainerContract, ElasticContract):
    start = kubernetes_cluster

    def test_all_settings_pass_strict_validation_and_go_with_the_job(self, cluster, data, tmp_path):
        settings = ["workers_per_node=2", "secrets=store-keys", "service_account=trainer"]
        settings += ["context=tests", "accelerator_label=gpu", "spot_labels.spot=true"]
        amounts = {"cpus": 3, "memory_gb": 1.5, "gpus": 1, "accelerator_type": "nvidia-l4"}
        amounts |= {"spot": "true", "time_limit_minutes": 5}
        settings += [f"resources.{name}={value}" for name, value in amounts.items()]
        settings += ['native_pod={"containers": [{"name": "tensorflow", "workingDir": "/w"}]}']
        run = run_on(cluster, tmp_path, data, settings=settings, workers=4)
        run.call(detach=True)
        (name,) = cluster.jobs(live=True)
        job = cluster.api("GET", f"{JOBS}/{name}")["spec"]
        pod, labels = job["template"]["spec"], job["template"]["metadata"]["labels"]
        assert (job["completions"], job["activeDeadlineSeconds"]) == (2, 300)
        assert (
            job["podFailurePolicy"]["rules"][0]["onPodConditions"][0]["type"] == "DisruptionTarget"
        )
        assert pod["containers"][0]["resources"] == {
            "requests": {"cpu": "6"},
            "limits": {"memory": "3Gi", "nvidia.com/gpu": "2"},
        }
        assert pod["containers"][0]["workingDir"] == "/w"
        assert pod["nodeSelector"] == {"gpu": "nvidia-l4", "spot": "true"}
        assert pod["securityContext"]["fsGroup"] == 1000  # the image's user
        policy = cluster.api("GET", f"{POLICIES}/{name}")["spec"]
        assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]
        assert policy["podSelector"]["matchLabels"] == {"tfx-convoy/job": labels["tfx-convoy/job"]}

        assert "has stopped" in cli("cancel", run.dir)
        for path in (POLICIES, f"{CORE}/services"):
            wait_for(lambda path=path: cluster.api("GET", f"{path}/{name}")["kind"] == "Status", 30)

    def test_pods_are_replaced_at_once_after_preemptions_and_on_a_dead_node(
        self, cluster, data, tmp_path
    ):
        """Left to itself, the Job would wait 10, 20 and 40 s, and then for ever."""
        python = script(tmp_path / "python", "exec sleep 600")
        settings = [f"python={python}", 'native_pod={"terminationGracePeriodSeconds": 1}']
        run = run_on(cluster, tmp_path, data, settings=settings, workers=1)
        run.call(detach=True)
        launch, seen = read_launch(str(run.dir)), set()
        platform = platform_for(launch.job.cluster)

        def next_pod(seconds):
            def look():
                assert platform.look(launch).phase == "live"
                return cluster.running_pods(0) - seen or time.sleep(0.2)

            (name,) = wait_for(look, seconds)
            seen.add(name)
            return name

        for _ in range(3):
            cluster.api("DELETE", f"{CORE}/pods/{next_pod(18)}")
        cluster.kubelet.on_dead_node.add(stuck := next_pod(18))
        cluster.api("DELETE", f"{CORE}/pods/{stuck}")
        next_pod(30)
        cluster.kubelet.on_dead_node.clear()
        platform.cancel(launch)
        wait_for(lambda: not seen & {p["metadata"]["name"] for p in pods_of(cluster)}, 30)
        assert launch.job.seconds_for_a_node > 600 + 1, "with no follower, the wait may be 600 s"

    @pytest.mark.locked
    @pytest.mark.soak
    def test_a_tpu_slice_of_two_hosts(self, cluster, data, tmp_path):
        settings = ["resources.tpus=2", "resources.accelerator_type=tpu-v5-lite-podslice"]
        rehearse_a_slice(cluster, tmp_path, data, [*settings, "tpu_topology=2x2"])
        used = {
            pod["spec"]["nodeName"] for pod in pods_of(cluster) if "nodeSelector" in pod["spec"]
        }
        assert used in [{f"tpu-{pool}-0", f"tpu-{pool}-1"} for pool in "abc"]

    def test_another_namespace_is_forbidden(self, cluster, data, tmp_path):
        with pytest.raises(InputError, match=r"cannot get resource.*rbac\.yaml"):
            run_on(cluster, tmp_path, data, settings=["namespace=default"]).call()

    @pytest.mark.parametrize("kind", [pytest.param("Job", marks=pytest.mark.soak), "TrainJob"])
    def test_a_queued_job_waits_and_survives_a_suspension(
        self, cluster, data, tmp_path, undisturbed, kind
    ):
        """Kueue admits a job and evicts it by its field `suspend`."""
        settings, path = ["queue=team-a", "resources.time_limit_minutes=9"], JOBS
        faults = [{"at": "step", "step": 30, "do": "gate"}]
        if kind == "TrainJob":
            settings, path = [*settings, "runtime=tfx-convoy"], trainer.TRAINJOBS
            with pytest.raises(InputError, match="install Kubeflow Trainer"):
                run_on(cluster, tmp_path / "early", data, settings=settings).call()
            trainer.install(cluster)
        run = run_on(cluster, tmp_path, data, faults, settings=settings)

        def queued():
            return cluster.api("GET", f"{path}?labelSelector=kueue.x-k8s.io/queue-name=team-a")[
                "items"
            ]

        def running():
            return [pod for pod in pods_of(cluster) if pod["status"]["phase"] == "Running"]

        with (
            repeating(lambda: kind == "Job" or trainer.operate(cluster.api)),
            run.start() as process,
        ):
            (job,) = wait_for(queued)
            assert (job["spec"]["suspend"], running()) == (True, [])
            place = f"{path}/{job['metadata']['name']}"
            cluster.api("PATCH", place, {"spec": {"suspend": False}})
            run.wait_at_gate()
            cluster.api("PATCH", place, {"spec": {"suspend": True}})
            wait_for(lambda: all("deletionTimestamp" in pod["metadata"] for pod in running()))
            run.open_gate()
            wait_for(lambda: not running())
            cluster.api("PATCH", place, {"spec": {"suspend": False}})
            assert process.wait() == 0
            wait_for(lambda: not cluster.jobs(live=True))
        assert run.status()["restarts"] >= 1
        assert run.model_bits() == undisturbed.model_bits()

    def test_a_tfjob(self, cluster, data, tmp_path, undisturbed):
        run = run_on(cluster, tmp_path, data, settings=["tfjob=true"])
        with pytest.raises(InputError, match="install Kubeflow's training operator"):
            run.call()
        cluster.define("kubeflow.org/v1", "TFJob")
        run.call()
        assert run.model_bits() == undisturbed.model_bits()
