"""Gives each model its runner."""

from collections.abc import Callable
from typing import Any, cast

from tfx_convoy.training import keras_internals
from tfx_convoy.training.frontends.program.runners.base import ProgramRunner
from tfx_convoy.training.frontends.program.runners.tensorflow import TensorFlowRunner
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.inputs.batches import Batches
from tfx_convoy.training.step.tracing import Method


class Runners:
    """A model's runner lasts as long as the function of Keras's own that it stands for.

    So a later `fit` uses it again, unless the program has compiled the model in between.
    """

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Any, ProgramRunner]] = {}

    @classmethod
    def of(cls, model: Any) -> "Runners":
        """It is set past Keras's tracking, which would try to save it with the model."""
        return cast(Runners, vars(model).setdefault("_tfx_convoy_runners", cls()))

    def get(
        self, session: Session, model: Any, batch: Batches, method: Method, stock: Any
    ) -> ProgramRunner:
        if method not in self._kept or self._kept[method][0] is not stock:
            kind: Callable[..., ProgramRunner] = TensorFlowRunner
            if keras_internals.is_on_jax():
                from tfx_convoy.training.frontends.program.runners.jax import JaxRunner

                kind = JaxRunner
            self._kept[method] = stock, kind(session, model, batch, method)
        return self._kept[method][1]

    def forget(self) -> None:
        self._kept.clear()
