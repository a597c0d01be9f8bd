"""A real API server, Job controller and scheduler. The launcher gets only infra/'s rights."""

import contextlib
import itertools
import json
from pathlib import Path

import psutil
import pytest
import urllib3
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.clusters.kubelet import CORE, IMAGE, Kubelet
from tests.support.runs import CHECKOUT, wait_for
from tests.support.servers import (
    FlakyProxy,
    accepts,
    daemon,
    fetched,
    free_port,
    repeating,
    require_isolation,
)

JOBS = "/apis/batch/v1/namespaces/training/jobs"
POLICIES = "/apis/networking.k8s.io/v1/namespaces/training/networkpolicies"
TPU_LABELS = {
    "cloud.google.com/gke-tpu-accelerator": "tpu-v5-lite-podslice",
    "cloud.google.com/gke-tpu-topology": "2x2",
}
CERTIFICATE = "certificates/apiserver.crt"
SUBMITTER = "system:serviceaccount:training:tfx-convoy"


class KubernetesCluster:
    launcher = "kubernetes"
    refused = (
        ['native.spec={"backofLimit": 1}'],
        'Kubernetes refused.*unknown field "spec.backofLimit"',
    )
    unschedulable = (["resources.gpus=1"], "Insufficient nvidia.com/gpu")

    def __init__(self, port, certificate, shared, python):
        self.settings = [f"python={python}", f"image={IMAGE}", f"volume_claims.runs={shared}"]
        self.proxy = FlakyProxy(port)
        self._pool = urllib3.HTTPSConnectionPool("127.0.0.1", port, ca_certs=certificate, maxsize=4)

    def api(self, method, path, body=None):
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": "Bearer admin", "Content-Type": content}
        response = self._pool.request(method, path, body=body and json.dumps(body), headers=headers)
        assert response.status < 300 or response.status == 404, response.data
        return response.json() if response.data.startswith(b"{") else {}

    def is_ready(self):
        with contextlib.suppress(AssertionError, urllib3.exceptions.HTTPError):
            return self.api("GET", "/readyz") is not None

    def jobs(self, *, live=False):
        def has_ended(job):
            return any(
                c["type"] in ("Complete", "Failed") for c in job["status"].get("conditions", [])
            )

        return [
            j["metadata"]["name"]
            for j in self.api("GET", JOBS)["items"]
            if not (live and has_ended(j))
        ]

    def running_pods(self, index):
        (job,) = self.jobs(live=True)
        return {
            pod["metadata"]["name"]
            for pod in self.api("GET", f"{CORE}/pods")["items"]
            if (pod["spec"].get("hostname"), pod["status"]["phase"])
            == (f"{job}-{index}", "Running")
        }

    def replace_node(self, agents):
        """The chief's, which is the harder case."""
        (name,) = self.running_pods(0)
        self.api("DELETE", f"{CORE}/pods/{name}")
        psutil.wait_procs(agents[:1], 0.5)  # for the kubelet to send its signal

    @contextlib.contextmanager
    def without_a_node(self):
        """The chief's Pod is preempted, and its replacement finds no room."""

        def cordon(is_closed):
            for node in self.api("GET", "/api/v1/nodes")["items"]:
                change = {"spec": {"unschedulable": is_closed}}
                self.api("PATCH", f"/api/v1/nodes/{node['metadata']['name']}", change)

        cordon(True)
        (name,) = self.running_pods(0)
        self.api("DELETE", f"{CORE}/pods/{name}")
        try:
            yield
        finally:
            cordon(False)

    def fail_next_requests(self):
        self.proxy.failures = 2

    def _create(self, path, name, **fields):
        self.api("POST", path, {"metadata": {"name": name} | fields.pop("metadata", {})} | fields)

    def add_nodes_without_a_kubelet(self):
        room = {"cpu": "8", "memory": "16Gi", "pods": "100"}
        nodes = {"node": ({}, room)}
        for pool, host in itertools.product("abc", range(2)):
            labels = TPU_LABELS | {"cloud.google.com/gke-nodepool": pool}
            # The scheduler likes the emptiest node best, which would scatter a job over the slices.
            size = {"cpu": "8" if host else "64", "google.com/tpu": "2"}
            nodes[f"tpu-{pool}-{host}"] = labels, room | size
        for name, (labels, has) in nodes.items():
            status = {"capacity": has, "allocatable": has}
            self._create("/api/v1/nodes", name, metadata={"labels": labels}, status=status)

    def furnish(self, shared):
        self._create("/api/v1/namespaces", "training")
        volume = {"accessModes": ["ReadWriteMany"]}
        size = {"storage": "1Gi"}
        self._create(
            "/api/v1/persistentvolumes",
            "runs",
            spec=volume | {"capacity": size, "hostPath": {"path": str(shared)}},
        )
        bound = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
        claim = volume | {"volumeName": "runs", "resources": {"requests": size}}
        self._create(f"{CORE}/persistentvolumeclaims", "runs", metadata=bound, spec=claim)
        for item in yaml.safe_load_all((CHECKOUT / "infra/kubernetes/rbac.yaml").read_text()):
            group = "api" if item["apiVersion"] == "v1" else "apis"
            path = f"/{group}/{item['apiVersion']}/namespaces/training/{item['kind'].lower()}s"
            self.api("POST", f"{path}?fieldValidation=Strict", item)

    def define(self, api_version, kind, scope="Namespaced", file=None):
        """With any fields, unless a `file` has the real definition."""
        (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
        spec = {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [served | {"schema": {"openAPIV3Schema": schema}}],
        }
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        definition = yaml.safe_load(Path(file).read_text()) if file else definition
        self.api("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        wait_for(lambda: "items" in self.api("GET", f"/apis/{api_version}/{plural}"))


def _kubeconfig(path, port, token):
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": CERTIFICATE}
    context = {"cluster": "tests", "user": "tests", "namespace": "training"}
    parts = {"cluster": server, "user": {"token": token}, "context": context}
    config = {f"{kind}s": [{"name": "tests", kind: part}] for kind, part in parts.items()}
    path.write_text(
        json.dumps(config | {"apiVersion": "v1", "kind": "Config", "current-context": "tests"})
    )
    return path


@contextlib.contextmanager
def control_plane(folder, python, controllers):
    require_isolation()
    programs, shared = fetched("kubernetes") / "bin", folder.parent
    port, store, peers = (
        free_port(),
        f"http://127.0.0.1:{free_port()}",
        f"http://127.0.0.1:{free_port()}",
    )
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    (folder / "key.pem").write_bytes(key)
    (folder / "tokens.csv").write_text(f"admin,admin,1,system:masters\nsubmitter,{SUBMITTER},2\n")
    cluster = KubernetesCluster(port, str(folder / CERTIFICATE), shared, python)
    with contextlib.ExitStack() as stack:

        def start(program, **options):
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
            stack.enter_context(daemon([programs / program, *flags], folder / f"{program}.log"))

        start(
            "etcd",
            data_dir=folder / "etcd",
            unsafe_no_fsync="true",
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=peers,
        )
        start(
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            cert_dir=folder / "certificates",
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=folder / "key.pem",
            service_account_signing_key_file=folder / "key.pem",
            service_cluster_ip_range="10.0.0.0/24",
            endpoint_reconciler_type="none",
            watch_cache="false",
            disable_admission_plugins="ServiceAccount,TaintNodesByCondition",
        )
        wait_for(lambda: accepts(port) and cluster.is_ready())
        cluster.furnish(shared)
        admin = _kubeconfig(folder / "admin.json", port, "admin")
        common = {"kubeconfig": admin, "leader_elect": "false", "secure_port": 0}
        start("kube-controller-manager", controllers=controllers, **common)
        start("kube-scheduler", **common)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv(
            "KUBECONFIG", str(_kubeconfig(folder / "user.json", cluster.proxy.port, "submitter"))
        )
        yield cluster


@contextlib.contextmanager
def kubernetes_cluster(folder, python):
    with control_plane(folder, python, "job,garbagecollector") as cluster:
        cluster.add_nodes_without_a_kubelet()
        cluster.kubelet = Kubelet(cluster.api, folder)
        with contextlib.closing(cluster.kubelet), repeating(cluster.kubelet.tick):
            yield cluster
