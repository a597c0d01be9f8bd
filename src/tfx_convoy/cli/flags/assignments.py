"""Parses flags of the form KEY=VALUE."""

from typing import Annotated

from typer import Option

from tfx_convoy.errors import InputError

Parameters = Annotated[
    list[str] | None,
    Option("--param", metavar="NAME=VALUE", help="A runtime parameter, such as steps=1000."),
]


def pairs(flag: str, texts: list[str] | None) -> list[tuple[str, str]]:
    for text in texts or ():
        if "=" not in text:
            raise InputError(f"{flag} {text} has no value; write it as {flag} {text}=VALUE")
    return [(key, value) for key, _, value in (text.partition("=") for text in texts or ())]


def mapping(flag: str, texts: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, value in pairs(flag, texts):
        if found.setdefault(key, value) != value:
            raise InputError(f"{flag} gives {key} two values; keep one")
    return found
