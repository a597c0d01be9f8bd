"""What stands in for a model's `train_function`."""

from collections.abc import Callable
from typing import Any, Self

from tfx_convoy.training.fit.steps import Steps


class TrainFunction:
    """Like Keras's own, it keeps its traces from one `fit` to the next, until a `compile`."""

    def __init__(self, model: Any) -> None:
        self.steps: Steps | None = None
        self.train: Callable[[Any], Any] | None = None
        """Set during a fit."""
        self._model = model
        self._stock: Any = None

    @classmethod
    def of(cls, model: Any) -> Self:
        known = getattr(model, "train_function", None)
        return known if isinstance(known, cls) else cls(model)

    def __call__(self, iterator: Any) -> Any:
        if self.train:
            return self.train(iterator)
        if not self._stock:  # for train_on_batch
            self._model.make_train_function(force=True)
            self._stock, self._model.train_function = self._model.train_function, self
        return self._stock(iterator)
