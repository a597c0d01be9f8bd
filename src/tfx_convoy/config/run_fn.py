"""Recognizes a stock TFX module, and holds what its `run_fn` is told."""

import ast
import symtable
from typing import Any

from pydantic import Field, JsonValue

from tfx_convoy.config.module_sources import ModuleSources
from tfx_convoy.config.options import Recipe
from tfx_convoy.documents import Settings
from tfx_convoy.errors import InputError

MIGRATION_PAGE = "docs/migration.md"
_ASK_FOR_MODEL_FN = ("label_key", "global_batch_size")
_ESTIMATOR_NAMES = {"tf.estimator", "tf.compat.v1.estimator", "tensorflow.estimator"}


class RunFn(Settings):
    """All of FnArgs that the rest of the job does not hold."""

    name: str = "run_fn"
    legacy_keras: bool = True
    """It tells whether `tf.keras` is Keras 2, as it is under the stock Trainer."""
    custom_config: str = "null"
    """It is encoded as TFX does it, which covers protos too."""
    hyperparameters: dict[str, JsonValue] | None = None
    patterns: dict[str, list[str]] = Field(default_factory=dict)
    """They are listed by split. Without them, run_fn gets the files' own names."""
    examples_properties: list[dict[str, str | int]] = Field(default_factory=list)
    """Each Examples artifact has these custom properties, which say how to read it."""
    num_examples: dict[str, int] | None = None
    seed: int = 0
    unused_settings: list[str] = Field(default_factory=list)

    @property
    def fixed_values(self) -> dict[str, object]:
        """Return what cannot change when a run resumes."""
        names = {"name", "legacy_keras", "custom_config", "hyperparameters"}
        # Run directories are named after these values, so a setting at its default stays out.
        return self.model_dump(include=names | ({"seed"} if self.seed else set()))


def recipe_for(
    module: ModuleSources, settings: dict[str, Any], legacy_keras: bool | None
) -> Recipe | None:
    """Return None if the module's `run_fn` trains. `settings` are Recipe's, and None if not given.

    A module that has both functions is trained through `model_fn` given a label and a batch size.
    """
    names = top_level_names(module)
    if _uses_estimator(module) or ("trainer_fn" in names and not {"run_fn", "model_fn"} & names):
        raise InputError(
            f"{module.folder}/{module.main} is written for tf.estimator, which TensorFlow no "
            f"longer has; see 'From Estimator' in tfx-convoy's {MIGRATION_PAGE}"
        )
    missing = [name for name in _ASK_FOR_MODEL_FN if settings.get(name) is None]
    maybe_imported = "*" in names and missing and "model_fn" not in names
    if maybe_imported or ("run_fn" in names and (missing or "model_fn" not in names)):
        return None
    if "global_batch_size" in missing:
        raise InputError(
            f"{module.folder}/{module.main} has no run_fn, so it needs "
            "global_batch_size (--global-batch-size)"
        )
    if legacy_keras:
        raise InputError(
            "legacy_keras is for run_fn modules, and model_fn must return a Keras 3 model; "
            f"see {MIGRATION_PAGE}"
        )
    return Recipe(**settings)


def changed_settings(settings: dict[str, Any]) -> list[str]:
    """List those that only `model_fn` training acts on."""
    fields = Recipe.model_fields
    return [
        name
        for name, value in settings.items()
        if name not in RunFn.model_fields and value not in (None, fields[name].default)
    ]


def top_level_names(module: ModuleSources) -> set[str]:
    text = module.files[module.main]
    symbols = symtable.symtable(text, module.main, "exec").get_symbols()
    names = {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}
    aliases = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.alias))
    return names | {alias.name for alias in aliases if alias.name == "*"}


def _uses_estimator(module: ModuleSources) -> bool:
    for node in ast.walk(ast.parse(module.files[module.main])):
        match node:
            case ast.Attribute(attr="estimator") if ast.unparse(node) in _ESTIMATOR_NAMES:
                return True
            case ast.ImportFrom(module="tensorflow") if "estimator" in [a.name for a in node.names]:
                return True
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                if name.partition(".")[0] == "tensorflow_estimator":
                    return True
    return False
