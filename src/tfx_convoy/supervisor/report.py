"""A run or a search as one HTML page, which has no script and loads nothing."""

import posixpath
from html import escape

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run import diagnosis, rundir
from tfx_convoy.run.events import LoggedEvent
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.search import Search, read_search
from tfx_convoy.run.status import Status, read_status
from tfx_convoy.supervisor import charts, html_page, wording

REPORT = "report.html"

_ACTIVITIES = (
    "compute",
    "input wait",
    "exchange",
    "evaluation",
    "saving",
    "recovery",
    "start-up",
    "redone steps",
    "export",
)
_COLOURS = dict(zip(_ACTIVITIES, charts.COLOURS, strict=True))
_COLOURS |= {"training": _COLOURS["compute"], "outside fit": _COLOURS["start-up"]}
_COLOURS["callbacks"] = "#7f7f7f"


def render(run: RunDirectory) -> bytes:
    if search := read_search(run):
        return _search_page(search, run)
    status, job = read_status(run), run.read_document(rundir.JOB, JobSpec)
    events = sorted(run.log_lines("-events."), key=lambda event: event["time"])
    batch_size = (job and job.global_batch_size) or status.global_batch_size or 0
    title = status.state.capitalize() + (f" at step {status.step:,}" if batch_size else "")
    facts = [("run", posixpath.basename(run.root)), *([("module", job.module.main)] if job else [])]
    if status.placement:
        batch = f", global batch {batch_size}" if batch_size else ""
        facts.append(("trained on", f"{status.placement}{batch}"))
    facts += [row for row in wording.summary_rows(status) if row[0] not in ("", "time spent")]
    facts += [("cause", status.failure.message)] if status.failure else []
    sections = {
        "": html_page.facts(facts),
        "Where the time went": charts.bar(diagnosis.breakdown(status), _COLOURS, legend=True),
        "Progress": html_page.figures([*_curves(events), *_pace(events, batch_size)]),
        "Ranks": _ranks(status),
        "Faults": _faults(status),
        "Notices": "".join(
            f"<p>{escape(notice)}</p>" for notice in status.notices if notice not in status.warnings
        ),
    }
    return html_page.page(title, sections)


def _search_page(search: Search, folder: RunDirectory) -> bytes:
    titles, *rows = ([*map(escape, row)] for row in wording.trial_table(search))
    objective, curves = search.tuning.objective, {}
    for trial in search.ranking()[: len(charts.COLOURS)]:
        run = RunDirectory(folder.url(trial.folder))
        events = sorted(run.log_lines("-events."), key=lambda event: event["time"])
        found = (
            (e["step"], e["metrics"].get(objective)) for e in events if e["kind"] == "evaluated"
        )
        points = {step: value for step, value in found if isinstance(value, float)}
        points |= {score.step: score.value for score in trial.scores}
        curves[f"trial {trial.number}"] = sorted(points.items())
    failures = ([str(t.number), escape(t.error)] for t in search.trials if t.error)
    sections = {
        "": f"<p>{escape(wording.search_plan(search))}</p>",
        "Trials": html_page.table(titles, rows),
        "The leading trials": html_page.figures([charts.lines(objective, "step", curves)]),
        "Failures": html_page.table(["trial", "cause"], failures),
    }
    return html_page.page(f"Search {wording.search_title(search)}", sections)


def _standing(events: list[LoggedEvent], kind: str) -> list[LoggedEvent]:
    """Leave out what a restart has undone."""
    kept: list[LoggedEvent] = []
    for event in events:
        if event["kind"] == "restored":
            kept = [each for each in kept if each["step"] <= event["step"]]
        elif event["kind"] == kind:
            kept.append(event)
    return kept


def _curves(events: list[LoggedEvent]) -> list[str]:
    reports = _standing(events, "progress")
    losses: dict[float, float] = {e["step"]: e["loss"] for e in reports if e["loss"] is not None}
    curves: dict[str, dict[str, dict[float, float]]] = {"loss": {"training": losses}}
    for kind, side in (("measured", "training"), ("evaluated", "evaluation")):
        for event in _standing(events, kind):
            for name, value in event["metrics"].items():
                if isinstance(value, float):
                    curves.setdefault(name, {}).setdefault(side, {})[event["step"]] = value
    return [
        charts.lines(name, "step", {side: list(at.items()) for side, at in sides.items()})
        for name, sides in curves.items()
    ]


def _pace(events: list[LoggedEvent], batch_size: int) -> list[str]:
    steps: list[charts.Point] = []
    speeds: list[charts.Point] = []
    marks: dict[str, list[tuple[float, float, str]]] = {"save": [], "fault": []}
    is_warm = False
    for event in events:
        kind, now = event["kind"], event["time"] - events[0]["time"]
        if kind in ("progress", "restored"):
            steps.append((now, event["step"]))
            if is_warm and kind == "progress":  # An attempt's first call includes compiling.
                examples = event["steps"] * (event.get("batch_size") or batch_size)
                speeds.append((event["step"], examples / event["seconds"]))
            is_warm = kind == "progress"
        elif kind == "saved":
            marks["save"].append((now, event["step"], f"saved step {event['step']}"))
        elif kind == "restart":
            marks["fault"].append((now, steps[-1][1] if steps else 0, event["cause"]))
    return [
        charts.lines("examples a second", "step", {"speed": sorted(speeds)}, from_zero=True),
        charts.lines("timeline", "seconds", {"step": steps}, marks=marks, from_zero=True),
    ]


def _ranks(status: Status) -> str:
    rows = []
    for worker, spent in zip(status.workers, status.rank_seconds, strict=False):
        seconds = {"compute": spent.compute, "input wait": spent.input, "exchange": spent.exchange}
        cells = [str(worker.rank), str(worker.batch_size), *map(wording.duration, seconds.values())]
        rows.append([*cells, charts.bar(seconds, _COLOURS, legend=False)])
    return html_page.table(["rank", "batch", "compute", "input wait", "exchange", ""], rows)


def _faults(status: Status) -> str:
    rows = (
        [
            str(restart.step),
            "" if restart.lost_steps is None else str(restart.lost_steps),
            "" if restart.recovery_seconds is None else wording.duration(restart.recovery_seconds),
            escape(restart.cause),
        ]
        for restart in status.restart_log
    )
    return html_page.table(["at step", "steps lost", "recovery", "cause"], rows)
