"""Turns `--launcher` and the flags that go with it into a cluster's settings."""

import json
import tomllib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

from tfx_convoy import storage
from tfx_convoy.cli.flags.assignments import pairs
from tfx_convoy.config.clusters import CLUSTERS, AnyCluster, LauncherName
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import InputError


class Submission(NamedTuple):
    cluster: AnyCluster | None
    is_dry_run: bool
    is_detached: bool

    def submit(self, job: JobSpec) -> None:
        from tfx_convoy.supervisor.supervise import launcher_for, supervise

        if self.is_dry_run:
            print(launcher_for(job).render(job))
        elif self.is_detached:
            print(*launcher_for(job).submit(job).news, sep="\n")
        else:
            supervise(job)


def submission_flags(
    *,
    launcher: Annotated[
        LauncherName, Option(case_sensitive=False, help="Where the workers run.")
    ] = "local",
    launcher_file: Annotated[
        Path | None, Option(metavar="FILE", help="The launcher's settings, in TOML.")
    ] = None,
    launcher_settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="One of them, as in resources.gpus=1."),
    ] = None,
    image: Annotated[
        str | None, Option(help="For kubernetes and vertex: the nodes' image.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would be submitted.")] = False,
    detach: Annotated[
        bool, Option("--detach", help="Submit to a cluster, and return. Run again to follow.")
    ] = False,
) -> Submission:
    cluster = cluster_from(launcher, launcher_file, image, launcher_settings or [])
    if detach and not cluster:
        raise InputError("a run on this machine ends with its command; give --detach a --launcher")
    return Submission(cluster, dry_run, detach)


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


def _parsed(key: str, text: str) -> object:
    if not text.startswith("{"):
        return text
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"--set {key} starts like JSON, but is not: {error}") from None
