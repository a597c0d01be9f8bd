"""What Kubeflow Pipelines and Vertex AI Pipelines are asked alike."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import yaml

from tfx_convoy.config.deployment import DESCRIPTION, Target
from tfx_convoy.errors import InputError

ParameterValue = str | int | float

_CONVERSIONS: dict[str, type[ParameterValue]] = {"NUMBER_INTEGER": int, "NUMBER_DOUBLE": float}
_CRON_RANGES = {
    "minute": (0, 59),
    "hour": (0, 23),
    "day": (1, 31),
    "month": (1, 12),
    "weekday": (0, 6),
}
_CRON_FIELD = re.compile(r"(\*|\w+(-\w+)?)(/[1-9]\d*)?(,(\*|\w+(-\w+)?)(/[1-9]\d*)?)*")


class Request(NamedTuple):
    """One run of a compiled pipeline."""

    file: Path
    spec: dict[str, Any]
    parameters: dict[str, ParameterValue]
    service_account: str | None

    @property
    def name(self) -> str:
        return str(self.spec["pipelineInfo"]["name"])


class Schedule(NamedTuple):
    id: str
    name: str
    cron: str
    is_paused: bool


class Orchestrator(Protocol):
    target: Target

    def submit(self, request: Request) -> str:
        """Return where the run can be watched."""

    def schedules(self) -> list[Schedule]: ...

    def apply(self, request: Request, name: str, cron: str, old: Schedule | None) -> None:
        """No run starts while an earlier one is under way. A paused schedule stays paused."""

    def set_paused(self, schedule: Schedule, is_paused: bool) -> None: ...

    def delete(self, schedule: Schedule) -> None: ...


def read_request(
    file: Path, target: Target, given: Mapping[str, str], service_account: str | None
) -> Request:
    try:
        spec = next(yaml.safe_load_all(file.read_bytes()))
        description = spec["pipelineInfo"].get("description")
        known = spec["root"].get("inputDefinitions", {}).get("parameters", {})
    except (OSError, yaml.YAMLError, StopIteration, TypeError, KeyError):
        raise InputError(
            f"{file} is not a compiled pipeline; make one with tfx-convoy compile"
        ) from None
    if description != DESCRIPTION.format(target):
        raise InputError(f"{file} was not compiled for {target}; compile it with --target {target}")
    if unknown := given.keys() - known.keys():
        raise InputError(
            f"{file} has no parameter {min(unknown)}; it has: {', '.join(known) or 'none'}"
        )
    parameters = {}
    for name, form in known.items():
        try:
            value = given[name] if name in given else form["defaultValue"]
            parameters[name] = _CONVERSIONS.get(form["parameterType"], str)(value)
        except KeyError:
            raise InputError(
                f"the parameter {name} has no default; give --param {name}=…"
            ) from None
        except ValueError:
            raise InputError(
                f"the parameter {name} is {value!r}; give a number of its kind"
            ) from None
    return Request(file, spec, parameters, service_account)


def checked_cron(text: str) -> str:
    fields = text.split()
    if len(fields) != len(_CRON_RANGES) or not all(map(_CRON_FIELD.fullmatch, fields)):
        raise InputError(
            f"--cron is {text!r}; give five fields, as in '30 2 * * *' for 02:30 each day"
        )
    for field, (name, (least, most)) in zip(fields, _CRON_RANGES.items(), strict=True):
        if any(not least <= int(n) <= most for n in re.findall(r"(?<![/\d])\d+", field)):
            raise InputError(f"the {name} in --cron is {field}; it runs from {least} to {most}")
    return " ".join(fields)


def named(schedules: list[Schedule], name: str) -> Schedule | None:
    found = [schedule for schedule in schedules if schedule.name == name]
    if len(found) > 1:
        ids = ", ".join(schedule.id for schedule in found)
        raise InputError(
            f"several schedules are named {name} ({ids}); delete all but one by its id"
        )
    return found[0] if found else None
