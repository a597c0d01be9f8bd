import pytest

from tests.launchers.contract import ContainerContract, run_on
from tests.support.clusters.kubelet import CORE
from tests.support.clusters.kubernetes import JOBS, POLICIES, kubernetes_cluster
from tests.support.runs import cli, wait_for
from tfx_convoy.errors import InputError


class TestKubernetes(ContainerContract):
    start = kubernetes_cluster

    def test_all_settings_pass_strict_validation_and_go_with_the_job(self, cluster, data, tmp_path):
        settings = ["workers_per_node=2", "secrets=store-keys", "service_account=trainer"]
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
        assert sorted(pod["nodeSelector"].values()) == ["nvidia-l4", "true"]
        policy = cluster.api("GET", f"{POLICIES}/{name}")["spec"]
        assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]
        assert policy["podSelector"]["matchLabels"] == {"tfx-convoy/job": labels["tfx-convoy/job"]}

        assert "has stopped" in cli("cancel", run.dir)
        for path in (POLICIES, f"{CORE}/services"):
            wait_for(lambda path=path: cluster.api("GET", f"{path}/{name}")["kind"] == "Status", 30)

    def test_another_namespace_is_forbidden(self, cluster, data, tmp_path):
        with pytest.raises(InputError, match=r"cannot get resource.*rbac\.yaml"):
            run_on(cluster, tmp_path, data, settings=["namespace=default"]).call()

    @pytest.mark.soak
    def test_a_tfjob(self, cluster, data, tmp_path, undisturbed):
        run = run_on(cluster, tmp_path, data, settings=["tfjob=true"])
        with pytest.raises(InputError, match="install Kubeflow's training operator"):
            run.call()
        cluster.define_tfjobs()
        run.call()
        assert run.model_bits() == undisturbed.model_bits()
