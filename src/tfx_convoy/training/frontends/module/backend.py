"""What a module's task needs from TensorFlow, JAX or any other back end."""

from typing import Any, Protocol

from numpy.typing import NDArray

from tfx_convoy.config.placement import Placement
from tfx_convoy.run.rundir import Metrics, RunDirectory
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer
from tfx_convoy.training.collectives.reducer import Reducer
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.diagnostics.profiler import Tracer
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.step.runner import StepRunner
from tfx_convoy.training.step.state import RunState


class Backend(Protocol):
    """One worker's, once it has joined its peers."""

    placement: Placement
    workers: Reducer
    """For what the workers exchange between steps."""
    tracer: Tracer

    def count_exchanges(self) -> int:
        """Those inside steps too. Safe from any thread, so it shows progress in a long call."""

    def build_model(self) -> UserModel: ...

    def build_state(self, user_model: UserModel) -> RunState: ...

    def survey_again(self, user_model: UserModel) -> None:
        """After a callback has changed what the step is."""

    def build_runner(
        self, user_model: UserModel, state: RunState, audit: AuditLog | None
    ) -> StepRunner: ...

    def try_export(self, user_model: UserModel) -> None:
        """On the chief, raise now what `export` would raise at the end."""

    def whole(self, variable: Any) -> NDArray[Any]:
        """A variable's value. Where it may be sharded, every worker must ask."""

    def export(
        self,
        user_model: UserModel,
        run: RunDirectory,
        checkpointer: Checkpointer | None,
        step: int,
        metrics: Metrics,
    ) -> None:
        """Every worker calls it."""
