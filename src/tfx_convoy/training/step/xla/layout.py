"""Which variables are sharded along which axes. Keras would pass over a mistake in silence."""

import math
import re
from typing import Any

import keras

from tfx_convoy.config.options import BATCH_AXIS
from tfx_convoy.errors import InputError, listed

_LARGE_BYTES = 1 << 20
_ROWS_SHOWN = 30


class CheckedLayouts(keras.distribution.ModelParallel):  # type: ignore[misc]
    def __init__(self, mesh: Any, patterns: Any) -> None:
        self._sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
        self._patterns = self._checked(patterns)
        super().__init__(layout_map=keras.distribution.LayoutMap(mesh), batch_dim_name=BATCH_AXIS)

    def get_variable_layout(self, variable: Any) -> Any:
        matching = [p for p in self._patterns if re.fullmatch(p, variable.path)]
        if not matching:
            return super().get_variable_layout(variable)
        if len(matching) > 1:
            raise InputError(
                f"{variable.path} matches {' and '.join(matching)}; narrow one of them"
            )
        axes, shape = self._patterns[matching[0]], list(variable.shape)
        if len(axes) != len(shape):
            raise InputError(
                f"layout_fn gives {variable.path} the axes {axes}, and its shape is {shape}; "
                "give an axis or None for each dimension"
            )
        for axis, size in zip(axes, shape, strict=True):
            if axis and size % self._sizes[axis]:
                raise InputError(
                    f"{variable.path} has the shape {shape}, and {size} does not divide by the "
                    f"{self._sizes[axis]} devices along {axis}; pad the layer, or change --mesh"
                )
        return keras.distribution.TensorLayout(axes, self.device_mesh)

    def check_all_used(self, model: keras.Model) -> None:
        paths = [weight.path for weight in model.weights]
        for pattern in self._patterns:
            if not any(re.fullmatch(pattern, path) for path in paths):
                raise InputError(
                    f"layout_fn's pattern {pattern} matches no variable; it must match the whole "
                    f"of one of: {listed(paths)}"
                )

    def _checked(self, patterns: Any) -> dict[str, tuple[str | None, ...]]:
        is_fit = isinstance(patterns, dict) and all(
            isinstance(a, tuple | list) for a in patterns.values()
        )
        if not is_fit:
            raise InputError(f"layout_fn returned {patterns!r}; return {{pattern: tuple of axes}}")
        for pattern, axes in patterns.items():
            named = [axis for axis in axes if axis is not None]
            if not set(named) <= self._sizes.keys() or len(set(named)) < len(named):
                raise InputError(
                    f"layout_fn gives {pattern} the axes {axes}; it may use each of the mesh's "
                    f"once, which are {', '.join(self._sizes)}"
                )
            try:
                re.compile(pattern)
            except (re.error, TypeError) as error:
                raise InputError(
                    f"layout_fn's {pattern} is no regular expression: {error}"
                ) from None
        used = {axis for axes in patterns.values() for axis in axes}
        for axis, size in self._sizes.items():
            if axis != BATCH_AXIS and size > 1 and axis not in used:
                raise InputError(
                    f"no variable is sharded along {axis}, so its devices would repeat each "
                    "other's work; name it in the module's layout_fn, or leave it out of --mesh"
                )
        return {pattern: tuple(axes) for pattern, axes in patterns.items()}


def _bytes_per_device(variable: Any) -> int:
    value = variable.value
    return int(math.prod(value.sharding.shard_shape(value.shape)) * value.dtype.itemsize)


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 100_000 else f"{count:,} bytes"


def _layout_of(value: Any) -> str:
    if value.is_fully_replicated:  # on a single device its sharding has no spec
        return "whole"
    return f"along {(*value.sharding.spec, *[None] * value.ndim)[: value.ndim]}"


def summary(model: keras.Model) -> str:
    shown = [
        w
        for w in model.weights
        if w.value.nbytes >= _LARGE_BYTES or not w.value.is_fully_replicated
    ]
    shown.sort(key=lambda weight: -weight.value.nbytes)
    lines = []
    for weight in shown[:_ROWS_SHOWN]:
        lines.append(
            f"  {weight.path} {list(weight.shape)} {_layout_of(weight.value)}: "
            f"{_size(_bytes_per_device(weight))}"
        )
    if len(shown) > _ROWS_SHOWN:
        lines.append(f"  and {len(shown) - _ROWS_SHOWN} smaller ones")
    weights, optimizer = (
        sum(map(_bytes_per_device, some)) for some in (model.weights, model.optimizer.variables)
    )
    title = (
        f"Each device holds {_size(weights)} of weights and {_size(optimizer)} of optimizer state."
    )
    return "\n".join([title, *lines])
