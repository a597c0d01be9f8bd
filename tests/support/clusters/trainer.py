"""Stands in for the controllers of Kubeflow Trainer and JobSet, which make a Job of a TrainJob.

TRAINER_CRDS may name a folder with Trainer's own definitions, for the API server to enforce.
"""

import os
from pathlib import Path

import yaml

from tests.support.clusters.kubelet import CORE
from tests.support.clusters.kubernetes import JOBS
from tests.support.runs import CHECKOUT
from tfx_convoy.launchers.platform import merged

GROUP = "/apis/trainer.kubeflow.org/v1alpha1"
TRAINJOBS, RUNTIMES = f"{GROUP}/namespaces/training/trainjobs", f"{GROUP}/clustertrainingruntimes"
RUNTIME = yaml.safe_load((CHECKOUT / "infra/kubernetes/training-runtime.yaml").read_text())


def install(cluster):
    for kind, scope in (("TrainJob", "Namespaced"), ("ClusterTrainingRuntime", "Cluster")):
        folder = os.environ.get("TRAINER_CRDS")
        file = folder and Path(folder, f"trainer.kubeflow.org_{kind.lower()}s.yaml")
        cluster.define("trainer.kubeflow.org/v1alpha1", kind, scope, file)
    cluster.api("POST", f"{RUNTIMES}?fieldValidation=Strict", RUNTIME)


def operate(api):
    for train_job in api("GET", TRAINJOBS)["items"]:
        about, spec = train_job["metadata"], train_job["spec"]
        job = api("GET", f"{JOBS}/{about['name']}-node-0")
        if job["kind"] == "Job":
            if job["spec"]["suspend"] != spec.get("suspend", False):
                change = {"spec": {"suspend": spec.get("suspend", False)}}
                api("PATCH", f"{JOBS}/{about['name']}-node-0", change)
            fields = "type", "status", "lastTransitionTime", "reason", "message"
            conditions = [
                {k: each[k] for k in fields} for each in job["status"].get("conditions", [])
            ]
            if conditions:
                api(
                    "PATCH",
                    f"{TRAINJOBS}/{about['name']}/status",
                    {"status": {"conditions": conditions}},
                )
        elif "deletionTimestamp" not in about:
            _start(api, train_job)


def _start(api, train_job):
    name, spec = train_job["metadata"]["name"], train_job["spec"]
    runtime = api("GET", f"{RUNTIMES}/{spec['runtimeRef']['name']}")["spec"]["template"]
    for patch in spec["runtimePatches"]:
        runtime = merged(runtime, patch["trainingRuntimeSpec"]["template"])
    ((job,), trainer) = (
        [each["template"] for each in runtime["spec"]["replicatedJobs"]],
        spec["trainer"],
    )
    pod, selector = job["spec"]["template"], {"jobset.sigs.k8s.io/jobset-name": name}
    (container,) = pod["spec"]["containers"]
    container |= {key: trainer[key] for key in ("image", "command", "env") if key in trainer}
    container["resources"] = trainer.get("resourcesPerNode", {})
    pod["metadata"]["labels"] |= selector
    pod["spec"]["subdomain"] = name
    job["spec"] |= dict.fromkeys(("completions", "parallelism"), trainer["numNodes"])
    job["spec"]["suspend"] = spec.get("suspend", False)
    owner = {key: train_job[key] for key in ("apiVersion", "kind")}
    owners = [owner | {"name": name, "uid": train_job["metadata"]["uid"]}]
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    for path, title, part in (
        (f"{CORE}/services", name, service),
        (JOBS, f"{name}-node-0", job["spec"]),
    ):
        body = {"metadata": {"name": title, "ownerReferences": owners}, "spec": part}
        api("POST", f"{path}?fieldValidation=Strict", body)
