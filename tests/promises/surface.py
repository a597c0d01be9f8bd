"""What programs can depend on, as lines of text. A release may add lines, and never lose one."""

import importlib
import inspect
import re

import pydantic
import typer.main

from tfx_convoy import errors
from tfx_convoy.cli.main import app
from tfx_convoy.config.jobs import field_flags

PACKAGES = ["tfx_convoy", "tfx_convoy.components", "tfx_convoy.pipelines"]


def surface():
    lines = {*_commands("tfx-convoy", typer.main.get_command(app)), *_names()}
    lines |= {f"argument train.{flag.name}" for flag in field_flags()}
    for error in (errors.ConvoyError, errors.InputError):
        lines.add(f"error tfx_convoy.errors.{error.__name__}: status {error.exit_code}")
    return sorted(lines)


def _commands(name, command):
    yield f"command {name}"
    positions = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        spellings = [*each.opts, *each.secondary_opts]
        for flag in [f"#{positions.index(each)}"] if each in positions else spellings:
            yield f"flag {name} {flag}: {'switch' if getattr(each, 'is_flag', False) else 'value'}"
            if each.multiple:
                yield f"flag {name} {flag}: list"
            choices = _choices(each.type_descriptor.annotation)
            yield from (f"flag {name} {flag}: takes {choice}" for choice in choices)
            if each.required:
                yield f"required: flag {name} {flag}"
            elif each.default is not None:
                yield f"flag {name} {flag}: default {each.default}"
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {inner}", subcommand)


def _names():
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value = getattr(package, name)
            yield f"name {package.__name__}.{name}"
            if isinstance(value, type) and issubclass(value, pydantic.BaseModel):
                yield from _fields(name, value)
            else:
                yield from _arguments(name, value)
            if spec := getattr(value, "SPEC_CLASS", None):
                for side in ("INPUTS", "OUTPUTS", "PARAMETERS"):
                    yield from (f"{side.lower()} {name}.{key}" for key in getattr(spec, side))
                yield f"executor {name}: {value.EXECUTOR_SPEC.class_path}"
                driver = value.DRIVER_CLASS
                yield f"driver {name}: {driver.__module__}.{driver.__name__}"


def _fields(name, model):
    for key, field in model.model_fields.items():
        yield f"argument {name}.{key}"
        if field.is_required():
            yield f"required: argument {name}.{key}"
        elif key != "python":  # Slurm's is this interpreter
            default = field.get_default(call_default_factory=True)
            if not isinstance(default, pydantic.BaseModel):
                yield f"argument {name}.{key}: default {default!r}"
        yield from (f"argument {name}.{key}: takes {each}" for each in _choices(field.annotation))


def _choices(annotation):
    lists = re.findall(r"Literal\[(.*?)\]", str(annotation))
    return [choice for some in lists for choice in some.split(", ")]


def _arguments(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        yield f"argument {name}.{each.name}"
        if each.kind == each.POSITIONAL_OR_KEYWORD:
            yield f"argument {name}.{each.name}: position {place}"
        if each.default is each.empty:
            yield f"required: argument {name}.{each.name}"
        else:
            yield f"argument {name}.{each.name}: default {each.default!r}"
