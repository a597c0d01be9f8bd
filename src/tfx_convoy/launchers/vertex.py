"""Runs a CustomJob on Vertex AI, through the official client."""

import functools
import json
import re
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from tfx_convoy import storage
from tfx_convoy.config.clusters import Vertex
from tfx_convoy.errors import InputError, require_extra
from tfx_convoy.launchers.google_api import REQUEST_SECONDS, connect, is_here, translated
from tfx_convoy.launchers.platform import JobState, container_env, container_text, merged
from tfx_convoy.run.launch import Launch

if TYPE_CHECKING:
    from google.cloud import aiplatform_v1

_LONGEST_MINUTES = 90 * 24 * 60  # With no timeout, Vertex AI ends a job after 7 days.
_N1_CPUS = (4, 8, 16, 32, 64, 96)
_N1_GB_PER_CPU = {"standard": 3.75, "highmem": 6.5}
_N1_GPUS = re.compile("NVIDIA_TESLA_(K80|P4|P100|T4|V100)")
_EXIT_STATUS = re.compile(r"non-zero status of (\d+)")
_WAITS = {
    "QUEUED": "the job is queued, as it is while the project's quota is used up",
    "PENDING": "the machines are being prepared",
}


class _MachineSpec(TypedDict):
    machineType: str
    tpuTopology: NotRequired[str]
    acceleratorType: NotRequired[str]
    acceleratorCount: NotRequired[int]


class VertexPlatform:
    def __init__(self, settings: Vertex) -> None:
        self._settings = settings
        self._parent = f"projects/{settings.project}/locations/{settings.region}"
        self._resource_name: str | None = None

    def render(self, launch: Launch) -> str:
        return json.dumps({"parent": self._parent, "customJob": self._job(launch)}, indent=2)

    def submit(self, launch: Launch) -> None:
        client = self._client
        from google.cloud.aiplatform_v1.types import CustomJob
        from google.protobuf.json_format import ParseError

        try:
            job = CustomJob.from_json(json.dumps(self._job(launch)))
        except ParseError as error:
            raise InputError(f"Vertex AI has no such job: {str(error).splitlines()[0]}") from None
        with translated():
            made = client.create_custom_job(
                parent=self._parent, custom_job=job, timeout=REQUEST_SECONDS
            )
        self._resource_name = made.name  # A listing may not show it yet.

    def look(self, launch: Launch) -> JobState | None:
        job = self._find(launch)
        if job is None:
            return None
        state, words = job.state.name.removeprefix("JOB_STATE_"), job.error.message
        if state in ("CANCELLED", "CANCELLING", "EXPIRED"):
            return JobState("cancelled", words or state)
        if state in ("SUCCEEDED", "FAILED"):
            status = _EXIT_STATUS.search(words)
            return JobState("ended", words or state, int(status[1]) if status else None)
        return JobState("live", _WAITS.get(state, ""))

    def cancel(self, launch: Launch) -> None:
        if (state := self.look(launch)) and state.phase == "live":
            with translated():
                self._client.cancel_custom_job(name=self._resource_name, timeout=REQUEST_SECONDS)

    def output(self, launch: Launch) -> str:
        number = (self._resource_name or "").rpartition("/")[2]
        where = f"--project={self._settings.project} --region={self._settings.region}"
        return f"For the nodes' output: gcloud ai custom-jobs stream-logs {number} {where}"

    @functools.cached_property
    def _client(self) -> "aiplatform_v1.JobServiceClient":
        require_extra("vertex", "google.cloud.aiplatform_v1", purpose="launcher vertex")
        from google.cloud.aiplatform_v1 import JobServiceClient

        return connect(JobServiceClient, self._settings.region, self._settings.endpoint)

    def _find(self, launch: Launch) -> "aiplatform_v1.CustomJob | None":
        client = self._client
        with translated():
            if self._resource_name:
                return client.get_custom_job(name=self._resource_name, timeout=REQUEST_SECONDS)
            request = {"parent": self._parent, "filter": f'display_name="{launch.name}"'}
            job = next(iter(client.list_custom_jobs(request, timeout=REQUEST_SECONDS)), None)
        self._resource_name = job.name if job is not None else None
        return job

    def _job(self, launch: Launch) -> dict[str, object]:
        """Describe it with the field names of the REST API."""
        settings, resources = self._settings, self._settings.resources
        container = {
            "imageUri": settings.image,
            "command": [container_text(word) for word in launch.command],
            "env": container_env(settings.env),
        }
        pool = merged(
            {"machineSpec": self._machine(launch.job.agents), "containerSpec": container},
            settings.native_pool,
        )
        self._check_in_sight(launch.job.run_dir, pool)
        # The first pool is the primary alone. A whole TPU slice counts as one replica.
        counts = [1] if resources.tpus else filter(None, [1, launch.job.agents - 1])
        scheduling = {"strategy": "SPOT" if resources.spot else "STANDARD"}
        scheduling["timeout"] = f"{60 * (resources.time_limit_minutes or _LONGEST_MINUTES)}s"
        spec = {
            "workerPoolSpecs": [pool | {"replicaCount": count} for count in counts],
            "scheduling": scheduling,
            "serviceAccount": settings.service_account,
            "network": settings.network,
        }
        job = {"jobSpec": {name: value for name, value in spec.items() if value}}
        if settings.native.keys() & {"displayName", "display_name"}:
            raise InputError("the job is found again by its name; set labels in native instead")
        return dict(merged({"displayName": launch.name} | job, settings.native))

    def _check_in_sight(self, run_dir: str, pool: dict[str, Any]) -> None:
        nfs = [
            PurePosixPath("/mnt/nfs", m.get("mountPoint", "")) for m in pool.get("nfsMounts", [])
        ]
        is_mounted = any(map(PurePosixPath(run_dir).is_relative_to, [PurePosixPath("/gcs"), *nfs]))
        if storage.is_local(run_dir) and not (is_mounted or is_here(self._settings.endpoint)):
            raise InputError(
                f"Vertex AI's nodes would not see the run directory {run_dir}; put it on gs://"
            )

    def _machine(self, nodes: int) -> _MachineSpec:
        settings, each = self._settings, self._settings.resources
        kind, name = (each.accelerator_type or "").upper().replace("-", "_"), settings.machine_type
        if name and each.memory_gb:
            raise InputError("the machine_type fixes the memory; leave out one of it and memory_gb")
        if bool(settings.tpu_topology) != bool(each.tpus and not kind):
            raise InputError(
                "a TPU on Vertex AI needs either an accelerator_type (TPU_V2, TPU_V3), or a "
                "machine_type such as ct5lp-hightpu-4t with a tpu_topology; both need tpus"
            )
        if settings.tpu_topology:
            if not (name and name.endswith(f"-{each.tpus}t")):
                raise InputError(
                    f"{each.tpus} TPU chips need a machine_type that ends in -{each.tpus}t"
                )
            return {"machineType": name, "tpuTopology": settings.tpu_topology}
        if each.gpus and not kind:
            raise InputError("Vertex AI needs the GPUs' accelerator_type, such as NVIDIA_TESLA_T4")
        if each.gpus and not name and not _N1_GPUS.fullmatch(kind):
            raise InputError(f"{kind} does not fit an N1 machine; give its machine_type")
        machine: _MachineSpec = {"machineType": name or ("cloud-tpu" if each.tpus else self._n1())}
        if count := each.gpus or each.tpus:
            times = nodes if each.tpus else settings.workers_per_node
            machine["acceleratorType"], machine["acceleratorCount"] = kind, count * times
        return machine

    def _n1(self) -> str:
        each, workers = self._settings.resources, self._settings.workers_per_node
        cpus, memory = (each.cpus or 1) * workers, (each.memory_gb or 0) * workers
        for count in _N1_CPUS:
            for family, per_cpu in _N1_GB_PER_CPU.items():
                if count >= cpus and count * per_cpu >= memory:
                    return f"n1-{family}-{count}"
        raise InputError(f"no N1 machine has {cpus} CPUs and {memory:g} GB; give a machine_type")
