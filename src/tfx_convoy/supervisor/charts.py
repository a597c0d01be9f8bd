"""Charts as inline SVG. Every text is escaped here."""

import math
from collections.abc import Mapping, Sequence
from html import escape

Point = tuple[float, float]

_WIDTH, _HEIGHT = 460, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 22, 10, 36
_MOST_POINTS = 400
# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#999999",
    "#f0e442",
    "#555555",
)
_MARKS = {"save": COLOURS[2], "fault": COLOURS[5], "refused": COLOURS[5]}


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that reach from at most `low` to at least `high`."""
    if math.isclose(low, high):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _label(number: float) -> str:
    for limit, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(number) >= limit:
            return f"{number / limit:.6g}{suffix}"
    return f"{number:.6g}"


def _thinned(points: Sequence[Point]) -> list[Point]:
    size = -(-len(points) // _MOST_POINTS) or 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], sum(y for _, y in group) / len(group)) for group in groups]


def _legend(colours: Mapping[str, str]) -> str:
    items = (f'<span><i style="background:{c}"></i>{escape(n)}</span>' for n, c in colours.items())
    return f'<p class="legend">{"".join(items)}</p>'


def lines(
    title: str,
    x_title: str,
    series: Mapping[str, Sequence[Point]],
    *,
    marks: Mapping[str, Sequence[tuple[float, float, str]]] | None = None,
    from_zero: bool = False,
) -> str:
    """`marks` are points with a text of their own, by kind."""
    curves = {name: _thinned(points) for name, points in series.items() if points}
    marks = {kind: some for kind, some in (marks or {}).items() if some}
    if not curves:
        return ""
    every = [point[:2] for points in (*curves.values(), *marks.values()) for point in points]
    xs, ys = zip(*every, strict=True)
    x_ticks, y_ticks = _ticks(0, max(xs)), _ticks(0 if from_zero else min(ys), max(ys))

    def at_x(x: float) -> float:
        share = (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0])
        return round(_LEFT + share * (_WIDTH - _LEFT - _RIGHT), 1)

    def at_y(y: float) -> float:
        share = (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0])
        return round(_TOP + share * (_HEIGHT - _TOP - _BOTTOM), 1)

    def dot(x: float, y: float, text: str, colour: str) -> str:
        place = f'cx="{at_x(x)}" cy="{at_y(y)}" r="3.5" fill="{colour}"'
        return f"<circle {place}><title>{escape(text)}</title></circle>"

    parts = [
        f'<text x="{(_WIDTH + _LEFT - _RIGHT) / 2}" y="{_HEIGHT - 3}">{escape(x_title)}</text>'
    ]
    parts += [
        f'<text x="{at_x(x)}" y="{_HEIGHT - _BOTTOM + 15}">{_label(x)}</text>' for x in x_ticks
    ]
    for y in y_ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {at_y(y)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text class="y" x="{_LEFT - 6}" y="{at_y(y) + 4}">{_label(y)}</text>')
    colours = dict(zip(curves, COLOURS, strict=False)) | {kind: _MARKS[kind] for kind in marks}
    for name, points in curves.items():
        path = " ".join(f"{at_x(x)},{at_y(y)}" for x, y in points)
        parts.append(f'<polyline points="{path}" stroke="{colours[name]}"/>')
        if len(points) <= 20:
            parts += [dot(x, y, f"{name}: {y:.4g}", colours[name]) for x, y in points]
    for kind, some in marks.items():
        parts += [dot(*mark, colours[kind]) for mark in some[:: -(-len(some) // _MOST_POINTS)]]
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
    legend = _legend(colours) if len(colours) > 1 else ""
    return f"<figure><h3>{escape(title)}</h3>{svg}{''.join(parts)}</svg>{legend}</figure>"


def bar(seconds: Mapping[str, float], colours: Mapping[str, str], *, legend: bool) -> str:
    total = sum(seconds.values()) or 1
    named = {f"{name} {value / total:.0%}": name for name, value in seconds.items()}
    pieces = (
        f'<i style="flex:{seconds[name] / total:.4f};background:{colours[name]}" '
        f'title="{escape(text)}, {seconds[name]:.3g} s"></i>'
        for text, name in named.items()
    )
    key = _legend({text: colours[name] for text, name in named.items()}) if legend else ""
    return f'<div class="bar">{"".join(pieces)}</div>{key}'
