"""Asks a running server whether a version is fit to get a label."""

import contextlib
import time
from collections.abc import Callable, Iterable

from tfx_convoy.errors import ConvoyError
from tfx_convoy.serving import graph, requests
from tfx_convoy.serving.options import Server
from tfx_convoy.serving.protocol.client import Client, ModelSpec, connect
from tfx_convoy.serving.registry import Registry
from tfx_convoy.storage import Store

_POLL_SECONDS = 0.2
_FLAGS = "--model_config_file_poll_wait_seconds and --max_num_load_retries=0"
# It multiplies the usual tolerance, since a server's GPU may round its products.
_OTHER_HARDWARE = 10


def served_labels(client: Client, model: str, names: Iterable[str]) -> dict[str, int]:
    """Return those that the server answers for. They differ from a config that it has refused."""
    found = {}
    for label in names:
        with contextlib.suppress(ConvoyError):
            found[label] = client.metadata(ModelSpec(model, label=label)).version
    return found


class LoadProbe:
    """Make one before the server is told to load the version."""

    def __init__(
        self, server: Server, registry: Registry, version: int, say: Callable[[str], None]
    ) -> None:
        self._server = server
        self._client = connect(server)
        self._registry = registry
        self._target = ModelSpec(registry.history.model_name, version)
        self._say = say
        self._had_failed = self._state()[0] == "END"

    def confirm(self) -> None:
        """Raise unless the version becomes AVAILABLE, and then answers as it did when checked."""
        target, version = self._target, self._target.version
        self._say(f"Waiting for {self._server.address} to load version {version}.")
        self._await_available()
        folder = Store(self._registry.store.url(str(version)))
        warmups = requests.warmups_in(folder)
        if not warmups:
            self._say("It has no warm-up requests, so its answers are not checked.")
        tolerance = _OTHER_HARDWARE * graph.tolerance(graph.read_meta_graph(folder))
        for signature, inputs, expected in warmups:
            outputs = self._client.predict(target, signature, inputs)
            wrong = [f"{name} is NaN or infinite" for name in requests.not_finite(outputs)]
            if problem := "; ".join(wrong) or requests.difference(outputs, expected, tolerance):
                raise ConvoyError(f"{self._server.address} answers wrongly: {problem}")

    def await_label(self, label: str, seconds: float) -> None:
        deadline = time.monotonic() + seconds + self._server.deadline_seconds
        while (
            served_labels(self._client, self._target.name, [label]).get(label)
            != self._target.version
        ):
            if time.monotonic() > deadline:
                raise ConvoyError(
                    f"{self._server.address} has not moved {label} to {self._target.version}. It "
                    "refuses a whole config in which any model's label has moved to a version "
                    f"that it cannot load; check its log, and that {self._how_it_must_run}"
                )
            time.sleep(_POLL_SECONDS)

    @property
    def _how_it_must_run(self) -> str:
        return f"it reads {self._registry.config.url}, with {_FLAGS}"

    def _state(self) -> tuple[str, str]:
        try:
            return self._client.state(self._target)
        except ConvoyError as problem:
            return "unknown", str(problem)

    def _await_available(self) -> None:
        limit = self._server.load_timeout_seconds
        deadline = time.monotonic() + limit
        while True:
            state, error = self._state()
            if state == "AVAILABLE":
                return
            self._had_failed &= state == "END"  # Until then, that may be an earlier try's state.
            if state == "END" and error and not self._had_failed:
                raise ConvoyError(f"{self._server.address} could not load it: {error}")
            if time.monotonic() > deadline:
                raise ConvoyError(
                    f"it was not AVAILABLE after {limit:g} s ({error or state}); "
                    f"check the server's log, and that {self._how_it_must_run}"
                )
            time.sleep(_POLL_SECONDS)
