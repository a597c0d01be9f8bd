"""Pipeline jobs and schedules on Vertex AI."""

import time
from collections.abc import Callable
from typing import TypeVar

from tfx_convoy.config.deployment import Target
from tfx_convoy.errors import require_extra
from tfx_convoy.launchers.google_api import REQUEST_SECONDS, connect, translated
from tfx_convoy.schedules.base import Request, Schedule

Response = TypeVar("Response")


class VertexPipelines:
    target: Target = "vertex"

    def __init__(self, project: str, region: str, endpoint: str | None) -> None:
        require_extra("vertex", "google.cloud.aiplatform_v1", purpose="Vertex AI Pipelines")
        from google.cloud import aiplatform_v1

        self._types = aiplatform_v1.types
        self._project, self._region = project, region
        self._parent = f"projects/{project}/locations/{region}"
        self._jobs = connect(aiplatform_v1.PipelineServiceClient, region, endpoint)
        self._schedules = connect(aiplatform_v1.ScheduleServiceClient, region, endpoint)

    def submit(self, request: Request) -> str:
        job_id = f"run-{request.name[:80]}-{time.strftime('%Y%m%d%H%M%S', time.gmtime())}"
        self._call(
            self._jobs.create_pipeline_job, **self._creation(request), pipeline_job_id=job_id
        )
        page = f"vertex-ai/locations/{self._region}/pipelines/runs/{job_id}"
        return f"https://console.cloud.google.com/{page}?project={self._project}"

    def schedules(self) -> list[Schedule]:
        with translated():  # Further pages are fetched on the way.
            return [
                Schedule(each.name, each.display_name, each.cron, each.state.name == "PAUSED")
                for each in self._call(self._schedules.list_schedules, parent=self._parent)
                if each.state.name != "COMPLETED" and "create_pipeline_job_request" in each
            ]

    def apply(self, request: Request, name: str, cron: str, old: Schedule | None) -> None:
        fields = {
            "display_name": name,
            "cron": cron,
            "create_pipeline_job_request": self._creation(request),
            # The first counts only runs that are being started; the second counts running ones.
            "max_concurrent_run_count": 1,
            "max_concurrent_active_run_count": 1,
            "allow_queueing": False,
        }
        if old:
            changes = {
                "schedule": fields | {"name": old.id},
                "update_mask": {"paths": list(fields)},
            }
            self._call(self._schedules.update_schedule, **changes)
        else:
            self._call(self._schedules.create_schedule, parent=self._parent, schedule=fields)

    def set_paused(self, schedule: Schedule, is_paused: bool) -> None:
        if is_paused != schedule.is_paused:
            client = self._schedules
            self._call(
                client.pause_schedule if is_paused else client.resume_schedule, name=schedule.id
            )

    def delete(self, schedule: Schedule) -> None:
        with translated():
            self._call(self._schedules.delete_schedule, name=schedule.id).result(REQUEST_SECONDS)

    def _creation(self, request: Request) -> dict[str, object]:
        from google.protobuf import json_format

        runtime = {
            "gcsOutputDirectory": request.spec["defaultPipelineRoot"],
            "parameterValues": request.parameters,
        }
        fields = {
            "displayName": request.name,
            "pipelineSpec": request.spec,
            "runtimeConfig": runtime,
        }
        job = self._types.PipelineJob(service_account=request.service_account)
        json_format.ParseDict(fields, self._types.PipelineJob.pb(job))
        return {"parent": self._parent, "pipeline_job": job}

    def _call(self, method: Callable[..., Response], **request: object) -> Response:
        with translated():
            return method(request, timeout=REQUEST_SECONDS)
