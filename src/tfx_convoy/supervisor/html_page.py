"""The frame and the parts that our HTML pages share."""

from collections.abc import Iterable, Sequence
from html import escape

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 62rem; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1.15rem; margin: 1.5rem 0 .5rem }
h3 { font-size: .95rem; margin: 0 } p { margin: .3rem 0 } figure { margin: 0 }
.figures { display: grid; gap: 1rem 2rem;
  grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)) }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .25rem 1rem .25rem 0;
  border-bottom: 1px solid #8883 }
th, b { white-space: nowrap } td { min-width: 4rem } td .bar { min-width: 12vw }
text { font-size: 11px; fill: currentColor; text-anchor: middle } text.y { text-anchor: end }
.grid { stroke: #8884 } polyline { fill: none; stroke-width: 1.6; stroke-linejoin: round }
.bar { display: flex; height: 1.3rem; gap: 1px } .legend { font-size: .85rem }
.legend span { display: inline-block; margin-right: 1rem }
.legend i { display: inline-block; width: .7em; height: .7em; margin-right: .3em }
"""


def page(title: str, sections: dict[str, str], style: str = "") -> bytes:
    title = escape(title)
    body = "".join(
        f"<h2>{name}</h2>{html}" if name else html for name, html in sections.items() if html
    )
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>tfx-convoy: {title}</title><style>{_STYLE}{style}</style>"
    )
    return f'<!doctype html><html lang="en">{head}<h1>{title}</h1>{body}</html>\n'.encode()


def figures(charts: list[str]) -> str:
    return f'<div class="figures">{"".join(charts)}</div>' if any(charts) else ""


def table(titles: Sequence[str] | None, rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    body = "".join(f"<tr><td>{'<td>'.join(row)}" for row in rows)
    head = f"<tr><th>{'<th>'.join(titles)}" if titles else ""
    return f"<table>{head}{body}</table>" if body else ""


def facts(pairs: Iterable[tuple[str, str]]) -> str:
    return table(None, ([f"<b>{escape(name)}</b>", escape(value)] for name, value in pairs))
