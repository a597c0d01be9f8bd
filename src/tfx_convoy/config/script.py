"""A Python script that `launch` runs, and what can be told of a program from its text."""

import ast
import os
from typing import Annotated, Any, Self

from pydantic import Field

from tfx_convoy.config.module_sources import ModuleSources
from tfx_convoy.documents import Settings
from tfx_convoy.errors import InputError

_OWN_DISTRIBUTION = {
    "ParameterServerStrategy",
    "TPUStrategy",
    "distribute_datasets_from_function",
    "experimental_distribute_dataset",
    "experimental_distribute_datasets_from_function",
    "experimental_distribute_values_from_function",
}
_READ_ON_IMPORT = ("KERAS_BACKEND", "TF_USE_LEGACY_KERAS")


class Script(Settings):
    arguments: list[str] = Field(default_factory=list)
    working_dir: str
    seed: Annotated[int, Field(ge=0, lt=2**32, strict=True)] = 0
    environment: dict[str, str] = Field(default_factory=dict)
    """What it sets before its imports, which a worker has made before the script starts."""

    @classmethod
    def of(cls, sources: ModuleSources, arguments: list[str], seed: int) -> Self:
        inherited = {name: os.environ[name] for name in _READ_ON_IMPORT if name in os.environ}
        environment = inherited | _settings_in(ast.parse(sources.files[sources.main]), inherited)
        if (backend := environment.get("KERAS_BACKEND") or "tensorflow") != "tensorflow":
            raise InputError(
                f"KERAS_BACKEND is {backend}, but launch shares out fit on TensorFlow only; "
                "set it to tensorflow, or write a model module for --strategy keras-distribution"
            )
        return cls(arguments=arguments, working_dir=os.getcwd(), seed=seed, environment=environment)

    @property
    def fixed_values(self) -> dict[str, Any]:
        """What cannot change when a run resumes."""
        return self.model_dump(exclude={"working_dir"})


def _settings_in(script: ast.Module, inherited: dict[str, str]) -> dict[str, str]:
    found = {}
    for statement in script.body:
        match statement:
            case ast.Assign(
                [ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str(value))
            ) if ast.unparse(owner).endswith("environ"):
                found[name] = value
            case ast.Expr(
                ast.Call(method, [ast.Constant(str(name)), ast.Constant(str(value))])
            ) if ast.unparse(method).endswith("environ.setdefault"):
                found[name] = inherited.get(name, os.environ.get(name, value))
    return found


def joins_its_workers(sources: ModuleSources) -> bool:
    return any("MultiWorkerMirroredStrategy" in text for text in sources.code().values())


def distributes_itself(sources: ModuleSources) -> bool:
    """Whether it needs a real strategy, since it does more with one than build a model for fit."""
    nodes = (node for text in sources.files.values() for node in ast.walk(ast.parse(text)))
    uses = [node for node in nodes if isinstance(node, ast.Attribute)]
    names = {node.attr for node in uses}
    runs = any(n.attr == "run" and "strat" in ast.unparse(n.value).lower() for n in uses)
    has_own_shares = joins_its_workers(sources) and ("shard" in names or "fit" not in names)
    return runs or has_own_shares or bool(names & _OWN_DISTRIBUTION)
