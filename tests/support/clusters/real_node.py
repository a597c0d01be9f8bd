"""A real kubelet with containerd, runc and a bridge network, which runs the `cpu` image.

They share namespaces of their own, so they cannot change this machine's kernel settings or mounts,
their cgroups lie below ours, and every container ends with them.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.clusters.kubernetes import control_plane
from tests.support.runs import wait_for
from tests.support.servers import daemon, fetched, repeating, unavailable

IMAGE, SANDBOX = "localhost/tfx-convoy:cpu", "localhost/tfx-convoy:sandbox"
GATEWAY, BRIDGE = "10.88.7.1", "convoy0"
SLICES = "/apis/discovery.k8s.io/v1/namespaces/training/endpointslices"
START = r"""
set -e
mount --make-rshared /
for folder in /run /var/log /var/lib; do mount -t tmpfs none $folder; done
for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes
do  # The kubelet sets these, and gets copies.
    copy=$(mktemp -p /run) && cat /proc/sys/$name > $copy && mount --bind $copy /proc/sys/$name
done
grep -E ' cgroup2? ' /proc/mounts | while read -r _ place kind options _; do
    umount "$place" && mount -t "$kind" -o "$options" none "$place"
done
containerd --config containerd.toml &
until ctr version; do sleep 0.2; done
for archive in *.tar; do ctr --namespace k8s.io images import "$archive" && rm "$archive"; done
"$0" --config kubelet.json --kubeconfig "$1" --root-dir "$PWD/kubelet" --cert-dir "$PWD/keys" \
    --hostname-override node --node-ip "$2"
"""
CONTAINERD = """
version = 2
root = "{folder}/containerd"
[plugins."io.containerd.internal.v1.opt"]
path = "{folder}/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{sandbox}"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "{folder}/cni"
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "enableServer": False,
    "healthzPort": 0,
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "failCgroupV1": False,
    "oomScoreAdj": 0,
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "clusterDNS": [GATEWAY],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "volumePluginDir": "/run/plugins",
}
NETWORK = {
    "cniVersion": "0.4.0",
    "name": "tests",
    "type": "bridge",
    "bridge": BRIDGE,
    "isGateway": True,
    "ipam": {"type": "host-local", "subnet": "10.88.7.0/24"},
}


def _run(*words):
    return subprocess.check_output(words, text=True, stderr=subprocess.PIPE).strip()


def _write_images(folder):
    """A Pod's sandbox only holds its namespaces, so any image that sleeps will do."""
    container = _run("buildah", "from", "--pull=false", IMAGE)
    _run("buildah", "config", "--entrypoint", '["sleep", "infinity"]', "--cmd", "", container)
    _run("buildah", "commit", "--rm", container, SANDBOX)
    for number, image in enumerate((IMAGE, SANDBOX)):
        _run("buildah", "push", image, f"docker-archive:{folder}/{number}.tar:{image}")


@contextlib.contextmanager
def _dns(cluster, folder):
    """dnsmasq stands in for CoreDNS, with the records that it would make of the EndpointSlices."""
    (hosts := folder / "hosts").touch()

    def publish():
        lines = [
            f"{each['addresses'][0]} {each['hostname']}."
            f"{item['metadata']['labels']['kubernetes.io/service-name']}.training.svc.cluster.local"
            for item in cluster.api("GET", SLICES)["items"]
            for each in item["endpoints"] or ()
            if each["conditions"]["ready"] and "hostname" in each
        ]
        if hosts.read_text() != (text := "\n".join(lines)):
            hosts.write_text(text)
            server.send_signal(signal.SIGHUP)

    command = ["dnsmasq", "--no-daemon", "--conf-file", "--no-resolv", "--no-hosts", "--local=/#/"]
    command += [f"--addn-hosts={hosts}", f"--listen-address={GATEWAY}", "--bind-interfaces"]
    with daemon(command, folder / "dns.log") as server, repeating(publish):
        yield


@contextlib.contextmanager
def cluster_with_a_real_node(folder):
    if os.geteuid() or not all(map(shutil.which, ("containerd", "runc", "dnsmasq", "ip"))):
        unavailable("a real node needs root, and the packages that infra/README.md names")
    controllers = "job,garbagecollector,endpointslice,persistentvolume-binder"
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(control_plane(folder, "python", controllers))
        cluster.settings[1] = f"image={IMAGE}"
        # A socket's path must be short.
        own = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="node-")))
        _write_images(own)
        (own / "containerd.toml").write_text(CONTAINERD.format(folder=own, sandbox=SANDBOX))
        (own / "kubelet.json").write_text(json.dumps(KUBELET))
        (own / "cni").mkdir()
        (own / "cni/tests.conf").write_text(json.dumps(NETWORK))
        _run("ip", "link", "add", BRIDGE, "up", "type", "bridge")
        stack.callback(_run, "ip", "link", "delete", BRIDGE)
        _run("ip", "address", "add", f"{GATEWAY}/24", "dev", BRIDGE)
        stack.enter_context(_dns(cluster, folder))
        inside = ["unshare", "--mount", "--cgroup", "--pid", "--kill-child", "--mount-proc"]
        command = ["sh", "-c", START, fetched("kubernetes") / "bin/kubelet", folder / "admin.json"]
        log = folder / "node.log"
        node = stack.enter_context(daemon([*inside, *command, GATEWAY], log, cwd=own))

        def is_ready():
            assert node.poll() is None, log.read_text()[-4000:]
            status = cluster.api("GET", "/api/v1/nodes/node")["status"]
            conditions = status["conditions"] if isinstance(status, dict) else []
            return any((x["type"], x["status"]) == ("Ready", "True") for x in conditions)

        wait_for(is_ready, 300)
        yield cluster
