"""What a rule is given, and what it gives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfx_convoy.training.step.partition.folding import UNKNOWN
from tfx_convoy.training.step.partition.placements import REPLICATED, Placement, Shape, Split
from tfx_convoy.training.step.partition.plan import Value, static_shape


class Way(NamedTuple):
    """On inputs with these placements, the op gives outputs with those. The rest are replicated."""

    inputs: Sequence[Placement]
    outputs: Sequence[Placement]
    run: Callable[..., Any] | None = None
    """Takes the op's place, if a replica cannot run it as it is."""
    finish: Callable[[Any], Any] | None = None
    """Makes the output from the all-reduced result of `run`."""


@dataclass
class Op:
    traced: Any
    inputs: list[Value]
    batch_size: int
    passes: int
    """Those of the split for which a way is wanted."""

    def on(self, axis: int) -> Split:
        return Split(axis, self.passes)

    def attribute(self, name: str) -> Any:
        return self.traced.get_attr(name)

    @property
    def output(self) -> Shape:
        return static_shape(self.traced.outputs[0]) or ()

    def all_outputs(self, placement: Placement) -> list[Placement]:
        return [placement] * len(self.traced.outputs)

    def entries(self, place: int) -> list[int]:
        """List what is known of an input's entries. The list is empty if even its length is not."""
        value = self.inputs[place]
        if value.known is not None:
            return list(value.known.ravel().tolist())
        return [UNKNOWN] * (value.dims[0] or 0) if value.rank == 1 else []

    def axes(self, place: int, rank: int) -> list[int] | None:
        """Read an input as axes of a tensor of that rank, unless it is left to the run."""
        axes = self.inputs[place].constant
        return None if axes is None or not rank else [n % rank for n in axes.ravel().tolist()]

    def broadcast(self, value: Value, axis: int, rank: int) -> Placement:
        """Place an input that is broadcast to a result of that rank, split along `axis`."""
        own = axis - rank + value.rank
        return REPLICATED if own < 0 or value.dims[own] == 1 else self.on(own)


Rule = Callable[[Op], Iterable[Way]]
RULES: dict[str, Rule] = {}


def rule_for(types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(types.split(), rule))
        return rule

    return register
