"""From `--launcher` and the flags that go with it to a cluster's settings."""

import json
import tomllib
from pathlib import Path
from typing import Any

from tfx_convoy import storage
from tfx_convoy.cli.flags.assignments import pairs
from tfx_convoy.config.clusters import CLUSTERS, AnyCluster, LauncherName
from tfx_convoy.errors import InputError


def cluster_from(
    launcher: LauncherName, file: Path | None, image: str | None, assignments: list[str]
) -> AnyCluster | None:
    if launcher == "local":
        if file or image or assignments:
            raise InputError(
                "--launcher-file, --image and --set are for a cluster; give --launcher"
            )
        return None
    settings = _read(file) if file else {}
    given: dict[str, list[str]] = {"image": [image]} if image else {}
    for key, text in pairs("--set", assignments):
        given.setdefault(key, []).append(text)
    for key, texts in given.items():
        # Only one level down, since a label's or a claim's name may have dots of its own.
        name, _, inner = key.partition(".")
        name = name.replace("-", "_")
        values = [text if name == "env" else _parsed(key, text) for text in texts]
        value = values if len(values) > 1 else values[0]
        inner = inner.replace("-", "_") if name == "resources" else inner
        before = settings.get(name)
        settings[name] = (
            (before if isinstance(before, dict) else {}) | {inner: value} if inner else value
        )
    return CLUSTERS[launcher](**settings)


def _read(file: Path) -> dict[str, Any]:
    try:
        with storage.reporting("read", str(file)):
            data = file.read_bytes()
        return tomllib.loads(data.decode("utf-8-sig"))
    except storage.MissingFileError:
        raise InputError(f"the launcher file {file} does not exist; check its path") from None
    except ValueError as error:
        raise InputError(f"{file} is not TOML in UTF-8: {error}") from None


def _parsed(key: str, text: str) -> Any:
    if not text.startswith("{"):
        return text
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"--set {key} starts like JSON, but is not: {error}") from None
