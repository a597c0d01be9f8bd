"""Stands in for a kubelet, the cluster's DNS and the TFJob operator. Pods are processes."""

import json
import subprocess
from datetime import UTC, datetime

from tests.support.clusters.containers import command_and_environment
from tests.support.servers import kill_tree

IMAGE = "example.invalid/trainer:1"
CORE = "/api/v1/namespaces/training"
TFJOBS = "/apis/kubeflow.org/v1/namespaces/training/tfjobs"


def _tpu_variables(pod, container, api):
    """What GKE's webhook adds to an Indexed Job that has a subdomain and asks for TPUs."""
    if "google.com/tpu" not in container["resources"].get("limits", {}):
        return []
    job, _, index = pod["spec"]["hostname"].rpartition("-")
    count = api("GET", f"/apis/batch/v1/namespaces/training/jobs/{job}")["spec"]["completions"]
    names = [f"{job}-{number}.{pod['spec']['subdomain']}" for number in range(count)]
    return [("TPU_WORKER_ID", index), ("TPU_WORKER_HOSTNAMES", ",".join(names))]


class Kubelet:
    def __init__(self, api, folder):
        self._api = api
        self._folder = folder
        self._processes = {}
        self._told_to_end = set()
        self.on_dead_node = set()
        """The names of the Pods for which no kubelet answers."""

    def tick(self):
        pods = self._api("GET", f"{CORE}/pods")["items"]
        for pod in pods:
            if pod["spec"].get("nodeName") and pod["metadata"]["name"] not in self.on_dead_node:
                self._sync(pod)
        for job in self._api("GET", TFJOBS).get("items", []):
            self._operate(job, pods)

    def close(self):
        for process in self._processes.values():
            if process.poll() is None:
                kill_tree(process.pid)
                process.wait()

    def _sync(self, pod):
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        process, (container,) = self._processes.get(uid), pod["spec"]["containers"]
        is_running = process and process.poll() is None
        if process and not is_running and pod["status"]["phase"] == "Running":
            code = 128 - process.returncode if process.returncode < 0 else process.returncode
            now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            end = {"exitCode": code, "finishedAt": now, "reason": "Error" if code else "Completed"}
            end["message"] = (self._folder / f"{name}.log").read_text()[-2048:] if code else ""
            self._report(pod, "Failed" if code else "Succeeded", {"terminated": end})
        elif pod["metadata"].get("deletionTimestamp"):
            if is_running and uid not in self._told_to_end:
                self._told_to_end.add(uid)
                process.terminate()
            elif not is_running:
                self._api("DELETE", f"{CORE}/pods/{name}?gracePeriodSeconds=0")
        elif container["image"] != IMAGE:
            message = f'Back-off pulling image "{container["image"]}"'
            self._report(
                pod, "Pending", {"waiting": {"reason": "ImagePullBackOff", "message": message}}
            )
        elif not process:
            self._processes[uid] = self._start(pod, container)
            self._report(pod, "Running", {"running": {}})

    def _start(self, pod, container):
        name, index = pod["metadata"]["name"], "batch.kubernetes.io/job-completion-index"
        entries = [
            (entry["name"], entry.get("value") or pod["metadata"]["labels"][index])
            for entry in container.get("env", [])
        ]
        entries += _tpu_variables(pod, container, self._api)
        command, environment = command_and_environment(container["command"], entries)
        hosts = self._folder / f"{name}.hosts"
        hosts.write_text(f"127.0.0.1 localhost {' '.join(self._names_in_dns())}\n")
        script = 'mount --bind "$0" /etc/hosts && exec "$@"'
        with open(self._folder / f"{name}.log", "w") as log:
            inside = ["unshare", "-rm", "sh", "-c", script, hosts, *command]
            return subprocess.Popen(inside, env=environment, stdout=log, stderr=log, cwd="/")

    def _names_in_dns(self):
        """A Pod has a name only if its subdomain is a headless Service that selects it."""
        services = {
            s["metadata"]["name"]: s["spec"] for s in self._api("GET", f"{CORE}/services")["items"]
        }
        for pod in self._api("GET", f"{CORE}/pods")["items"]:
            service = services.get(pod["spec"].get("subdomain"), {})
            is_selected = service.get("selector", {}).items() <= pod["metadata"]["labels"].items()
            if service.get("clusterIP") == "None" and is_selected:
                yield f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}"

    def _report(self, pod, phase, state):
        (container,) = pod["spec"]["containers"]
        entry = {"name": container["name"], "image": container["image"], "state": state}
        status = {"phase": phase, "containerStatuses": [entry]}
        self._api("PATCH", f"{CORE}/pods/{pod['metadata']['name']}/status", {"status": status})

    def _operate(self, job, pods):
        name, workers = job["metadata"]["name"], job["spec"]["tfReplicaSpecs"]["Worker"]
        phases = {pod["metadata"]["name"]: pod["status"]["phase"] for pod in pods}
        cluster = {"worker": [f"127.0.0.{2 + index}:2222" for index in range(workers["replicas"])]}
        for index in range(workers["replicas"]):
            if (pod_name := f"{name}-worker-{index}") not in phases:
                pod = json.loads(json.dumps(workers["template"]))
                pod["metadata"]["name"], pod["spec"]["restartPolicy"] = pod_name, "Never"
                (container,) = (c for c in pod["spec"]["containers"] if c["name"] == "tensorflow")
                config = json.dumps(
                    {"cluster": cluster, "task": {"type": "worker", "index": index}}
                )
                container.setdefault("env", []).append({"name": "TF_CONFIG", "value": config})
                self._api("POST", f"{CORE}/pods?fieldValidation=Strict", pod)
        if (phase := phases.get(f"{name}-worker-0")) in ("Succeeded", "Failed"):
            status = {"conditions": [{"type": phase, "status": "True"}]}
            self._api("PATCH", f"{TFJOBS}/{name}/status", {"status": status})
