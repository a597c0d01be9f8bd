"""Describes a task's container: its resources, retries, and what only Kubernetes offers."""

import dataclasses

from google.protobuf import json_format
from tfx.dsl.components.base.base_node import BaseNode
from tfx.dsl.experimental.node_execution_options.utils import NodeExecutionOptions

from tfx_convoy.config.clusters import Resources
from tfx_convoy.config.deployment import ASKED_FOR_GPUS, Deployment
from tfx_convoy.launchers.platform import container_env
from tfx_convoy.pipelines.remote.nodes import refuse
from tfx_convoy.pipelines.remote.retries import RETRIES

_YEAR_SECONDS = 365 * 24 * 3600
_EXPRESSIBLE = ("max_execution_retries", "execution_timeout_sec", "reset_stateful_working_dir")


def _options(node: BaseNode) -> NodeExecutionOptions:
    options, usual = node.node_execution_options or NodeExecutionOptions(), NodeExecutionOptions()
    for field in dataclasses.fields(options):
        if field.name not in _EXPRESSIBLE and getattr(options, field.name) != getattr(
            usual, field.name
        ):
            raise refuse(node, f"its execution option {field.name}", "remove that")
    return options


def _retries(node: BaseNode, deployment: Deployment) -> int:
    own = _options(node).max_execution_retries
    return deployment.retries if own is None else int(own)


def retry_policy(node: BaseNode, deployment: Deployment) -> dict[str, object]:
    policy = {
        "maxRetryCount": (count := _retries(node, deployment)),
        "backoffDuration": "30s",
        "backoffFactor": 2,
        # To Vertex AI this is the longest pause, and to Argo a deadline for all tries together.
        "backoffMaxDuration": "3600s" if deployment.target == "vertex" else f"{_YEAR_SECONDS}s",
    }
    return {"retryPolicy": policy} if count else {}


def container(node: BaseNode, deployment: Deployment, *, is_light: bool) -> dict[str, object]:
    """A task that `is_light` only lists files."""
    env = dict(deployment.env)
    if deployment.target == "kubeflow" and (count := _retries(node, deployment)):
        env[RETRIES] = str(count)
    resources = {} if is_light else _resources(node, deployment)
    if "accelerator" in resources:
        env[ASKED_FOR_GPUS] = "1"
    found = {"image": deployment.image, "env": container_env(env), "resources": resources}
    return {key: value for key, value in found.items() if value}


def _resources(node: BaseNode, deployment: Deployment) -> dict[str, object]:
    given = deployment.resources.get(node.id)
    if config := node.platform_config:
        if config.DESCRIPTOR.name != "ResourceSpec" or given:
            raise refuse(
                node, "its platform_config", "give either a ResourceSpec there, or --resources"
            )
        return dict(json_format.MessageToDict(config))
    given = given or Resources()
    if given.spot or given.tpus:
        raise refuse(
            node, "spot or TPU resources for its own task", "ask the Trainer's launcher for those"
        )
    found: dict[str, object] = {}
    # Backends before 2.4 read only the numeric fields, and later ones prefer the others.
    if given.cpus:
        side = "Limit" if deployment.target == "vertex" else "Request"
        found |= {f"cpu{side}": given.cpus, f"resourceCpu{side}": str(given.cpus)}
    if given.memory_gb:
        found |= {"memoryLimit": given.memory_gb, "resourceMemoryLimit": f"{given.memory_gb:g}G"}
    if given.gpus:
        kind = given.accelerator_type if deployment.target == "vertex" else "nvidia.com/gpu"
        if not kind or (given.accelerator_type and deployment.target == "kubeflow"):
            raise refuse(
                node, "its GPUs", "give an accelerator_type for Vertex AI, and none for Kubeflow"
            )
        count = str(given.gpus)
        found["accelerator"] = {
            "type": kind,
            "count": count,
            "resourceType": kind,
            "resourceCount": count,
        }
    return found


def kubernetes_settings(node: BaseNode, deployment: Deployment) -> dict[str, object]:
    minutes = deployment.resources.get(node.id, Resources()).time_limit_minutes
    seconds = _options(node).execution_timeout_sec or 60 * (minutes or 0)
    if seconds and deployment.target == "vertex":
        raise refuse(
            node, "a time limit, which Vertex AI's tasks lack", "set it on the Trainer's launcher"
        )
    found = {
        "activeDeadlineSeconds": seconds,
        "secretAsEnv": [
            {
                "secretName": source.secret,
                "keyToEnv": [{"secretKey": source.key, "envVar": variable}],
            }
            for variable, source in deployment.secrets.items()
        ],
        "pvcMount": [
            {"constant": claim, "mountPath": path}
            for claim, path in deployment.volume_claims.items()
        ],
    }
    return {key: value for key, value in found.items() if value}
