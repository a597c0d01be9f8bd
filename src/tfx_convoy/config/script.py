"""A Python script that `launch` runs, with the settings that it needs before its imports."""

import ast
import os
import re
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import Field

from tfx_convoy.config import secrecy
from tfx_convoy.config.module_sources import ModuleSources
from tfx_convoy.documents import Settings
from tfx_convoy.errors import InputError, require_utf8

READ_ON_IMPORT = ("KERAS_BACKEND", "TF_USE_LEGACY_KERAS")


class Script(Settings):
    arguments: list[str] = Field(default_factory=list)
    working_dir: str
    seed: Annotated[int, Field(ge=0, lt=2**32, strict=True)] = 0
    environment: dict[str, str] = Field(default_factory=dict)
    """They are those variables that choose which Keras it gets.

    No other is taken from the shell.
    """

    @classmethod
    def of(cls, sources: ModuleSources, arguments: list[str], seed: int) -> Self:
        require_utf8("the working directory", os.getcwd())
        for argument in arguments:
            require_utf8("the argument", argument)
        settings = dict(os.environ) | literal_settings(sources, os.environ)
        environment = {name: settings[name] for name in READ_ON_IMPORT if name in settings}
        if (backend := environment.get("KERAS_BACKEND") or "jax") not in ("tensorflow", "jax"):
            raise InputError(
                f"KERAS_BACKEND is {backend}, but launch shares out fit on TensorFlow and JAX "
                "only; set it to one of those"
            )
        return cls(arguments=arguments, working_dir=os.getcwd(), seed=seed, environment=environment)

    @property
    def is_on_jax(self) -> bool:
        return self.environment.get("KERAS_BACKEND") == "jax"

    @property
    def fixed_values(self) -> dict[str, object]:
        """Return what cannot change when a run resumes."""
        arguments = secrecy.without_secrets(self.arguments)
        return self.model_dump(exclude={"working_dir"}) | {"arguments": arguments}

    def resolved_arguments(self) -> list[str]:
        """Fill in the value of each variable that they refer to."""

        def value(reference: re.Match[str]) -> str:
            if reference[1] not in os.environ:
                raise InputError(
                    f"an argument has {reference[0]}, but the worker has no such variable; "
                    "export it, or on a cluster name it in secret_env"
                )
            return os.environ[reference[1]]

        return [secrecy.REFERENCE.sub(value, argument) for argument in self.arguments]


def literal_settings(sources: ModuleSources, inherited: Mapping[str, str]) -> dict[str, str]:
    """Find what a script sets before its imports, since a worker makes those earlier."""
    found = {}
    for statement in ast.parse(sources.files[sources.main]).body:
        match statement:
            case ast.Assign(
                [ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str(value))
            ) if ast.unparse(owner).endswith("environ"):
                found[name] = value
            case ast.Expr(
                ast.Call(method, [ast.Constant(str(name)), ast.Constant(str(value))])
            ) if ast.unparse(method).endswith("environ.setdefault"):
                found.setdefault(name, inherited.get(name, value))
    return found
