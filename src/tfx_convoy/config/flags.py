"""Says how an option is written on the command line, where its field does not."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfx_convoy.errors import InputError


@dataclass(frozen=True)
class Flag:
    """An annotation of a field. By default the flag has the field's name, type and default."""

    name: str | None = None
    metavar: str | None = None
    parse: Callable[[str, Any], Any] | None = None
    """It turns the flag and its text into the field's value."""
    repeatable: bool = False
    """`parse` then gets a list of texts."""
    default_text: str | None = None
    shows_default: bool = True
    """If not, a flag that is left out can be told from one that names the default."""


def parse_axes(flag: str, text: str) -> dict[str, int]:
    axes = [re.fullmatch(r"\s*(\w+)\s*=\s*(\d+)\s*", part) for part in text.split(",")]
    sizes = {axis[1]: int(axis[2]) for axis in axes if axis}
    if len(sizes) < len(axes):
        raise InputError(f"{flag} is {text!r}; name each axis once, as in batch=2,model=2")
    return sizes


def parse_step_range(flag: str, text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*(\d+)\s*(?:[-,:]\s*(\d+)\s*)?", text)):
        raise InputError(f"{flag} is {text!r}; give the first and the last step, as in 100-110")
    return int(match[1]), int(match[2] or match[1])


def parse_keys(flag: str, keys: list[str]) -> str | dict[str, str]:
    """Accept one feature, or OUTPUT=FEATURE for each output."""
    if len(keys) == 1 and "=" not in keys[0]:
        return keys[0]
    pairs = [key.partition("=") for key in keys]
    features = {output: feature or output for output, _, feature in pairs}
    if len(features) < len(keys):
        raise InputError(f"{flag} names an output twice in {', '.join(keys)}; give each once")
    return features


def json_like(example: str) -> Callable[[str, str], object]:
    def parse(flag: str, text: str) -> object:
        try:
            return json.loads(text)
        except ValueError as error:
            raise InputError(f"{flag} is not JSON ({error}); write it as '{example}'") from None

    return parse
