"""Ops that do nothing in a trace, and that tell the partitioner something by their names."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from tfx_convoy.training.patching import wrapping

GRADIENT = "convoy_gradient"
"""The tensor is a weight's gradient, which may be compressed, and is needed whole."""
OWN_SLICE = "convoy_own_slice"
"""Each worker needs only this slice of a flat gradient."""
OVER_REPLICAS = "convoy_over_replicas"
"""The trace is that of one replica already, and asks for the sum of all their tensors."""
WITHIN_REPLICA = "convoy_within_replica"
"""Each row asks for the sum over the rows that share its replica."""
ALL_GATHER = "convoy_all_gather"
"""This names a Python function of ours, which gives every worker the same result."""
MAP_ROWS = "convoy_map_rows"
"""This names a function that treats each row of its arguments alone, and takes any number."""
_ALL = GRADIENT, OWN_SLICE, OVER_REPLICAS, WITHIN_REPLICA


def marker_of(op: Any) -> str | None:
    name = op.name.rpartition("/")[2]
    return next((marker for marker in _ALL if name.startswith(marker)), None)


def gradient(tensor: Any) -> Any:
    return tf.identity(tensor, GRADIENT)


def own_slice(gradient: Any, own: slice) -> Any:
    return tf.slice(tf.reshape(gradient, [-1]), [own.start], [own.stop - own.start], OWN_SLICE)


def sum_over_replicas(tensor: Any) -> Any:
    return _self_adjoint(tf.convert_to_tensor(tensor), OVER_REPLICAS)


def sum_within_replica(tensor: Any) -> Any:
    return _self_adjoint(tensor, WITHIN_REPLICA)


def maps_of_rows() -> AbstractContextManager[None]:
    """Have `tf.map_fn` trace into a marked function, since its loop does not show what it is."""

    def map_fn(own: Callable[..., Any], fn: Any, elems: Any, *args: Any, **kwargs: Any) -> Any:
        given = tf.nest.flatten(elems)
        if not all(isinstance(each, tf.Tensor) and each.shape.rank for each in given):
            return own(fn, elems, *args, **kwargs)

        def convoy_map_rows(*tensors: Any) -> Any:
            return own(fn, tf.nest.pack_sequence_as(elems, tensors), *args, **kwargs)

        specs = [tf.TensorSpec([None, *each.shape[1:]], each.dtype) for each in given]
        results = tf.function(convoy_map_rows, autograph=False).get_concrete_function(*specs)(
            *given
        )
        for each in (
            x for x in tf.nest.flatten(results) if isinstance(x, tf.Tensor) and x.shape.rank
        ):
            each.set_shape([given[0].shape[0], *each.shape[1:]])
        return results

    return wrapping(tf, "map_fn", map_fn)


def _self_adjoint(tensor: Any, marker: str) -> Any:
    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def marked(given: Any) -> tuple[Any, Any]:
        return tf.identity(given, marker), lambda back: _self_adjoint(back, marker)

    return marked(tensor) if tensor.dtype.is_floating else tf.identity(tensor, marker)
