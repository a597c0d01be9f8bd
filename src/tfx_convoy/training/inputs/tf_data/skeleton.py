"""Parts a pipeline into a skeleton, which gives the order, and the work on each element.

Shuffle, repeat, take, skip and batch never look at a value. So the maps before them can be put off
until after them, and then be left to the one worker whose turn a batch is.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from tfx_convoy.training import dataset_internals, function_internals, graphs
from tfx_convoy.training.inputs.tf_data import noise
from tfx_convoy.training.inputs.tf_data.iterators import layout
from tfx_convoy.training.inputs.tf_data.stages import MAPS, PYTHON, Stage, stage_of

Tensors = list[Any]
_NUMBER, _TEXT = tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.string)
_BLIND = "shuffle shuffle_and_repeat repeat take skip shard prefetch options assert_cardinality"
_BATCHES = "batch", "parallel_batch", "padded_batch"
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_HARMLESS = {"Assert", "LookupTableFindV2", "LookupTableSizeV2", "PrintV2", "ReadFile"}


@dataclass(frozen=True)
class Part:
    """`finish` makes the pipeline's element from the skeleton's. With None, they are the same."""

    skeleton: Any
    specs: list[tf.TensorSpec] | None
    """They are the skeleton's, if they are known."""
    finish: Callable[[Tensors], Tensors] | None = None
    deferred: tuple[Stage, ...] = ()
    """The stages whose work `finish` does."""


@dataclass
class Rewriter:
    threads: int
    """So many elements of one batch are mapped at a time."""
    defers_python: bool = True
    unshared: list[str] = field(default_factory=list)
    """The kinds of stage before which every worker runs the maps for all elements."""

    def part(self, variant: Any, specs: list[tf.TensorSpec] | None = None) -> Part:
        stage = stage_of(variant)
        parts, specs = [*map(self.part, stage.inputs)], stage.specs or specs
        if made := self._deferring(stage, parts):
            return made
        before = (each for part in parts for each in part.deferred)
        has_maps = any(each.kind != "tensor" and each.is_the_programs for each in before)
        name = "generator" if stage.has_op({"GeneratorDataset"}) else stage.kind
        is_costly = has_maps or name == "generator" or _does_costly_work(stage)
        if is_costly and name not in self.unshared:
            self.unshared.append(name)
        return Part(whole(variant), specs)

    def _deferring(self, stage: Stage, parts: list[Part]) -> Part | None:
        """Return None if the stage needs the values, or if there is nothing to put off."""
        if stage.kind == "tensor" and _can_travel(stage.specs):  # It may be all of the data.
            one = tf.raw_ops.RangeDataset(start=0, stop=1, step=1, **layout([_NUMBER]))
            return Part(one, [_NUMBER], lambda _: list(stage.arguments["components"]), (stage,))
        if stage.kind in MAPS:
            return self._map(stage, parts[0])
        if not (parts and all(_can_travel(each.specs) for each in parts)):
            return None
        first = parts[0]
        if stage.kind == "parse_example":
            return _then(first, stage, functools.partial(_parsed, stage.arguments))
        if not any(each.finish for each in parts):
            return None
        # A hook may change a variable while an element waits in a shuffle's buffer.
        if stage.kind.startswith("shuffle") and any(map(reads_variables, first.deferred)):
            return None
        if stage.kind in _BLIND.split():
            return replace(first, skeleton=stage.over([first.skeleton], first.specs))
        if stage.kind in _BATCHES:
            return self._batch(stage, first)
        if stage.kind == "directed_interleave":
            return _chosen(stage, [whole(stage.inputs[0])], parts[1:])
        if stage.kind == "concatenate":
            return _chosen(stage, [], parts)
        return _zipped(parts) if stage.kind == "zip" else None

    def _map(self, stage: Stage, part: Part) -> Part | None:
        function = stage.arguments["f"]
        if _is_identity(function):  # TensorFlow removes it as well.
            return part
        part = replace(part, specs=part.specs or _inputs_of(function))
        if not (_can_travel(part.specs) and _has_no_effect(stage)):
            return None
        if stage.has_op(PYTHON) and not self.defers_python:
            return None
        if stage.counter:
            return _with_keys(stage, part)
        # TensorFlow fuses a shuffle with a repeat unless something stands between them.
        apart = tf.raw_ops.TakeDataset(input_dataset=part.skeleton, count=2**62, **_of(part))
        call = functools.partial(function_internals.call_with_captures, function)
        return _then(
            replace(part, skeleton=apart),
            stage,
            lambda tensors: graphs.tensors_in(call(tensors, function.captured_inputs)),
        )

    def _batch(self, stage: Stage, part: Part) -> Part:
        """The skeleton's elements are batched, so that the later stages see whole batches."""
        if not all(each.shape.is_fully_defined() for each in part.specs or ()):
            part = _as_text(part)
        own, function = part.specs or [], _traced(part)
        threads = self.threads if is_thread_safe(part) else 1
        specs = [tf.TensorSpec([None, *each.shape], each.dtype) for each in own]
        skeleton = tf.raw_ops.BatchDatasetV2(
            input_dataset=part.skeleton,
            batch_size=stage.arguments["batch_size"],
            drop_remainder=stage.arguments["drop_remainder"],
            **layout(specs),
        )

        def finish(tensors: Tensors) -> Tensors:
            shapes = [each.shape for each in own]
            rows = tf.raw_ops.TensorSliceDataset(components=tensors, output_shapes=shapes)
            return _single(
                stage.over([_mapped(rows, function, threads)]), stage.specs or [], threads
            )

        return replace(part, skeleton=skeleton, specs=specs, finish=finish)


def whole(variant: Any) -> Any:
    """Return the pipeline itself. A part is made again only for its noise or its order."""
    stage = stage_of(variant)
    inputs = [*map(whole, stage.inputs)]
    if stage.kind in MAPS and stage.counter:
        keyed = _with_keys(stage, Part(inputs[0], _inputs_of(stage.arguments["f"])))
        function = _traced(keyed)
        return stage.over([keyed.skeleton], f=function, other_arguments=function.captured_inputs)
    is_same = all(new is old for new, old in zip(inputs, stage.inputs, strict=True))
    if is_same and stage.arguments.get("deterministic") != "false":
        return variant
    if stage.kind != "cache":
        return stage.over(inputs)
    stage.remade = stage.over(inputs) if stage.remade is None else stage.remade
    return stage.remade


def is_thread_safe(part: Part) -> bool:
    """Python functions are, if the program itself has asked for parallel calls."""
    return not any(each.kind == "map" and each.has_op(PYTHON) for each in part.deferred)


def _other_variables(function: Any) -> set[int]:
    seeds = {id(each.handle) for each in noise.seed_states(function)}
    return {id(each.handle) for each in function.variables} - seeds


def reads_variables(stage: Stage) -> bool:
    return stage.has_op(_READS) and any(map(_other_variables, stage.functions))


def _has_no_effect(stage: Stage) -> bool:
    """Whether a Python function has one is found out when it runs."""
    function = stage.arguments["f"]
    ops = [op for op in noise.ops_in(function.graph) if op.op_def.is_stateful]
    kinds = {op.type for op in ops if not function_internals.called_graphs(op)}
    kinds -= _READS | _HARMLESS | PYTHON
    if stage.counter:
        kinds -= noise.DRAWS
        written = graphs.handles_written(function.graph, function.graph.get_operations())
        kinds -= set() if written & _other_variables(function) else {"AssignVariableOp"}
    return not kinds


def _does_costly_work(stage: Stage) -> bool:
    if stage.kind in MAPS or stage.kind == "map_and_batch":
        return stage.is_the_programs and stage_of(stage.inputs[0]).kind != "tensor"
    return stage.has_op({"MapDataset", "ParallelMapDatasetV2"})


def _inputs_of(function: Any) -> list[tf.TensorSpec]:
    given = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    return [tf.TensorSpec(each.shape, each.dtype) for each in given]


def _of(part: Part) -> dict[str, Any]:
    return layout(part.specs or [])


def _can_travel(specs: list[tf.TensorSpec] | None) -> bool:
    """A variant may be a dataset, such as a window, which must be read in its turn."""
    return specs is not None and all(x.dtype not in (tf.variant, tf.resource) for x in specs)


def _is_identity(function: Any) -> bool:
    ends = [each.op for each in function.outputs]
    sources = [op.inputs[0].name if op.type == "Identity" else op.name for op in ends]
    is_bare = len(function.graph.get_operations()) == len(function.inputs) + len(ends)
    return is_bare and sources == [each.name for each in function.inputs]


def _finished(part: Part, tensors: Tensors) -> Tensors:
    return part.finish(tensors) if part.finish else tensors


def _then(part: Part, stage: Stage, work: Callable[[Tensors], Tensors]) -> Part:
    return replace(
        part, finish=lambda x: work(_finished(part, x)), deferred=(*part.deferred, stage)
    )


def _traced(part: Part) -> Any:
    return graphs.trace(lambda *tensors: _finished(part, [*tensors]), *part.specs or ())


def _parsed(given: dict[str, Any], tensors: Tensors) -> Tensors:
    """Do to one element what the dataset with these arguments does."""
    keys = {name: given.get(name) or [] for name in ("sparse_keys", "dense_keys", "ragged_keys")}
    kinds = (
        "sparse_types",
        "ragged_value_types",
        "ragged_split_types",
        "dense_shapes",
        "dense_defaults",
    )
    found = tf.raw_ops.ParseExampleV2(
        serialized=tensors[0],
        names=[],
        num_sparse=len(keys["sparse_keys"]),
        **{name: tf.constant(some, tf.string) for name, some in keys.items()},
        **{name: given.get(name) or [] for name in kinds},
    )
    values = [*map(tf.SparseTensor, *found[:3]), *found[3]]
    values += map(functools.partial(tf.RaggedTensor.from_row_splits, validate=False), *found[4:])
    return dataset_internals.flat(dict(zip(itertools.chain(*keys.values()), values, strict=True)))


def _single(variant: Any, specs: list[tf.TensorSpec], threads: int) -> Tensors:
    """It has threads of its own, since a step keeps TensorFlow's busy."""
    own = tf.raw_ops.PrivateThreadPoolDataset(
        input_dataset=variant, num_threads=threads, **layout(specs)
    )
    return list(tf.raw_ops.DatasetToSingleElement(dataset=own, **layout(specs)))


def _mapped(variant: Any, function: Any, threads: int = 1) -> Any:
    given = {"input_dataset": variant, "f": function, "other_arguments": function.captured_inputs}
    given |= {"preserve_cardinality": True, **layout(function.outputs)}
    given["use_inter_op_parallelism"] = has_control_flow(function)
    if threads == 1:
        return tf.raw_ops.MapDataset(**given)
    return tf.raw_ops.ParallelMapDatasetV2(
        **given, num_parallel_calls=threads, deterministic="true"
    )


def has_control_flow(function: Any) -> bool:
    """Without any, TensorFlow can run it on the calling thread, and so beside a step."""
    return any(op.type.endswith(("If", "Case", "While")) for op in noise.ops_in(function.graph))


def _zipped(parts: list[Part]) -> Part:
    specs = [spec for each in parts for spec in each.specs or ()]
    ends = [0, *itertools.accumulate(len(each.specs or ()) for each in parts)]

    def finish(tensors: Tensors) -> Tensors:
        own = (tensors[start:stop] for start, stop in itertools.pairwise(ends))
        return [tensor for made in map(_finished, parts, own) for tensor in made]

    variants = [each.skeleton for each in parts]
    skeleton = tf.raw_ops.ZipDataset(input_datasets=variants, **layout(specs))
    return Part(skeleton, specs, finish, sum((each.deferred for each in parts), ()))


def _with_keys(stage: Stage, part: Part) -> Part:
    """Each element gets the key of its noise, which differs from pass to pass."""
    assert stage.counter
    keys = tf.raw_ops.RandomDatasetV2(
        seed=0,
        seed2=1,
        seed_generator=stage.counter.handle,
        rerandomize_each_iteration=True,
        **layout([_NUMBER]),
    )
    both = _zipped([part, Part(keys, [_NUMBER])])
    function = stage.arguments["f"]
    return _then(both, stage, lambda x: noise.keyed(function, stage.number, x[-1], x[:-1]))


def _as_text(part: Part, *labels: int) -> Part:
    """Turn each of the skeleton's elements into one string, after any labels."""
    specs = part.specs or []

    def pack(*tensors: Any) -> Tensors:
        text = tf.io.serialize_tensor([*map(tf.io.serialize_tensor, tensors)])
        return [*(tf.constant(each, tf.int64) for each in labels), text]

    def unpack(tensors: Tensors) -> Tensors:
        texts = tf.unstack(tf.io.parse_tensor(tensors[-1], tf.string), len(specs))
        pairs = zip(texts, specs, strict=True)
        own = [tf.ensure_shape(tf.io.parse_tensor(text, x.dtype), x.shape) for text, x in pairs]
        return _finished(part, own)

    packed = [*[_NUMBER] * len(labels), _TEXT]
    skeleton = _mapped(part.skeleton, graphs.trace(pack, *specs))
    return replace(part, skeleton=skeleton, specs=packed, finish=unpack)


def _chosen(stage: Stage, choosers: list[Any], parts: list[Part]) -> Part:
    """Each element says which of the inputs it has come from."""
    parts = [_as_text(part, number) for number, part in enumerate(parts)]

    def finish(tensors: Tensors) -> Tensors:
        branches = [functools.partial(_finished, each, tensors) for each in parts]
        return list(tf.nest.flatten(tf.switch_case(tf.cast(tensors[0], tf.int32), branches)))

    skeleton = stage.over([*choosers, *(each.skeleton for each in parts)], parts[0].specs)
    return Part(skeleton, parts[0].specs, finish, sum((each.deferred for each in parts), ()))
