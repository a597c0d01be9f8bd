"""Pushes, promotes and rolls back. Each holds the folder's lock, and can be run again if killed."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from tfx_convoy import storage
from tfx_convoy.config.spec import PinnedInput
from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.run import rundir
from tfx_convoy.serving.options import Label, Promotion, Server
from tfx_convoy.serving.registry import LOCK, Lineage, Push, Registry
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
        if version not in registry.versions():
            if version:
                registry.remove(version)
            files, lineage = [*source.files(""), *(extras or {})], lineage or Lineage(model=model)
            version = registry.reserve(Push(key=key, lineage=lineage, files=files))
            registry.add(version, source, extras or {})
        assert version
        try:
            _move(registry, promotion.label, version, promotion.server, say)
        except ConvoyError as error:
            if version in registry.config.labels().values():
                raise
            registry.remove(version)
            raise ConvoyError(f"version {version} was withdrawn: {error}") from None
        if pruned := registry.prune(promotion.keep):
            say(f"Pruned: {', '.join(map(str, pruned))}.")
        return Pushed(version, registry.store.url(str(version)))


def promote(base: str, version: int | None, label: Label, server: Server | None, say: Say) -> None:
    """By default, the canary."""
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
        _move(registry, label, version, server, say)


def roll_back(base: str, label: Label, server: Server | None, say: Say) -> None:
    """Stable goes back to the stable version before it, and a canary to the stable one."""
    Registry(base).check_has_versions()
    with _locked(base) as registry:
        _clear_unfinished(registry)
        labels = registry.labels()
        target = registry.rollback_target() if label == "stable" else labels.get("stable")
        if target is None or labels.get(label) in (None, target):
            raise InputError(
                f"{label} has nothing to go back to in {base}; to name a version, use promote"
            )
        _move(registry, label, target, server, say)


def _clear_unfinished(registry: Registry, but: str | None = None) -> None:
    """What killed pushes have left. One that got as far as its label counts as finished."""
    labels = registry.config.labels()
    for version, each in list(registry.history.pushes.items()):
        if version in labels.values():
            each.finished = True
            each.was_stable |= labels.get("stable") == version
        elif not each.finished and each.key != but:
            registry.write_config(registry.labels())
            registry.remove(version)


def _move(registry: Registry, label: Label, version: int, server: Server | None, say: Say) -> None:
    """TF Serving refuses a whole config that moves a label to a version it has not loaded.

    So one config loads the version, and a second one moves the label.
    """
    before = registry.labels()
    pause = 2 * registry.history.config_poll_seconds
    probe = None
    if server:
        from tfx_convoy.serving.probe import LoadProbe  # which imports TensorFlow

        probe = LoadProbe(server, registry, version, say)
        held, whole = probe.labels(before), registry.versions()
        # A config that repeats a move which the server has refused would be refused too.
        for name, number in held.items():
            if number != before[name] and number in whole:
                say(f"The server never moved {name} to {before[name]}, and has it at {number}.")
                before[name] = number
    # Requests without a label go to the highest loaded version, so no canary outlives its stable.
    after = {"stable": version} | before | {"canary": version, label: version}
    try:
        stand_ins = _stand_in(registry, before, after, server, say)
        registry.write_config(before, [version, *stand_ins])
        if probe:
            probe.confirm()
        elif before and version not in before.values():
            time.sleep(pause)
    except BaseException:
        registry.write_config(before)
        registry.drop_stand_ins()
        raise
    registry.write_config(after)
    registry.note_move(version, before, after)
    registry.drop_stand_ins()
    moved = [name for name in ("stable", "canary") if after[name] == version]
    if probe:
        probe.await_label(label, pause)
    say(f"Version {version} of {registry.history.model_name} is {' and '.join(moved)}.")
    if not probe:
        say(
            "No server was asked. One that cannot load it keeps its labels, and refuses later ones."
        )


def _stand_in(
    registry: Registry,
    before: dict[str, int],
    after: dict[str, int],
    server: Server | None,
    say: Say,
) -> list[int]:
    """Has the server load a copy of stable, before it loads a canary that is newer than stable."""
    if after["canary"] <= after["stable"]:
        return []
    (number,) = registry.stand_ins_for(after) or [registry.add_stand_in(after["stable"])]
    registry.write_config(before, [number])
    if server:
        from tfx_convoy.serving.probe import LoadProbe

        LoadProbe(server, registry, number, say).confirm()
    else:
        time.sleep(2 * registry.history.config_poll_seconds)
    return [number]
