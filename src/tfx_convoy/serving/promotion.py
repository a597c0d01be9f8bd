"""Pushes, promotes and rolls back. Each holds the folder's lock, and can be run again if killed."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from tfx_convoy import alerts, storage
from tfx_convoy.config.spec import PinnedInput
from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.run import rundir
from tfx_convoy.serving.moving import Mover
from tfx_convoy.serving.options import Label, Promotion, Server
from tfx_convoy.serving.platforms.base import platform_of
from tfx_convoy.serving.registry import LOCK, Action, Lineage, Move, Push, Registry
from tfx_convoy.storage import Store, lock

Say = Callable[[str], None]


class Pushed(NamedTuple):
    version: int
    folder: str


@contextlib.contextmanager
def _locked(base: str) -> Iterator[Registry]:
    base = storage.absolute(base)
    with lock.locked(f"{base}/{LOCK}", base) as store:
        yield Registry(store)


def push(
    model: str,
    base: str,
    promotion: Promotion,
    say: Say,
    *,
    lineage: Lineage | None = None,
    extras: Mapping[str, bytes] | None = None,
) -> Pushed:
    """Add the model as a new version, with the `extras` as further files, and move its label."""
    source = Store(model)
    pinned = PinnedInput.of("model", model)
    if not (pinned and source.exists(rundir.SAVED_MODEL)):
        raise InputError(f"{model} holds no {rundir.SAVED_MODEL}, so TF Serving could not load it")
    key = hashlib.sha256(pinned.model_dump_json().encode()).hexdigest()
    with _locked(base) as registry:
        pushes = registry.adopt(promotion).history.pushes
        _clear_unfinished(registry, but=key)
        version = next((number for number, each in pushes.items() if each.key == key), None)
        if version and pushes[version].finished and version in registry.versions():
            fate = "was rolled back" if pushes[version].rolled_back else "is there already"
            say(f"This model {fate} as version {version}, so nothing is pushed.")
            return Pushed(version, registry.store.url(str(version)))
        base_push = pushes.get((lineage and lineage.baseline) or 0)
        if lineage and base_push and base_push.rolled_back:
            raise ConvoyError(
                f"version {lineage.baseline} was rolled back while this model was made from it and "
                "judged against it, so nothing is pushed; run the pipeline again"
            )
        if version not in registry.versions():
            if version:
                registry.remove(version)
            files, lineage = [*source.files(""), *(extras or {})], lineage or Lineage(model=model)
            version = registry.reserve(Push(key=key, lineage=lineage, files=files))
            registry.add(version, source, extras or {})
        assert version
        try:
            move = Move(action="push", label=promotion.label, version=version)
            Mover(registry, promotion.server, say).make(move)
        except ConvoyError as error:
            if version in registry.config.labels().values():
                raise
            registry.write_config(registry.labels())
            _remove(registry, [version], say)
            raise ConvoyError(f"version {version} was withdrawn: {error}") from None
        if pruned := _remove(registry, registry.surplus(promotion.keep), say):
            say(f"Pruned: {', '.join(map(str, pruned))}.")
        return Pushed(version, registry.store.url(str(version)))


def _remove(registry: Registry, versions: list[int], say: Say) -> list[int]:
    for version in versions:
        try:
            if platform := platform_of(registry, say):
                platform.forget(version)
        except ConvoyError as error:
            say(f"The platform may still have version {version}: {error}")
        registry.remove(version)
    return versions


def promote(base: str, version: int | None, label: Label, server: Server | None, say: Say) -> None:
    """Promote the canary, unless another version is named."""
    Registry(base).check_has_versions()
    with _locked(base) as registry:
        _clear_unfinished(registry)
        labels, versions = registry.labels(), registry.versions()
        if version is None and labels.get("canary") in (None, labels.get(label)):
            raise InputError(f"{base} has no canary other than its {label} version; name a version")
        version = labels["canary"] if version is None else version
        if version not in versions:
            raise InputError(
                f"{base} has no version {version}, only {', '.join(map(str, versions))}"
            )
        move = Move(action="promote", label=label, version=version)
        Mover(registry, server, say).make(move)
    if version < labels.get(label, 0):
        _tell(registry)


def roll_back(base: str, label: Label, server: Server | None, say: Say) -> None:
    """Stable goes back to the stable version before it, and a canary to the stable one.

    A rollback that was cut short, or that the server has not followed, is finished instead.
    """
    Registry(base).check_has_versions()
    with _locked(base) as registry:
        pending, mover = registry.history.pending, Mover(registry, server, say)
        if not (pending and (pending.action, pending.label) == ("rollback", label)):
            _clear_unfinished(registry)
            labels, served = registry.labels(), mover.served_labels()
            target = registry.rollback_target() if label == "stable" else labels.get("stable")
            if served.get(label, 0) > labels.get(label, 0):
                target = labels[label]
            elif target is None or labels.get(label) in (None, target):
                raise InputError(
                    f"{label} has nothing to go back to in {base}; to name a version, use promote"
                )
            pending = Move(action="rollback", label=label, version=target)
        mover.make(pending)
    _tell(registry)


def end_trial(
    base: str, versions: tuple[int, int], winner: int, server: Server | None, say: Say, reason: str
) -> None:
    """Give both labels to one of stable and the canary, unless a label has moved meanwhile."""
    with _locked(base) as registry:
        _clear_unfinished(registry)
        stable, canary = versions
        if registry.config.labels() not in ({}, {"stable": stable, "canary": canary}):
            raise InputError(f"a label in {base} has moved during the judging; judge again")
        action: Action = "promote" if winner == canary else "rollback"
        label: Label = "canary" if winner == stable == registry.labels()["stable"] else "stable"
        move = Move(action=action, label=label, version=winner, reason=reason)
        Mover(registry, server, say).make(move)
    if action == "rollback":
        _tell(registry)


def _tell(registry: Registry) -> None:
    move, name = registry.history.moves[-1], registry.history.model_name
    text = f"{move.by} rolled {move.label} of {name} back from {move.before.get(move.label)} to "
    facts = {"folder": registry.store.root, "model": name} | move.model_dump()
    alerts.tell("rollback", f"{text}{move.version}. {move.reason}".strip(), facts)


def _clear_unfinished(registry: Registry, but: str | None = None) -> None:
    """Clear what killed commands have left. One that got as far as its label counts as finished."""
    labels, history = registry.config.labels(), registry.history
    if history.pending and labels.get(history.pending.label) == history.pending.version:
        registry.note_move(history.pending, labels)
    history.pending = None
    for version, each in list(history.pushes.items()):
        if version in labels.values():
            each.finished = True
            each.was_stable |= labels.get("stable") == version
        elif not each.finished and each.key != but:
            registry.write_config(registry.labels())
            registry.remove(version)
