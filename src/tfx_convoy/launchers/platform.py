"""What differs between clusters. The rest of a launcher is in `cluster`."""

import contextlib
import importlib
import json
from typing import Any, Literal, NamedTuple, Protocol

from tfx_convoy.config.clusters import AnyCluster
from tfx_convoy.errors import ConvoyError
from tfx_convoy.run.launch import Launch


class PassingError(ConvoyError):
    """The platform did not answer, or said to try again."""


class JobState(NamedTuple):
    phase: Literal["live", "hopeless", "ended", "cancelled"]
    """A hopeless job would wait for ever. A cancelled one was ended by a person or a time limit."""
    detail: str = ""
    """It says in the platform's words what a live job waits for, or why it is no longer live."""
    exit_code: int | None = None


class Platform(Protocol):
    """Any call but `render` may raise `PassingError`, and may then be repeated."""

    def render(self, launch: Launch) -> str:
        """Return what `submit` would send. It contacts nothing."""

    def submit(self, launch: Launch) -> None: ...

    def look(self, launch: Launch) -> JobState | None:
        """Return None if the platform has no job of this name."""

    def cancel(self, launch: Launch) -> None:
        """Cancel the job, also if it has ended."""

    def output(self, launch: Launch) -> str:
        """Return what the nodes printed, or where to find that."""


def platform_for(cluster: AnyCluster) -> Platform:
    """Each is loaded only when used, since some clients take seconds to import."""
    module = importlib.import_module(f"tfx_convoy.launchers.{cluster.kind}")
    platform: Platform = getattr(module, f"{type(cluster).__name__}Platform")(cluster)
    return platform


def refusal_in(body: str | bytes, reason: str) -> str:
    """Quote the words in an answer of Kubernetes' or Kubeflow's, or else its reason."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return str(json.loads(body)["message"])
    return str(reason)


def merged(ours: Any, native: Any) -> Any:
    """Objects merge by key, and lists by their items' names. Other items are added."""
    if isinstance(ours, dict) and isinstance(native, dict):
        return ours | {key: merged(ours.get(key), value) for key, value in native.items()}
    if not (isinstance(ours, list) and isinstance(native, list)):
        return native
    if not all(isinstance(item, dict) for item in ours + native):
        return native
    named = {item["name"]: item for item in native if "name" in item}
    result = [merged(item, named.pop(item.get("name"), {})) for item in ours]
    return result + [item for item in native if "name" not in item or item["name"] in named]


def container_text(text: str) -> str:
    """Kubernetes and Vertex AI replace $(NAME) in commands and values, and $$ by $."""
    return text.replace("$", "$$")


def container_env(env: dict[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": container_text(value)} for name, value in env.items()]
