"""A pipeline's nights as one HTML page, which has no script and loads nothing."""

import itertools
from collections.abc import Callable
from html import escape

from tfx_convoy.gate.history import SpanHistory
from tfx_convoy.gate.spans.drift import movement
from tfx_convoy.gate.spans.summary import Summary
from tfx_convoy.gate.verdict import Verdict
from tfx_convoy.nights.overview import Overview
from tfx_convoy.nights.record import Night, minute_of
from tfx_convoy.serving.registry import MODEL_CARD, Move
from tfx_convoy.supervisor import charts, html_page, wording

_COLOURS = {
    "pushed": charts.COLOURS[2],
    "refused": charts.COLOURS[1],
    "bad data": charts.COLOURS[3],
    "nothing new": charts.COLOURS[6],
    "failed": charts.COLOURS[5],
    "running": charts.COLOURS[0],
}
_STYLE = """
details.night { border-bottom: 1px solid #8883; padding: .35rem 0 }
summary { cursor: pointer } .night > summary { white-space: nowrap; overflow: hidden;
  text-overflow: ellipsis } .night > div { padding: .5rem 0 .5rem 1rem }
summary i { display: inline-block; width: .7em; height: .7em; border-radius: 50%; margin: 0 .4em }
summary b { display: inline-block; min-width: 7.5em } h3 { margin: .6rem 0 .2rem }
pre { white-space: pre-wrap; margin: .3rem 0 } .wide { overflow-x: auto }
.wide td { white-space: nowrap }
iframe { width: 100%; height: 34rem; border: 1px solid #8883 }
"""
_COLUMNS_SHOWN = 5
_REPORTS_SHOWN = 30  # Only the newest nights have theirs, so that the page stays small.


def render(overview: Overview) -> bytes:
    nights, labels = overview.nights, overview.registry.labels()
    facts = [("root", overview.root), *((name, str(number)) for name, number in labels.items())]
    outcomes = [night.outcome for night in nights]
    counts = (f"{outcomes.count(each)} {each}" for each in _COLOURS if each in outcomes)
    listed = [_night(overview, number) for number in reversed(range(len(nights)))]
    sections = {
        "": html_page.facts([*facts, ("nights", ", ".join(counts))]),
        "Over the nights": html_page.figures(_figures(overview)),
        "Nights": "".join(listed),
        "Who moved which label": _moves(overview.registry.history.moves[::-1]),
    }
    return html_page.page(f"The nights of {nights[-1].pipeline}", sections, _STYLE)


def _figures(overview: Overview) -> list[str]:
    numbered = [*enumerate(overview.nights, 1)]

    def over_nights(value_of: Callable[[Night], float | None]) -> list[charts.Point]:
        return [(n, value) for n, night in numbered if (value := value_of(night)) is not None]

    def age(night: Night) -> float | None:
        seconds = overview.served_age(night.started)
        return None if seconds is None else seconds / 86_400

    figures = []
    for name in dict.fromkeys(name for _, night in numbered for name in night.metrics):
        points = [(n, night.metrics[name], night) for n, night in numbered if name in night.metrics]
        refused = [
            (n, y, f"refused: {y:.4g}") for n, y, night in points if night.outcome == "refused"
        ]
        if name != "example_count":
            series = {name: [point[:2] for point in points]}
            figures.append(charts.lines(name, "night", series, marks={"refused": refused}))
    minutes = over_nights(lambda night: sum(night.seconds.values()) / 60 or None)
    return [
        *figures,
        charts.lines(
            "Data movement, as a share of the rows",
            "span",
            _movement(overview),
            from_zero=True,
        ),
        charts.lines("Minutes", "night", {"minutes": minutes}, from_zero=True),
        charts.lines(
            "The served model's age in days", "night", {"age": over_nights(age)}, from_zero=True
        ),
    ]


def _movement(overview: Overview) -> dict[str, list[charts.Point]]:
    """Chart the columns that move most, with each span against the last accepted one."""
    series: dict[str, list[charts.Point]] = {}
    accepted: Summary | None = None
    for number, record in enumerate(SpanHistory(overview.root).records().values(), 1):
        if accepted:
            for name, size in movement(record.summary, accepted).items():
                series.setdefault(name, []).append((number, size))
        accepted = record.summary if record.is_accepted else accepted
    largest = sorted(series.items(), key=lambda item: -max(size for _, size in item[1]))
    return dict(itertools.islice(largest, _COLUMNS_SHOWN))


def _night(overview: Overview, place: int) -> str:
    night, registry = overview.nights[place], overview.registry
    times = (
        f"{name} {wording.duration(each)}" for name, each in night.seconds.items() if each >= 1
    )
    facts = {
        "spans": ", ".join(night.spans),
        "baseline": night.baseline,
        "version": night.version,
        "metrics": wording.metrics_line(night.metrics),
        "time": ", ".join(times),
    }
    moves = [m for m in registry.history.moves if night.version in (m.version, *m.before.values())]
    parts = [
        f"<pre>{escape(night.reason)}</pre>",
        html_page.facts([(name, str(value)) for name, value in facts.items() if value]),
        _verdict(night.verdict) if night.verdict else "",
        f"<h3>Its labels</h3>{_moves(moves)}" if moves else "",
    ]
    if night.version and registry.store.exists(card := f"{night.version}/{MODEL_CARD}"):
        parts.append(
            _folded("Model card", f"<pre>{escape(registry.store.read(card).decode())}</pre>")
        )
    if night.has_report and place >= len(overview.nights) - _REPORTS_SHOWN:
        report = escape(overview.store.read(night.report).decode())
        frame = (
            f'<iframe sandbox loading="lazy" title="Training report" srcdoc="{report}"></iframe>'
        )
        parts.append(_folded("Training report", frame))
    elif night.has_report:
        parts.append(f"<p>Its training report is {escape(overview.store.url(night.report))}</p>")
    dot = f'<i style="background:{_COLOURS[night.outcome]}"></i>'
    title = f"{place + 1}. {minute_of(night.started)}{dot}<b>{night.outcome}</b> "
    title += escape(night.reason[:200])
    return f'<details class="night"><summary>{title}</summary><div>{"".join(parts)}</div></details>'


def _folded(title: str, html: str) -> str:
    return f"<details><summary>{title}</summary>{html}</details>"


def _verdict(verdict: Verdict) -> str:
    titles, *rows = ([*map(escape, row)] for row in verdict.table() or [()])
    return (
        f'<h3>The model gate</h3><div class="wide">{html_page.table(titles, rows)}</div>'
        if rows
        else ""
    )


def _moves(moves: list[Move]) -> str:
    rows = (
        [
            minute_of(move.at),
            move.by,
            move.action,
            f"{move.label}: {move.before.get(move.label, 'none')} to {move.version}",
            "yes" if move.is_confirmed else "no server was asked",
            move.reason,
        ]
        for move in moves
    )
    titles = ["when (UTC)", "who", "what", "label", "confirmed", "why"]
    table = html_page.table(titles, ([*map(escape, row)] for row in rows))
    return f'<div class="wide">{table}</div>' if table else ""
