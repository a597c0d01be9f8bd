"""Which variables are sharded along which axes, as a module's `layout_fn` says."""

import math
import re
from typing import Any

import keras
import numpy as np

from tfx_convoy.config.options import BATCH_AXIS
from tfx_convoy.errors import InputError, listed
from tfx_convoy.training.keras_internals import key_of
from tfx_convoy.training.step.xla.mesh import Mesh

Axes = tuple[str | None, ...]

_LARGE_BYTES = 1 << 20
_ROWS_SHOWN = 30


def lay_out(model: keras.Model, mesh: Mesh, given: Any) -> None:
    """An optimizer's variable follows the weight after which it is named."""
    sizes = mesh.placement.mesh or {}
    patterns, paths = _checked(given, sizes), [weight.path for weight in model.weights]
    for pattern in patterns:
        if not any(re.fullmatch(pattern, path) for path in paths):
            raise InputError(
                f"layout_fn's pattern {pattern} matches no variable; it must match the whole "
                f"of one of: {listed(paths)}"
            )
    for weight in model.weights:
        axes = _axes_of(weight, patterns, sizes)
        if any(axis and sizes[axis] > 1 for axis in axes):
            stem = f"{weight.path.replace('/', '_')}_"
            slots = [
                x for x in _slots(model) if x.name.startswith(stem) and x.shape == weight.shape
            ]
            for variable in (weight, *slots):
                mesh.state.shardings[key_of(variable.value)] = mesh.sharding(*axes)


def _slots(model: keras.Model) -> list[keras.Variable]:
    return list(model.optimizer.variables) if model.optimizer else []


def _axes_of(weight: keras.Variable, patterns: dict[str, Axes], sizes: dict[str, int]) -> Axes:
    matching = [pattern for pattern in patterns if re.fullmatch(pattern, weight.path)]
    if not matching:
        return ()
    if len(matching) > 1:
        raise InputError(f"{weight.path} matches {' and '.join(matching)}; narrow one of them")
    axes, shape = patterns[matching[0]], list(weight.shape)
    if len(axes) != len(shape):
        raise InputError(
            f"layout_fn gives {weight.path} the axes {axes}, and its shape is {shape}; "
            "give an axis or None for each dimension"
        )
    for axis, size in zip(axes, shape, strict=True):
        if axis and size % sizes[axis]:
            raise InputError(
                f"{weight.path} has the shape {shape}, and {size} does not divide by the "
                f"{sizes[axis]} devices along {axis}; pad the layer, or change --mesh"
            )
    return axes


def _checked(patterns: Any, sizes: dict[str, int]) -> dict[str, Axes]:
    is_dict = isinstance(patterns, dict)
    if not (is_dict and all(isinstance(axes, tuple | list) for axes in patterns.values())):
        raise InputError(f"layout_fn returned {patterns!r}; return {{pattern: tuple of axes}}")
    for pattern, axes in patterns.items():
        named = [axis for axis in axes if axis is not None]
        if not set(named) <= sizes.keys() or len(set(named)) < len(named):
            raise InputError(
                f"layout_fn gives {pattern} the axes {axes}; it may use each of the mesh's "
                f"once, which are {', '.join(sizes)}"
            )
        try:
            re.compile(pattern)
        except (re.error, TypeError) as error:
            raise InputError(f"layout_fn's {pattern} is no regular expression: {error}") from None
    used = {axis for axes in patterns.values() for axis in axes}
    for axis, size in sizes.items():
        if axis != BATCH_AXIS and size > 1 and axis not in used:
            raise InputError(
                f"no variable is sharded along {axis}, so its devices would repeat each "
                "other's work; name it in the module's layout_fn, or leave it out of --mesh"
            )
    return {pattern: tuple(axes) for pattern, axes in patterns.items()}


def summary(model: keras.Model, mesh: Mesh) -> str:
    def bytes_per_device(variable: keras.Variable) -> int:
        shape = mesh.state.sharding_of(variable.value).shard_shape(tuple(variable.shape))
        return math.prod(shape) * int(np.dtype(variable.value.dtype.as_numpy_dtype).itemsize)

    lines = []
    for weight in sorted(model.weights, key=lambda each: -math.prod(each.shape)):
        axes, size = tuple(mesh.state.sharding_of(weight.value).spec), bytes_per_device(weight)
        if axes or size >= _LARGE_BYTES:
            layout = f"along {axes}" if axes else "whole"
            lines.append(f"  {weight.path} {list(weight.shape)} {layout}: {_size(size)}")
    if len(lines) > _ROWS_SHOWN:
        lines[_ROWS_SHOWN:] = [f"  and {len(lines) - _ROWS_SHOWN} smaller ones"]
    weights, slots = (sum(map(bytes_per_device, x)) for x in (model.weights, _slots(model)))
    title = f"Each device holds {_size(weights)} of weights and {_size(slots)} of optimizer state."
    return "\n".join([title, *lines])


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 100_000 else f"{count:,} bytes"
