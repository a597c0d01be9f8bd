"""Tells secrets from settings, and keeps them out of what is stored or printed."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

MASK = "***"
REFERENCE = re.compile(r"\{env:(\w+)\}")
"""In a script's argument, it stands for that variable's value on the worker's machine."""

_SECRET = re.compile(
    r"(pass(word|wd|phrase)|secret|[_.-](pwd|pass)|connection_?string|token"
    r"|(api|access|private|secret|account|storage|license|signing|encryption)[_.-]?key)$",
    re.I,
)
_ANY_KEY = re.compile(r"_(key|auth|pat)$", re.I)
_HARMLESS = re.compile(
    r"(^|[_.-])((pad|mask|oov|unk|bos|eos|cls|sep|start|end|class|per)[_.-]?token"
    r"|(label|feature|weight|target|input|output|sort|partition|primary|join|cache|public)_key"
    r"|(forward|backward|first|second|single|multi|one|two)[_.-]pass)$",
    re.I,
)
_LOGIN = re.compile(r"://[^/\s:@]*:(?!\{env:|\$)[^/\s@]+@|-----BEGIN [A-Z ]*PRIVATE KEY")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)["'\]]*\s*(?:=|(?<=["']):)\s*["']?([^\s"';&,]+)""")
_NO_VALUE = re.compile(r"(true|false|null|none|\*\*\*)\W*$|\{env:|\$\(\w+\)$|--", re.I)
_NO_LITERAL = tuple("$`{[")  # Inside a line of shell or JSON, these begin no plain value.
_PLAIN_WORD = re.compile(
    r"(--[a-z][\w-]*|-[a-z]|(--[a-z][\w-]*=)?(-?[\d.]{1,7}(e-?\d)?|\*{3}))", re.I
)
_DIGEST = re.compile(r"pbkdf2:(\d+):([0-9a-f]{32}):[0-9a-f]{32}")
_ROUNDS = 100_000
_LONGEST_TEXT = 1 << 16


def is_secret(name: str, value: str, *, is_variable: bool = False) -> bool:
    """Among environment variables any kind of key counts, where elsewhere keys name columns."""
    is_named = _SECRET.search(name) or (is_variable and _ANY_KEY.search(name))
    if is_named and value and not (_HARMLESS.search(name) or _NO_VALUE.match(value)):
        return True
    pairs = _ASSIGNMENT.findall(value[:_LONGEST_TEXT])
    inner = (pair for pair in pairs if not pair[1].startswith(_NO_LITERAL))
    return bool(_LOGIN.search(value)) or any(_is_secret_leaf(*pair) for pair in inner)


def _replacing(value: Any, replace: Callable[[str, str], str], name: str = "") -> Any:
    """Walk JSON data. In a list, a flag names the word that follows it."""
    if isinstance(value, dict):
        names = (
            {"value": value["name"]} if isinstance(value.get("name"), str) else {}
        )  # A Pod's env has this form.
        return {k: _replacing(v, replace, names.get(k, str(k))) for k, v in value.items()}
    if isinstance(value, list):
        flags = [
            each if str(each).startswith("-") and "=" not in str(each) else "" for each in value
        ]
        pairs = zip(value, ["", *flags], strict=False)
        return [_replacing(each, replace, str(flag) or name) for each, flag in pairs]
    return replace(name, value) if isinstance(value, str) else value


def _is_secret_leaf(name: str, value: str) -> bool:
    return is_secret(name, value, is_variable=name.isupper())


def secrets_in(value: object) -> Iterator[str]:
    """Name each part of JSON data that looks like a secret."""
    found = []

    def note(name: str, text: str) -> str:
        if _is_secret_leaf(name, text):
            inner = (key for key, each in _ASSIGNMENT.findall(text) if _is_secret_leaf(key, each))
            found.append(next(inner, name or "a password in a URL"))
        return text

    _replacing(value, note)
    return iter(found)


def masked(value: Any) -> Any:
    """Put a mask in the place of each secret and digest, so that the JSON data can be printed."""

    def mask(name: str, text: str) -> str:
        return MASK if _DIGEST.fullmatch(text) or _is_secret_leaf(name, text) else text

    return _replacing(value, mask)


def concealed(value: Any) -> Any:
    """Put a salted digest in the place of each secret, so that the JSON data can be stored."""
    return _replacing(
        value, lambda name, text: _digest(text) if _is_secret_leaf(name, text) else text
    )


def without_secrets(words: list[str]) -> list[str]:
    """Return a command line that stays the same when a secret in it is rotated."""

    def mask(name: str, text: str) -> str:
        return MASK if _is_secret_leaf(name, text) else text

    return list(_replacing(words, mask))


def concealed_words(words: list[str]) -> list[str]:
    """Prepare a command line for storing. Any word but a flag or a short number may be secret."""
    rounds = max(1, _ROUNDS // max(1, len(words)))  # A pattern may have made thousands.
    return [w if _is_plain(w) else _digest(w, rounds) for w in without_secrets(words)]


def masked_words(words: list[str]) -> list[str]:
    return [word if _is_plain(word) else MASK for word in without_secrets(words)]


def _is_plain(word: str) -> bool:
    return bool(_PLAIN_WORD.fullmatch(word))


def _digest(text: str, rounds: int = _ROUNDS, salt: str | None = None) -> str:
    salt = salt or secrets.token_hex(16)
    key = hashlib.pbkdf2_hmac("sha256", text.encode(), bytes.fromhex(salt), rounds, 16)
    return f"pbkdf2:{rounds}:{salt}:{key.hex()}"


def is_same(stored: object, given: object) -> bool:
    """Compare JSON data, of which the first may have been concealed."""
    if isinstance(stored, dict) and isinstance(given, dict):
        return stored.keys() == given.keys() and all(
            is_same(v, given[k]) for k, v in stored.items()
        )
    if isinstance(stored, list) and isinstance(given, list):
        return len(stored) == len(given) and all(map(is_same, stored, given))
    if isinstance(stored, str) and isinstance(given, str) and (parts := _DIGEST.fullmatch(stored)):
        return hmac.compare_digest(stored, _digest(given, int(parts[1]), parts[2]))
    return bool(stored == given)


def known_secrets(words: list[str], variables: Mapping[str, str]) -> set[str]:
    """Find the values in a command line and an environment that look like secrets."""
    pairs = zip(words, without_secrets(words), strict=True)
    found = {
        word.split("=", 1)[-1] if word[0] == "-" else word for word, kept in pairs if word != kept
    }
    return found | {
        text for name, text in variables.items() if is_secret(name, text, is_variable=True)
    }
