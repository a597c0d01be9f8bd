"""A folder of numbered versions, as TF Serving reads it, and what is known about each."""

import getpass
import os
import posixpath
import socket
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, JsonValue

from tfx_convoy import storage
from tfx_convoy.data.tables.spans import place_of
from tfx_convoy.documents import Document, Record, unchanged
from tfx_convoy.errors import InputError
from tfx_convoy.gate.manifest import Exposure, Suspect
from tfx_convoy.gate.options import Target
from tfx_convoy.run import rundir
from tfx_convoy.serving.model_config import ConfigEntry
from tfx_convoy.serving.options import Label, Promotion
from tfx_convoy.serving.platforms.options import PlatformSettings
from tfx_convoy.storage import HIDDEN, Store

WARMUP = "assets.extra/tf_serving_warmup_requests"
MODEL_CARD = "assets.extra/model_card.md"
CONFIG = "models.config"
LOCK = f"{HIDDEN}/lock"
_HISTORY = f"{HIDDEN}/versions.json"
_STAGING = f"{HIDDEN}/staging"
_ALONE = f"{HIDDEN}/alone"
_ON_RECORD = 1000  # So many pruned pushes are remembered, and so many moves.


Action = Literal["push", "promote", "rollback"]


class Lineage(Record):
    model: str | None = None
    run: str | None = None
    data: str | None = None
    spans: list[str] = Field(default_factory=list)
    rows: dict[str, int] = Field(default_factory=dict)
    """They are counted by split."""
    metrics: dict[str, JsonValue] = Field(default_factory=dict)
    hyperparameters: dict[str, JsonValue] = Field(default_factory=dict)
    code: str | None = None
    """It is a digest of the module and what it imports from its folder, without comments."""
    mlflow_run: str | None = None
    target: Target | None = None
    exposure: Exposure | None = None
    baseline: int | None = None
    """It is the version that was stable when its run began."""
    anchor: int | None = None
    """It is an older version that it has not clearly beaten, and that the next must match too."""

    @property
    def trained_spans(self) -> set[str]:
        readings = self.exposure.readings if self.exposure else {}
        return {span for span in self.spans if span not in readings or readings[span].trained}


class Push(Record):
    key: str
    """It is the same for a retry, and for nothing else."""
    lineage: Lineage
    pushed_at: float | None = Field(default_factory=time.time)
    """It is None for another pusher's version, which is listed only after a rollback."""
    files: list[str] | None = None
    """They are the model's.

    Where they are not on record, a SavedModel's usual names stand for them.
    """
    finished: bool = False
    was_stable: bool = False
    rolled_back: bool = False
    back_to: int | None = None
    """It is the version that took its labels then."""


class Move(Record):
    action: Action
    label: Label
    version: int
    before: dict[str, int] = Field(default_factory=dict)
    at: float = Field(default_factory=time.time)
    by: str = Field(default_factory=lambda: f"{_user()}@{socket.gethostname()}")
    reason: str = ""
    is_confirmed: bool = False
    """It tells whether a server or a platform has said that it has the label there."""


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())


class History(Document):
    """Which version has which label is not here, but in the model config alone."""

    # 2: a lineage has spans, rows, hyperparameters and code. 3: a push lists its files.
    # 4: a lineage has what the gate needs, and there are moves, stand-ins and a platform.
    migrations = (unchanged, unchanged, unchanged)

    model_name: str
    config_file: str | None = None
    served_from: str | None = None
    config_poll_seconds: float = 1
    platform: PlatformSettings | None = None
    highest: int = 0
    moves: list[Move] = Field(default_factory=list)
    pending: Move | None = None
    """It is one that has begun. It stays here if its command is killed."""
    pushes: dict[int, Push] = Field(default_factory=dict)
    pruned: dict[int, Push] = Field(default_factory=dict)
    stand_ins: dict[int, int] = Field(default_factory=dict)
    """These copies of a stable version are numbered above a canary. The keys are their own."""

    @property
    def all_pushes(self) -> dict[int, Push]:
        """The pruned ones are included."""
        return self.pruned | self.pushes

    def suspects(self) -> dict[str, Suspect]:
        """Return the spans that a rolled-back version was the first to read, or to train on."""
        found: dict[str, Suspect] = {}
        last_good, pushes = 0, self.all_pushes
        for version, push in sorted(pushes.items()):
            if push.rolled_back:
                own, before = push.lineage, pushes.get(push.back_to or last_good)
                new = own.spans[-1:]
                if before and before.lineage.spans:
                    new = [span for span in own.spans if _is_new(span, own, before.lineage)]
                readings = own.exposure.readings if own.exposure else {}
                found |= {s: Suspect(version=version, reading=readings.get(s)) for s in new}
            elif push.was_stable:
                last_good = version
        return found


def _is_new(span: str, own: Lineage, before: Lineage) -> bool:
    if own.exposure and before.exposure:
        now, then = (each.readings.get(span) for each in (own.exposure, before.exposure))
        if now and then and now.digest != then.digest:
            return True
    known = before.trained_spans if span in own.trained_spans else set(before.spans)
    return span not in known and place_of(span) >= place_of(before.spans[0])


def _holds_only(folder: str, names: set[str]) -> bool:
    paths = [root := Path(folder), *root.rglob("*")]
    return all(
        not path.is_symlink() and (path.is_dir() or str(path.relative_to(root)) in names)
        for path in paths
    )


class Registry:
    def __init__(self, base: str | Store) -> None:
        self.store = base if isinstance(base, Store) else Store(base)
        history = self.store.read_document(_HISTORY, History)
        self._is_new = history is None
        self.history = history or History(model_name=posixpath.basename(self.store.root))

    def adopt(self, promotion: Promotion) -> Self:
        """Take the settings that later commands need too."""
        history = self.history
        config_file = promotion.config_file and storage.absolute(promotion.config_file)
        config_file = config_file or history.config_file
        wanted = promotion.model_name or history.model_name, config_file
        if (
            not self._is_new
            and wanted != (history.model_name, history.config_file)
            and self.labels()
        ):
            raise InputError(
                f"{self.store.root} is served as {history.model_name} through {self.config.url}; "
                "keep that name and file, take the entry out of it first, or push elsewhere"
            )
        history.model_name, history.config_file = wanted
        history.platform = promotion.platform or history.platform
        history.served_from = promotion.served_from or history.served_from
        history.config_poll_seconds = promotion.config_poll_seconds
        return self

    def save(self) -> None:
        self.store.write(_HISTORY, self.history.to_bytes())

    @property
    def base_path(self) -> str:
        return self.history.served_from or self.store.root

    @property
    def config(self) -> ConfigEntry:
        own_file = self.history.config_file
        url = own_file or self.store.url(CONFIG)
        return ConfigEntry(url, self.history.model_name, self.base_path, is_shared=bool(own_file))

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self.store.children("") if name.isdecimal())

    def versions(self) -> list[int]:
        """Return the whole ones, oldest first."""
        numbers = [number for number in self._numbers() if number not in self.history.stand_ins]
        return [n for n in numbers if self.store.exists(f"{n}/{rundir.SAVED_MODEL}")]

    def check_has_versions(self) -> None:
        if not self.versions():
            raise InputError(
                f"{self.store.root} holds no versions; give the folder that Pusher pushes to"
            )

    def labels(self) -> dict[str, int]:
        """Where no config gives any, the newest version of another pusher's counts as stable."""
        if labels := self.config.labels():
            return labels
        foreign = [version for version in self.versions() if version not in self.history.pushes]
        return {"stable": foreign[-1]} if foreign else {}

    def served_folder(self) -> str | None:
        stable = self.labels().get("stable")
        return None if stable is None else self.store.url(str(stable))

    def anchor(self) -> int | None:
        """Return that of the stable version, unless it is gone or has been found bad."""
        pushes = self.history.pushes
        push = pushes.get(self.labels().get("stable", 0))
        anchor = push.lineage.anchor if push else None
        is_bad = anchor in pushes and pushes[anchor].rolled_back
        return anchor if anchor in self.versions() and not is_bad else None

    def rollback_target(self) -> int | None:
        """Find the newest earlier version that has been stable, and was not found bad."""
        stable, pushes = self.labels().get("stable", 0), self.history.pushes
        for version in reversed(self.versions()):
            push = pushes.get(version)
            if version < stable and (push is None or (push.was_stable and not push.rolled_back)):
                return version
        return None

    def _next_number(self) -> int:
        """Take the time in seconds, as the stock Pusher does, unless a version is higher."""
        numbers = [self.history.highest, *self._numbers()]
        self.history.highest = max(int(time.time()), max(numbers) + 1)
        return self.history.highest

    def reserve(self, push: Push) -> int:
        self.history.pushes[version := self._next_number()] = push
        self.save()
        return version

    def add_stand_in(self, stable: int) -> int:
        """TF Serving gives a request with no label to the highest version, which this copy is."""
        self.history.stand_ins[number := self._next_number()] = stable
        self.save()
        self.add(number, Store(self.store.url(str(stable))), {})
        return number

    def base_path_of(self, version: int) -> str:
        """Return a folder with this version alone, as a server that takes no config sees it."""
        folder = f"{_ALONE}/{version}"
        if not self.store.exists(f"{folder}/{version}/{rundir.SAVED_MODEL}"):
            rundir.publish_model(self.store, str(version), self.store, f"{folder}/{version}")
        return f"{self.base_path.rstrip('/')}/{folder}"

    def stand_ins_for(self, labels: Mapping[str, int]) -> list[int]:
        """Return the one that these labels need loaded, if they need any."""
        stable, canary = labels.get("stable", 0), labels.get("canary", 0)
        copies = [n for n, of in self.history.stand_ins.items() if of == stable < canary < n]
        return [n for n in sorted(copies) if self.store.exists(f"{n}/{rundir.SAVED_MODEL}")][:1]

    def write_config(self, labels: dict[str, int], also_loaded: Iterable[int] = ()) -> None:
        self.config.write(labels, [*also_loaded, *self.stand_ins_for(labels)])

    def drop_stand_ins(self) -> None:
        """Remove those that the config's labels do not need."""
        for number in self.history.stand_ins.keys() - self.stand_ins_for(self.config.labels()):
            self.store.delete_file(f"{number}/{rundir.SAVED_MODEL}")
            self.store.delete_folder(str(number))
            del self.history.stand_ins[number]
            self.save()

    def add(self, version: int, model: Store, extras: Mapping[str, bytes]) -> None:
        """On a file system the folder appears whole. An object store gets saved_model.pb last."""
        store = self.store
        folder = _STAGING if store.is_on_disk else str(version)
        store.delete_folder(_STAGING)
        rundir.publish_model(model, "", store, folder, extras)
        if store.is_on_disk:
            with storage.reporting("write", store.url(str(version))):
                os.rename(store.url(folder), store.url(str(version)))

    def remove(self, version: int) -> None:
        """Delete what the push has written, and leave any file that someone has added."""
        store, folder = self.store, str(version)
        listed = self.history.pushes[version].files
        usual = rundir.IN_SAVED_MODEL + ("|assets/.+" if listed is None else "")
        ours = {*(listed or ()), *store.files_like(folder, usual)}
        if store.is_on_disk and _holds_only(store.url(folder), ours):  # It can then go all at once.
            store.delete_folder(_STAGING)
            with storage.reporting("delete", store.url(folder)):
                os.rename(store.url(folder), store.url(_STAGING))
        else:
            store.delete_file(f"{folder}/{rundir.SAVED_MODEL}")
            store.delete_files(folder, ours)
        store.delete_folder(_STAGING)
        store.delete_folder(f"{_ALONE}/{version}")
        if (push := self.history.pushes.pop(version)).finished:
            self.history.pruned[version] = push.model_copy(update={"files": None})
            self.history.pruned = dict(sorted(self.history.pruned.items())[-_ON_RECORD:])
        self.save()

    def note_move(self, move: Move, after: dict[str, int]) -> None:
        """A newer version that loses its labels to an older one counts as rolled back."""
        history, version, before = self.history, move.version, move.before
        pushes, history.pending = history.pushes, None
        history.moves = [*history.moves, move.model_copy(update={"at": time.time()})][-_ON_RECORD:]
        for number in set(before.values()) - set(after.values()):
            if number > version:
                foreign = Push(key="", lineage=Lineage(), pushed_at=None, finished=True)
                pushes.setdefault(number, foreign).rolled_back = True
                pushes[number].back_to = version
        if push := pushes.get(version):
            push.finished, push.rolled_back = True, False
            push.was_stable |= after["stable"] == version
        self.save()

    def surplus(self, keep: int) -> list[int]:
        """Only what was pushed here is pruned; never a version that a label or the gate needs."""
        labelled = self.labels().values()
        anchors = [push.lineage.anchor for n, push in self.history.pushes.items() if n in labelled]
        spared = {*self.versions()[-keep:], *labelled, self.rollback_target(), *anchors}
        ours = [version for version, push in self.history.pushes.items() if push.pushed_at]
        return sorted(set(ours) - spared)
