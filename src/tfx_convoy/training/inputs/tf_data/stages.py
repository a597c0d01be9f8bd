"""Records how a program makes each of its datasets, so that a pipeline can be made again."""

import contextlib
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tfx_convoy.training import dataset_internals
from tfx_convoy.training.inputs.tf_data import noise
from tfx_convoy.training.inputs.tf_data.iterators import SeedCounter, State, layout

MAPS = "map", "parallel_map"
PYTHON = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}
_INPUTS = (
    "input_dataset",
    "another_dataset",
    "input_datasets",
    "selector_input_dataset",
    "data_input_datasets",
)
_ATTRIBUTE = "tfx_convoy_stage"


@dataclass(eq=False)
class Stage:
    """One op of a pipeline. Its kind is the op's name, such as "padded_batch"."""

    kind: str
    op: Callable[..., Any] | None
    arguments: dict[str, Any]
    is_the_programs: bool = False
    """Whether it was made outside a fit, and so not by Keras."""
    counter: SeedCounter | None = None
    number: int = 0
    """It tells a map's noise from that of any other map."""
    remade: Any = field(default=None, repr=False)
    """A cache that has been made again is kept, so that it is filled only once."""

    @property
    def inputs(self) -> list[Any]:
        return [*tf.nest.flatten([self.arguments[key] for key in _INPUTS if key in self.arguments])]

    @property
    def specs(self) -> list[tf.TensorSpec] | None:
        if "output_shapes" not in self.arguments:
            return None
        types = self.arguments.get("output_types")
        given = self.arguments.get("components") or self.arguments.get("padding_values")
        types = types or [each.dtype for each in given or ()]
        return [*map(tf.TensorSpec, self.arguments["output_shapes"], types)] or None

    @property
    def constants(self) -> list[Any]:
        """List the tensors that it reads its elements, or the names of its files, from."""
        given = tf.nest.flatten([self.arguments.get(key) for key in ("components", "filenames")])
        return [each for each in given if isinstance(each, tf.Tensor)]

    @property
    def functions(self) -> list[Any]:
        kind = tf.types.experimental.ConcreteFunction
        return [each for each in self.arguments.values() if isinstance(each, kind)]

    def has_op(self, kinds: Collection[str]) -> bool:
        return any(op.type in kinds for each in self.functions for op in noise.ops_in(each.graph))

    def over(self, inputs: list[Any], specs: list[tf.TensorSpec] | None = None, **new: Any) -> Any:
        """Make the same op on other inputs. Its order then never depends on timing."""
        assert self.op
        rest, arguments = iter(inputs), self.arguments | new
        for key in (key for key in _INPUTS if key in arguments):
            arguments[key] = tf.nest.map_structure(lambda _: next(rest), arguments[key])
        if specs:
            arguments |= {key: value for key, value in layout(specs).items() if key in arguments}
        if "deterministic" in arguments:
            arguments["deterministic"] = "true"
        return self.op(**arguments)


def stage_of(variant: Any) -> Stage:
    """A dataset that a `tf.function` has made is of an unknown kind."""
    return getattr(variant, _ATTRIBUTE, None) or Stage("unknown", None, {})


def stages_in(variant: Any) -> list[Stage]:
    """List each once, a stage before those that it reads."""
    found = [stage_of(variant)]
    for stage in found:
        found += [each for each in dict.fromkeys(map(stage_of, stage.inputs)) if each not in found]
    return found


class Recorder:
    def __init__(self, seed: int, cores: int, cache_file: Callable[[str], str] = str) -> None:
        """`cores` are a plain run's, and `cache_file` names this worker's copy of a cache."""
        self._cores = cores
        self.is_in_fit = False
        """What is made inside a fit is not made again after a restart, and so gets no number."""
        self._seed, self._cache_file, self._numbers = seed, cache_file, itertools.count(1)
        self._counters = weakref.WeakValueDictionary[int, SeedCounter]()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with dataset_internals.datasets_made_by(self._record):
            yield

    def counts(self) -> dict[int, State]:
        return {number: counter.get() for number, counter in list(self._counters.items())}

    def set_counts(self, counts: dict[int, State]) -> None:
        for number in counts.keys() & self._counters.keys():
            self._counters[number].set(counts[number])

    def _record(self, kind: str, op: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        if "cycle_length" in arguments:
            arguments |= _with_fixed_cycle(arguments, self._cores)
        if not tf.executing_eagerly():
            return op(**arguments)
        stage = Stage(kind, op, arguments, is_the_programs=not self.is_in_fit)
        draws_again = ("reshuffle_each_iteration", "rerandomize_each_iteration")
        is_main = threading.current_thread() is threading.main_thread()
        if "seed_generator" in arguments and any(map(arguments.get, draws_again)):
            stage.counter = SeedCounter(arguments["seed"], arguments["seed2"])
            arguments["seed_generator"] = stage.counter.handle
        elif kind in MAPS and not self.is_in_fit and noise.is_drawn_in(arguments["f"]):
            stage.counter = SeedCounter(self._seed, 1)
        elif kind == "cache" and (name := os.fsdecode(arguments["filename"].numpy())):
            arguments["filename"] = tf.constant(self._cache_file(name))
        if stage.counter and is_main and not self.is_in_fit:
            stage.number = next(self._numbers)
            self._counters[stage.number] = stage.counter
        variant = op(**arguments)
        setattr(variant, _ATTRIBUTE, stage)
        return variant


def _with_fixed_cycle(arguments: dict[str, Any], cores: int) -> dict[str, int]:
    """TensorFlow would take its length from this worker's own cores, which changes the order."""
    if tf.get_static_value(arguments["cycle_length"]) != tf.data.AUTOTUNE:
        return {}
    if "num_parallel_calls" not in arguments:
        return {"cycle_length": cores}
    if (calls := tf.get_static_value(arguments["num_parallel_calls"])) in (None, tf.data.AUTOTUNE):
        return {"cycle_length": math.ceil(cores / 3)}
    return dict.fromkeys(("cycle_length", "num_parallel_calls"), min(int(calls), cores))
