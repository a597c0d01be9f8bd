"""Builds a module's model, its state and the runner of its steps, for one worker's devices."""

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import InputError
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.frontends.module.builder import survey
from tfx_convoy.training.frontends.module.runner import DeviceRunner, StepRunner
from tfx_convoy.training.model.module import CANNOT_TRAIN, blaming_module
from tfx_convoy.training.model.user_model import UserModel, build_user_model
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.runner import Reporter
from tfx_convoy.training.step.state import RunState


class Backend:
    def __init__(
        self, job: JobSpec, devices: Devices, reporter: Reporter, scratch_folder: str | None = None
    ) -> None:
        self.devices = devices
        self._job, self._reporter, self._scratch_folder = job, reporter, scratch_folder

    def build_model(self) -> UserModel:
        placement, size = self.devices.placement, self._job.training.global_batch_size
        if placement.mesh and size % placement.replicas:
            raise InputError(
                f"the global batch of {size} does not divide by the {placement.replicas} devices "
                "along the mesh's batch axis; change --global-batch-size or --mesh"
            )
        rows = len(placement.slots(size)[0 if placement.shards else self.devices.own_replicas[0]])
        return build_user_model(self._job, rows, placement.replicas, self._reporter.notice, survey)

    def build_state(self, built: UserModel) -> RunState:
        return RunState(built.model, self._job.training, self.devices, built.survey)

    def build_runner(self, built: UserModel, state: RunState, audit: AuditLog | None) -> StepRunner:
        given = self._job, built, state, self._reporter, audit
        with blaming_module(self._job.module, CANNOT_TRAIN):
            if not self.devices.mesh:
                return DeviceRunner(*given, self._scratch_folder)
            from tfx_convoy.training.frontends.module.mesh_runner import MeshRunner  # needs JAX

            return MeshRunner(*given)
