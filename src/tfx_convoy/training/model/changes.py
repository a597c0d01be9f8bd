"""A callback's change to what the step is, such as a new `trainable` flag or a `compile`.

Once the chief has made one, each other worker makes it too, and so does any after a restart.
"""

import collections
from types import ModuleType
from typing import Any, TypedDict

import keras

from tfx_convoy.training import keras_internals


class Replay(TypedDict):
    """The call that made a change which cannot be sent as data."""

    callback: int
    hook: str
    arguments: list[Any]
    attributes: dict[str, Any]
    """The callback's, before that call."""


class Change(TypedDict):
    trainable: list[bool]
    replay: Replay | None


def _switches(model: keras.Model) -> list[Any]:
    """A layer before its weights and the layers inside it, since it sets theirs too."""
    return [*keras_internals.layers_of(model), *(model.weights if model.built else ())]


def trainable_flags(model: keras.Model) -> list[bool]:
    return [bool(each.trainable) for each in _switches(model)]


def set_trainable_flags(model: keras.Model, flags: list[bool]) -> None:
    for _ in range(2):  # a shared layer may be listed before one that holds it
        for each, flag in zip(_switches(model), flags, strict=False):  # it may have been unbuilt
            if each.trainable != flag:
                each.trainable = flag


def compilations(model: keras.Model) -> list[Any]:
    kind = keras_internals.library_of(model).Model
    models = (each for each in keras_internals.layers_of(model) if isinstance(each, kind))
    return [part for each in models for part in keras_internals.compilation_of(each)]


def python_settings(model: keras.Model, module: ModuleType) -> list[Any]:
    """The plain values that a trace would take for constants."""
    return [(name, repr(value)) for name, value in python_values(model, [module])]


def python_values(model: keras.Model, others: list[Any]) -> list[tuple[str, Any]]:
    owners = [*keras_internals.layers_of(model), *keras.tree.flatten(model.loss), model.optimizer]
    return [
        (name, value)
        for owner in [*owners, *others]
        for name, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, int | float | str) and name[0] != "_" and name != "stop_training"
    ]


def refit_optimizer(model: keras.Model) -> None:
    """Have it train the weights that are trainable now, with what it has learned of them."""
    old, weights = model.optimizer, model.trainable_weights
    if not (isinstance(old, keras.Optimizer) and old.built):
        return
    inner = getattr(old, "inner_optimizer", old)
    known = getattr(inner, "optimizers", [inner])
    known = [v for each in known if each.built for v in keras_internals.variables_known_to(each)]
    if {*map(id, known)} == {*map(id, weights)}:
        return
    new = type(old).from_config(old.get_config())
    keras_internals.copy_weight_decay_exclusions(inner, getattr(new, "inner_optimizer", new))
    new.build(weights)
    learned = collections.defaultdict(list)
    for variable in old.variables:
        learned[variable.name, variable.shape].append(variable)
    for variable in new.variables:
        if same := learned[variable.name, variable.shape]:
            variable.assign(same.pop(0))
    keras_internals.replace_optimizer(model, new)
