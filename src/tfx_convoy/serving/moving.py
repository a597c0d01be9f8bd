"""Moves a label, and records the move only once whatever serves it has followed."""

import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.serving.options import Server
from tfx_convoy.serving.platforms.base import ServingPlatform, platform_of
from tfx_convoy.serving.registry import Move, Registry

if TYPE_CHECKING:
    from tfx_convoy.serving.probe import LoadProbe

# For so long TF Serving calls a version AVAILABLE that it is about to unload.
_LINGER_SECONDS = 1.5

Labels = dict[str, int]


class Mover:
    def __init__(
        self, registry: Registry, server: Server | None, say: Callable[[str], None]
    ) -> None:
        if server and registry.history.platform:
            raise InputError(f"{registry.store.root} is served by a platform; leave the server out")
        self._registry, self._server, self._say = registry, server, say
        self._pause = 2 * registry.history.config_poll_seconds

    def served_labels(self) -> Labels:
        """Return the config's, except where the server has another version that is still here."""
        registry = self._registry
        labels = registry.labels()
        if not self._server:
            return labels
        from tfx_convoy.serving.probe import served_labels
        from tfx_convoy.serving.protocol.client import connect  # It imports TensorFlow.

        held = served_labels(connect(self._server), registry.history.model_name, labels)
        return labels | {name: n for name, n in held.items() if n in registry.versions()}

    def make(self, move: Move) -> None:
        registry, version, say = self._registry, move.version, self._say
        platform, before = platform_of(registry, say), self.served_labels()
        # A config that repeats a move which the server has refused would be refused too.
        for name, number in registry.labels().items():
            if number != before[name]:
                say(f"The server never moved {name} to {number}, and has it at {before[name]}.")
        # Requests without a label go to the highest version, so no canary outlives its stable.
        after = {"stable": version} | before | {"canary": version, move.label: version}
        if not move.before:
            named = registry.labels()
            move.before = {name: max(number, named[name]) for name, number in before.items()}
        registry.history.pending = move
        registry.save()
        try:
            if platform:
                self._on_platform(platform, before, after)
            else:
                self._on_server(move, before, after)
        except BaseException:
            registry.history.pending = None
            registry.save()
            raise
        finally:
            registry.drop_stand_ins()
        move.is_confirmed = bool(platform or self._server)
        registry.note_move(move, after)
        moved = " and ".join(name for name in ("stable", "canary") if after[name] == version)
        say(f"Version {version} of {registry.history.model_name} is {moved}.")

    def _on_platform(self, platform: ServingPlatform, before: Labels, after: Labels) -> None:
        try:
            platform.point(after)
        except ConvoyError:
            if before:
                with contextlib.suppress(ConvoyError):  # The first error says more.
                    platform.point({"canary": before["stable"]} | before)
            raise
        self._registry.write_config(after)

    def _on_server(self, move: Move, before: Labels, after: Labels) -> None:
        """TF Serving refuses a whole config that moves a label to a version it has not loaded.

        So one config loads the version, and a second one moves the label.
        """
        registry, version = self._registry, move.version
        try:
            self._await_unloading(version, before)
            loading = []
            if after["canary"] > after["stable"]:  # Its stand-in must be there before the canary.
                loading = registry.stand_ins_for(after) or [registry.add_stand_in(after["stable"])]
                self._load(before, loading)
            probe = self._load(before, [*loading, version])
            registry.write_config(after)
            if probe:
                probe.await_label(move.label, self._pause)
        except BaseException:
            registry.write_config(before)
            raise

    def _await_unloading(self, version: int, labels: Labels) -> None:
        """A version that has just lost its label seems loaded, and would be gone for the move."""
        moves = self._registry.history.moves
        lost = [each.at for each in moves if version in each.before.values()]
        if lost and version not in labels.values():
            wait = self._pause + _LINGER_SECONDS
            time.sleep(max(0, min(wait, lost[-1] + wait - time.time())))

    def _load(self, labels: Labels, versions: list[int]) -> "LoadProbe | None":
        """Return once the last of the versions is loaded, as far as that can be known."""
        probe = None
        if self._server:
            from tfx_convoy.serving.probe import LoadProbe

            probe = LoadProbe(self._server, self._registry, versions[-1], self._say)
        self._registry.write_config(labels, versions)
        if probe:
            probe.confirm()
        elif labels and versions[-1] not in labels.values():
            time.sleep(self._pause)
        return probe
