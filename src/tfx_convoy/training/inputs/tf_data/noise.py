"""Makes the noise of a map a function of a key, so that any worker can make any element.

Two draws with one seed still agree, as they must when an image and its mask are flipped alike.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfx_convoy.training import function_internals

_OPS = tf.raw_ops
_STATELESS: dict[str, Callable[..., Any]] = {
    "RandomUniform": lambda op, seed, shape: _OPS.StatelessRandomUniform(**_of(op, seed, shape)),
    "RandomStandardNormal": lambda op, seed, shape: _OPS.StatelessRandomNormal(
        **_of(op, seed, shape)
    ),
    "TruncatedNormal": lambda op, seed, shape: _OPS.StatelessTruncatedNormal(
        **_of(op, seed, shape)
    ),
    "RandomUniformInt": lambda _, seed, shape, least, most: _OPS.StatelessRandomUniformInt(
        shape=shape, seed=seed, minval=least, maxval=most
    ),
    "RandomShuffle": lambda _, seed, value: tf.random.experimental.stateless_shuffle(value, seed),
    "Multinomial": lambda op, seed, logits, count: tf.random.stateless_categorical(
        logits, count, seed, op.outputs[0].dtype
    ),
    "RandomGamma": lambda _, seed, shape, alpha: _OPS.StatelessRandomGammaV2(
        shape=_joined(shape, alpha), seed=seed, alpha=alpha
    ),
    "RandomPoissonV2": lambda op, seed, shape, rate: _OPS.StatelessRandomPoisson(
        **_of(op, seed, _joined(shape, rate)), lam=rate
    ),
    "SampleDistortedBoundingBoxV2": lambda op, seed, size, boxes, least: (
        _OPS.StatelessSampleDistortedBoundingBox(
            image_size=size,
            bounding_boxes=boxes,
            min_object_covered=least,
            seed=seed,
            **{x.name: op.get_attr(x.name) for x in op.op_def.attr[3:]},
        )
    ),
}
_GENERATOR = "RngReadAndSkip"
DRAWS = {*_STATELESS, _GENERATOR}
_SEED_STATE = "seed_generator_state"


def _of(op: Any, seed: Any, shape: Any) -> dict[str, Any]:
    return {"shape": shape, "seed": seed, "dtype": op.outputs[0].dtype}


def _joined(shape: Any, parameter: Any) -> Any:
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


def ops_in(graph: Any) -> Iterator[Any]:
    """Yield those of the functions that it calls too."""
    for op in graph.get_operations():
        yield op
        for inner in function_internals.called_graphs(op):
            yield from ops_in(inner)


def seed_states(function: Any) -> list[Any]:
    """List the variables of the Keras SeedGenerators that a traced function uses."""
    return [each for each in function.variables if _SEED_STATE in each.name]


def _draws(graph: Any) -> bool:
    return any(op.type in DRAWS for op in ops_in(graph))


def is_drawn_in(function: Any) -> bool:
    return _draws(function.graph) or bool(seed_states(function))


def keyed(function: Any, number: int, key: Any, inputs: Sequence[Any]) -> list[Any]:
    """Emit the function's ops. `number` tells its unseeded draws from another function's."""
    given = [*inputs, *function.captured_inputs]
    return _Walk(function, number).emit(function.graph, given, tf.stack([key, 0]))


def _folded(key: Any, first: Any, second: Any = 0) -> Any:
    """Each use of a key gets a new one, since related seeds would give related noise."""
    mixed = key + tf.stack([tf.cast(second, tf.int64) * 0x9E3779B1, tf.cast(first, tf.int64)])
    return _OPS.StatelessRandomUniformFullInt(shape=[2], seed=mixed, dtype=tf.int64)


class _Walk:
    def __init__(self, function: Any, number: int) -> None:
        self._seed_states = {id(each.handle) for each in seed_states(function)}
        self._number, self._sites = number, itertools.count()
        self._reads = collections.Counter[int]()

    def emit(self, graph: Any, inputs: Sequence[Any], key: Any) -> list[Any]:
        values = {x.name: value for x, value in zip(graph.inputs, inputs, strict=True)}
        done: dict[str, list[Any]] = {}
        for op in graph.get_operations():
            if op.outputs and op.outputs[0].name in values:
                continue
            earlier = [x for each in op.control_inputs for x in done.get(each.name, ())]
            before = len((current := tf.compat.v1.get_default_graph()).get_operations())
            with tf.control_dependencies(earlier):
                made = tf.nest.flatten(self._op(op, [values[x.name] for x in op.inputs], key))
            done[op.name] = current.get_operations()[before:][-1:] if not op.outputs else []
            for tensor, value in zip(op.outputs, made, strict=False):
                values[tensor.name] = value
                if tf.is_symbolic_tensor(value) and value.dtype not in (tf.resource, tf.variant):
                    value.set_shape(tensor.shape)
        return [values[each.name] for each in graph.outputs]

    def _op(self, op: Any, inputs: list[Any], key: Any) -> Any:
        has_seed_state = any(id(each) in self._seed_states for each in inputs)
        if op.type in _STATELESS:
            seeds = op.get_attr("seed"), op.get_attr("seed2")
            seeds = seeds if any(seeds) else (-self._number, next(self._sites))
            return _STATELESS[op.type](op, _folded(key, *seeds), *inputs)
        if op.type == _GENERATOR:
            return self._state(inputs[0], tf.int64, key)
        if has_seed_state and op.type == "ReadVariableOp":
            return self._state(inputs[0], op.outputs[0].dtype, key)
        if has_seed_state and op.type.startswith("Assign"):
            return []
        if op.type == "Identity" and inputs[0].dtype == tf.resource:
            return inputs
        graphs = function_internals.called_graphs(op)
        if has_seed_state or any(map(_draws, graphs)):
            if op.type.endswith("PartitionedCall"):
                return self.emit(graphs[0], inputs, key)
            if op.type.endswith("While"):
                return self._loop(op, inputs, key)
            if op.type.endswith(("If", "Case")):
                return self._branch(op, graphs, inputs, key)
        return function_internals.copy_op(op, [*map(tf.convert_to_tensor, inputs)])

    def _state(self, handle: Any, dtype: tf.DType, key: Any) -> Any:
        """Return a generator's state with the key in place of its count, which is its second."""
        self._reads[id(handle)] += 1
        state = _OPS.ReadVariableOp(resource=handle, dtype=dtype)
        count = _folded(key, self._reads[id(handle)])[0] % (2**31 - 1)
        return tf.concat([state[:1], [tf.cast(count, dtype)], state[2:]], 0)

    def _branch(self, op: Any, graphs: list[Any], inputs: list[Any], key: Any) -> Any:
        def branch(graph: Any) -> Any:
            return lambda: self.emit(graph, inputs[1:], key)

        if op.type.endswith("Case"):
            return tf.switch_case(inputs[0], [*map(branch, graphs)])
        names = "then_branch", "else_branch"
        return tf.cond(inputs[0], *(branch(function_internals.called_graph(op, x)) for x in names))

    def _loop(self, op: Any, inputs: list[Any], key: Any) -> list[Any]:
        """A loop's first value counts its rounds. Resources stay outside, and so known."""
        test, body = (function_internals.called_graph(op, name) for name in ("cond", "body"))
        moving = [n for n, each in enumerate(inputs) if each.dtype != tf.resource]

        def whole(values: Sequence[Any]) -> list[Any]:
            found = dict(zip(moving, values, strict=True))
            return [found.get(n, each) for n, each in enumerate(inputs)]

        def one_round(*values: Any) -> list[Any]:
            results = self.emit(body, whole(values), _folded(key, values[0], 1))
            return [results[n] for n in moving]

        ends = tf.while_loop(
            lambda *values: self.emit(test, whole(values), key)[0],
            one_round,
            [inputs[n] for n in moving],
            [tf.TensorShape(None) if n > 0 else tf.TensorShape([]) for n in moving],
        )
        return whole(ends)
