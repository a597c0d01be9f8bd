"""The Kubernetes objects that make up a job."""

import math
from pathlib import PurePosixPath
from typing import Any

from tfx_convoy import storage
from tfx_convoy.config.clusters import GKE_GPU_LABEL, Kubernetes
from tfx_convoy.errors import ConvoyError, InputError, RelaunchError, UnsharedError
from tfx_convoy.launchers.platform import container_env, container_text, merged
from tfx_convoy.run.launch import Launch

Object = dict[str, Any]

LABEL = "tfx-convoy/job"
LASTING_EXIT_CODES = [error.exit_code for error in (ConvoyError, InputError, UnsharedError)]
_CONTAINER = "tensorflow"  # A TFJob demands this name.
_NODE = "node"  # Kubeflow Trainer gives this name to both the replicated job and its container.
_QUEUE = "kueue.x-k8s.io/queue-name"
_KEPT_SECONDS = 24 * 3600
_GRACE_SECONDS = 120
_NODE_IS_DOWN = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
# A new volume belongs to root, and the image's user is 1000.
_VOLUME_OWNER = {"fsGroup": 1000, "fsGroupChangePolicy": "OnRootMismatch"}


def objects_for(launch: Launch, settings: Kubernetes) -> list[Object]:
    """The job comes last, so that no Pod starts before its ports are closed."""
    labels = {LABEL: launch.name}

    def named(api_version: str, kind: str, spec: Object) -> Object:
        metadata: Object = {"name": launch.name, "labels": dict(labels)}
        metadata |= {"namespace": settings.namespace} if settings.namespace else {}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}

    found = []
    if launch.job.distribution.private_network:
        policy = {
            "podSelector": {"matchLabels": dict(labels)},
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"podSelector": {"matchLabels": dict(labels)}}]}],
        }
        found.append(named("networking.k8s.io/v1", "NetworkPolicy", policy))
    template = {"metadata": {"labels": dict(labels)}, "spec": _pod(launch, settings)}
    limits: Object = {"ttlSecondsAfterFinished": _KEPT_SECONDS}
    if minutes := settings.resources.time_limit_minutes:
        limits["activeDeadlineSeconds"] = 60 * minutes
    if settings.queue:  # Kueue lifts the suspension once there is room.
        limits["suspend"] = True
    nodes = launch.job.agents
    if settings.runtime:
        del limits["ttlSecondsAfterFinished"]  # A TrainJob has none.
        spec = _train_job(settings.runtime, nodes, template) | limits
        job = named("trainer.kubeflow.org/v1alpha1", "TrainJob", spec)
    elif settings.tfjob:
        replicas = {"replicas": nodes, "restartPolicy": "ExitCode", "template": template}
        spec = {
            "runPolicy": limits | {"cleanPodPolicy": "Running"},
            "tfReplicaSpecs": {"Worker": replicas},
        }
        job = named("kubeflow.org/v1", "TFJob", spec)
    else:
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": dict(labels)}
        found.append(named("v1", "Service", service))
        job = named("batch/v1", "Job", _indexed(launch, nodes) | limits | {"template": template})
    job["metadata"]["labels"] |= {_QUEUE: settings.queue} if settings.queue else {}
    job = merged(job, settings.native)
    if job["metadata"]["name"] != launch.name:
        raise InputError("the job is found again by its name; set a label in native instead")
    return [*found, job]


def _train_job(runtime: str, nodes: int, template: Object) -> Object:
    """A part of the Pod is the trainer's, a part is a patch, and the runtime has the rest."""
    container = template["spec"]["containers"][0]
    trainer = {key: container.pop(key) for key in ("image", "command", "env") if key in container}
    trainer |= {"resourcesPerNode": container.pop("resources")} if "resources" in container else {}
    job = {"name": _NODE, "template": {"spec": {"template": template}}}
    patch = {"template": {"spec": {"replicatedJobs": [job]}}}
    return {
        "runtimeRef": {"name": runtime},
        "trainer": trainer | {"numNodes": nodes},
        "runtimePatches": [{"manager": "tfx-convoy/launcher", "trainingRuntimeSpec": patch}],
    }


def _indexed(launch: Launch, nodes: int) -> Object:
    def on_exit(action: str, codes: list[int]) -> Object:
        rule = {"containerName": _CONTAINER, "operator": "In", "values": codes}
        return {"action": action, "onExitCodes": rule}

    preempted = [{"type": "DisruptionTarget", "status": "True"}]
    rules = [
        {"action": "Ignore", "onPodConditions": preempted},
        on_exit("Ignore", [RelaunchError.exit_code]),
        on_exit("FailJob", LASTING_EXIT_CODES),
    ]
    return {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        # Only for agents that crash. Workers are restarted inside their Pods.
        # By index, or each Pod that ended would double the wait for all later replacements.
        "backoffLimitPerIndex": launch.job.recovery.max_restarts + 1,
        "maxFailedIndexes": 0,
        "podFailurePolicy": {"rules": rules},
    }


def _particulars(launch: Launch, settings: Kubernetes) -> tuple[Object, Object, str | None]:
    """Return what the kind of job decides: of the container, of the Pod, and the chief's host."""
    which = "$(JOB_COMPLETION_INDEX)" if launch.job.distribution.min_workers else "0"
    if settings.runtime:  # The runtime has the rest.
        return {"name": _NODE}, {}, f"{launch.name}-{_NODE}-0-{which}.{launch.name}"
    container = {"name": _CONTAINER, "terminationMessagePolicy": "FallbackToLogsOnError"}
    pod = {"automountServiceAccountToken": False}
    if settings.tfjob:  # Its operator makes the names, and hands them out in TF_CONFIG.
        return container, pod, None
    named = {"restartPolicy": "Never", "subdomain": launch.name}
    return container, pod | named, f"{launch.name}-{which}.{launch.name}"


def _pod(launch: Launch, settings: Kubernetes) -> Object:
    resources, command = settings.resources, [container_text(word) for word in launch.command]
    volumes: list[Object] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]  # NCCL needs it.
    mounts = [{"name": "shm", "mountPath": "/dev/shm"}]
    for index, (claim, path) in enumerate(settings.volume_claims.items()):
        volumes.append({"name": f"claim-{index}", "persistentVolumeClaim": {"claimName": claim}})
        mounts.append({"name": f"claim-{index}", "mountPath": path})
    selector = dict(settings.spot_labels) if resources.spot else {}
    tolerations: list[Object] = [{"key": key, "operator": "Exists"} for key in selector]
    tolerations += [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 60}
        for key in _NODE_IS_DOWN  # By default, all the others would idle for five minutes.
    ]
    selector |= _accelerator_labels(settings)
    own_container, own_pod, host = _particulars(launch, settings)
    command += [f"--host={host}"] if host else []
    container = {
        **own_container,
        "image": settings.image,
        "command": command,
        "env": container_env(settings.env),
        "envFrom": [{"secretRef": {"name": name}} for name in settings.secrets],
        "resources": _requests(settings),
        "volumeMounts": mounts,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {
        "containers": [{key: value for key, value in container.items() if value}],
        "volumes": volumes,
        "nodeSelector": selector,
        "affinity": _on_one_slice(launch, settings),
        "tolerations": tolerations,
        "securityContext": _VOLUME_OWNER if settings.volume_claims else {},
        "serviceAccountName": settings.service_account,
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
    }
    pod = own_pod | {key: value for key, value in pod.items() if value}
    whole: Object = merged(pod, settings.native_pod)
    _check_mounted(launch.job.run_dir, whole)
    return whole


def _on_one_slice(launch: Launch, settings: Kubernetes) -> Object:
    """The node labels match every slice of that shape, and on GKE each slice is a node pool."""
    is_for_gke = settings.resources.tpus and settings.accelerator_label == GKE_GPU_LABEL
    if not (is_for_gke and launch.job.agents > 1):
        return {}
    term = {
        "labelSelector": {"matchLabels": {LABEL: launch.name}},
        "topologyKey": "cloud.google.com/gke-nodepool",
    }
    others = [
        {"key": LABEL, "operator": "Exists"},
        {"key": LABEL, "operator": "NotIn", "values": [launch.name]},
    ]
    # Or two jobs could each take a part of one slice, and wait for the rest for ever.
    apart = term | {"labelSelector": {"matchExpressions": others}}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    return {"podAffinity": {required: [term]}, "podAntiAffinity": {required: [apart]}}


def _accelerator_labels(settings: Kubernetes) -> dict[str, str]:
    label = settings.accelerator_label
    if settings.resources.tpus and label == GKE_GPU_LABEL:
        label = "cloud.google.com/gke-tpu-accelerator"
    labels = {
        label: settings.resources.accelerator_type,
        "cloud.google.com/gke-tpu-topology": settings.tpu_topology,
    }
    return {name: value for name, value in labels.items() if value}


def _requests(settings: Kubernetes) -> Object:
    each, workers = settings.resources, settings.workers_per_node
    limits = {
        "memory": each.memory_gb and f"{math.ceil(each.memory_gb * 1024 * workers)}Mi",
        "nvidia.com/gpu": each.gpus and str(each.gpus * workers),
        "google.com/tpu": each.tpus and str(each.tpus * workers),
    }
    # A limit on the CPU would throttle one worker, and with it all the others.
    parts = {
        "requests": {"cpu": str(each.cpus * workers)} if each.cpus else {},
        "limits": {name: amount for name, amount in limits.items() if amount},
    }
    return {name: part for name, part in parts.items() if part}


def _check_mounted(run_dir: str, pod: Object) -> None:
    paths = [mount.get("mountPath", "") for mount in pod["containers"][0]["volumeMounts"]]
    if storage.is_local(run_dir) and not any(map(PurePosixPath(run_dir).is_relative_to, paths)):
        raise InputError(
            f"the Pods would not see the run directory {run_dir}; put it on an object store, or on "
            "a volume that is mounted here too, and name that in volume_claims"
        )
