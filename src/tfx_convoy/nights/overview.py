"""All that a pipeline's root knows of its nights, its spans and its served model."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfx_convoy.nights.record import OUTCOMES, Night, Nights, minute_of, moment
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.serving.registry import Registry
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import wording


class Overview(NamedTuple):
    root: str
    store: Store
    """It holds the nights' records."""
    nights: list[Night]
    registry: Registry

    def served_age(self, at: float) -> float | None:
        """Return in seconds the age of the version which was stable then."""
        history = self.registry.history
        pushes = history.all_pushes
        moved = {move.version for move in history.moves}
        # A push from before moves were recorded stands for its move.
        starts = [
            (p.pushed_at or 0, n) for n, p in pushes.items() if p.was_stable and n not in moved
        ]
        starts += [(m.at, m.version) for m in history.moves if m.label == "stable" or not m.before]
        version = max((each for each in starts if each[0] <= at), default=(0, 0))[1]
        pushed_at = pushes[version].pushed_at if version in pushes else None
        return max(0.0, at - pushed_at) if pushed_at else None

    def public_fields(self) -> dict[str, Any]:
        moves = [
            each.model_dump() | {"at": moment(each.at)} for each in self.registry.history.moves
        ]
        return {
            "runs": [night.public_fields() for night in self.nights],
            "labels": self.registry.labels(),
            "served_age_seconds": self.served_age(time.time()),
            "moves": moves,
        }

    def summary(self) -> str:
        rows = [
            [minute_of(each.started), each.outcome, " ".join(each.reason.split())]
            for each in self.nights
        ]
        lines = [wording.columns([["started (UTC)", "outcome", "reason"], *rows])]
        if (age := self.served_age(time.time())) is not None:
            stable = self.registry.labels().get("stable")
            lines.append(f"Version {stable} is stable, and was pushed {age / 86_400:.1f} days ago.")
        return "\n".join(lines)

    def exposition(self) -> str:
        """Write the metrics in Prometheus' text format."""
        lines, seen = [], set()
        for name, labels, value in self._samples():
            kind = "counter" if name.endswith("_total") else "gauge"
            lines += [] if name in seen else [f"# TYPE tfx_convoy_{name} {kind}"]
            seen.add(name)
            pairs = {"pipeline": self.nights[-1].pipeline, **labels}.items()
            text = ",".join(f'{key}="{_escaped(each)}"' for key, each in pairs)
            lines.append(f"tfx_convoy_{name}{{{text}}} {value}")
        return "\n".join(lines)

    def _samples(self) -> Iterator[tuple[str, dict[str, str], float]]:
        last = self.nights[-1]
        for outcome in OUTCOMES[:-1]:
            count = sum(night.outcome == outcome for night in self.nights)
            yield "runs_total", {"outcome": outcome}, count
        for outcome in OUTCOMES:
            yield "last_run_outcome", {"outcome": outcome}, int(last.outcome == outcome)
        yield "last_run_start_timestamp_seconds", {}, last.started
        moves = self.registry.history.moves
        yield "rollbacks_total", {}, sum(each.action == "rollback" for each in moves)
        if (age := self.served_age(time.time())) is not None:
            yield "served_model_age_seconds", {}, age
        measured = next((night.metrics for night in reversed(self.nights) if night.metrics), {})
        for name, value in measured.items():
            yield "last_metric", {"metric": name}, value


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def pipeline_in(folder: RunDirectory) -> Overview | None:
    """Return None if it is no pipeline's root.

    The standard pipeline keeps its artifacts a level down.
    """
    if folder.exists(rundir.JOB) or not folder.is_folder(""):
        return None
    root = folder.root
    places = [Nights(place) for place in (root, f"{root}/artifacts")]
    place, nights = max(((each, each.all()) for each in places), key=lambda pair: len(pair[1]))
    folders = [night.serving_dir for night in nights if night.serving_dir]
    is_there = folders and Store(folders[-1]).exists("")
    registry = Registry(folders[-1] if is_there else f"{root}/serving")
    nights = [*_unrecorded(registry, nights), *nights]
    return Overview(root, place.store, nights, registry) if nights else None


def _unrecorded(registry: Registry, nights: list[Night]) -> Iterator[Night]:
    """Of a run from before there were records, only its push is known."""
    history, first = registry.history, nights[0].started if nights else time.time()
    for version, push in sorted(history.all_pushes.items()):
        if push.finished and push.pushed_at and push.pushed_at < first:
            yield Night(
                started=push.pushed_at,
                ended=push.pushed_at,
                pipeline=history.model_name,
                outcome="pushed",
                reason=f"Version {version} was pushed.",
                spans=push.lineage.spans,
                version=version,
            )
