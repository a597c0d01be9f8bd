"""What the component hands to its executor, beyond the stock Trainer's parameters."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from tfx_convoy.config.clusters import AnyCluster
from tfx_convoy.config.options import (
    Checkpoints,
    Count,
    Diagnostics,
    Distribution,
    Name,
    Packing,
    Recipe,
    Recovery,
)
from tfx_convoy.documents import Document, Settings, unchanged
from tfx_convoy.errors import InputError

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class RunStorage(Settings):
    """Where run directories live. No folder that TFX provides survives a retry."""

    root: Name | None = None
    """By default it is `runs`, beside the Trainer's outputs in the pipeline root."""
    after_success: Literal["delete", "keep"] = "delete"


class TrainerOptions(Settings, Document):
    # 2 has the packing options, 3 the sliced update and fixed hyperparameters, and 4 secret_env.
    migrations = (unchanged, unchanged, unchanged)

    recipe: dict[str, Any]
    """Recipe's settings. Whether they are needed is known only once the module is."""
    legacy_keras: bool | None = None
    epochs: Count | None = None
    distribution: Distribution = Distribution()
    checkpoints: Checkpoints = Checkpoints()
    recovery: Recovery = Recovery()
    run_storage: RunStorage = RunStorage()
    diagnostics: Diagnostics = Diagnostics()
    packing: Packing = Packing()
    launcher: AnyCluster | None = None

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> "TrainerOptions":
        known = keywords()
        if unknown := arguments.keys() - known:
            raise InputError(f"the Trainer has no argument {min(unknown)}; see docs/options.md")
        given = {name: arguments.get(name, each.default) for name, each in known.items()}
        recipe = {name: given.pop(name) for name in _RECIPE_ARGUMENTS}
        return cls(recipe=recipe, **{k: v for k, v in given.items() if v is not None})


_STOCK_ARGUMENTS = ("custom_config", "hyperparameters")
_RECIPE_ARGUMENTS = [name for name in Recipe.model_fields if name not in _STOCK_ARGUMENTS]


def keywords() -> dict[str, inspect.Parameter]:
    """Derive the Trainer's arguments from the fields of `Recipe` and `TrainerOptions`."""
    fields = {name: Recipe.model_fields[name] for name in _RECIPE_ARGUMENTS}
    fields |= TrainerOptions.model_fields
    del fields["recipe"], fields["format_version"]
    return {
        name: inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None
            if each.is_required() or isinstance(each.default, Settings)
            else each.default,
            annotation=each.annotation,
        )
        for name, each in fields.items()
    }


def listing_keywords(*, but: tuple[str, ...] = ()) -> Callable[[FunctionT], FunctionT]:
    """Have `help` and `inspect` show those arguments in place of a function's `**options`."""

    def decorate(function: FunctionT) -> FunctionT:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        more = (p for name, p in keywords().items() if name not in (*signature.parameters, *but))
        function.__signature__ = signature.replace(parameters=[*own, *more])  # type: ignore[attr-defined]
        return function

    return decorate
