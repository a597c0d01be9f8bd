"""The step on a mesh: one XLA program over the global batch, so no loss needs rescaling."""

from collections.abc import Sequence
from typing import Any

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.feed import Feed
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.step.runner import (
    BatchHook,
    Reporter,
    StepRunner,
    StepsResult,
    rows_to_evaluate,
)
from tfx_convoy.training.step.xla.mesh import Mesh
from tfx_convoy.training.step.xla.state import MeshState
from tfx_convoy.training.step.xla.step import MeshEvaluation, MeshStep


class MeshRunner(StepRunner):
    def __init__(
        self,
        job: JobSpec,
        user_model: UserModel,
        state: MeshState,
        mesh: Mesh,
        reporter: Reporter,
        audit: AuditLog | None,
    ) -> None:
        size = job.training.global_batch_size
        self.state = state
        self.feeds = [Feed(user_model.features, mesh.own_rows(size))]
        self._job = job
        self._reporter = reporter
        self._step = MeshStep(job, state, mesh, audit)
        self._step.trace(self.feeds[0].batch_spec)
        self._evaluation = MeshEvaluation(user_model, mesh, reporter, size)

    def run(self, iterators: Sequence[Any], step: int, pause_at: int, *, stop: bool) -> StepsResult:
        return self._step(iterators, step, pause_at, stop=stop)

    def evaluate(self, data: PackedSplit, step: int, hook: BatchHook | None = None) -> Metrics:
        return self._evaluation.run(data, rows_to_evaluate(self._job, data))

    def explain_divergence(self) -> None:
        self._reporter.notice(
            "On JAX, a class or a table's row that is out of range gives a NaN too."
        )
