"""Bars, lines and tables as HTML and inline SVG. Every function takes plain text and escapes it."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..table import printable

COLOURS = 8  # classes c0 to c7 of the style sheet
WIDTH, HEIGHT, LEFT, TOP, BOTTOM, RIGHT = 400, 210, 56, 10, 38, 18


def text(value: object) -> str:
    return html.escape(printable(value))


def tag(evidence: str) -> str:
    return f'<span class="tag {text(evidence)}">{text(evidence)}</span>'


def figure(title: str, evidence: str, body: str, caption: str = "", wide: bool = False) -> str:
    """Nothing, where there is no body."""
    head = f"<figcaption>{text(title)} {tag(evidence)}</figcaption>"
    foot = f"<p>{text(caption)}</p>" if caption else ""
    return body and f"""<figure{' class="wide"' * wide}>{head}{body}{foot}</figure>"""


def items(lines: Iterable[str], kind: str = "") -> str:
    body = "".join(f"<li>{text(line)}</li>" for line in lines)
    return body and f'<ul class="{kind}">{body}</ul>'


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    head = "".join(f"<th>{text(heading)}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{text(cell)}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll {kind}"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


@dataclass(frozen=True)
class Bar:
    name: str
    value: float | None
    label: str
    style: str = "measured"
    """Classes of the style sheet: the evidence, and a role or `unranked`."""
    interval: tuple[float, float] | None = None


def bars(rows: Sequence[Bar]) -> str:
    """From zero, on one scale. An interval that runs far past the longest bar is cut, and loses its end."""
    longest = max((row.value or 0.0 for row in rows), default=0.0)
    scale = min(max([longest, *(row.interval[1] for row in rows if row.interval)]), 1.3 * longest) or 1.0
    drawn = []
    for row in rows:
        marks = f'<i class="{row.style}" style="width:{row.value / scale:.2%}"></i>' if row.value else ""
        if row.interval:
            low, high = (min(end / scale, 1.0) for end in row.interval)
            cut = ' class="cut"' * (row.interval[1] > scale)
            marks += f'<u{cut} style="left:{low:.2%};width:{high - low:.2%}"></u>'
        drawn.append(f"<div><b>{text(row.name)}</b><span>{marks}</span><em>{text(row.label)}</em></div>")
    return f'<div class="bars">{"".join(drawn)}</div>' if rows else ""


def legend(names: Iterable[tuple[str, str]]) -> str:
    """Each is a name and a class that sets its colour."""
    body = "".join(f'<span><i class="{style}"></i>{text(name)}</span>' for name, style in names)
    return f'<div class="legend">{body}</div>'


@dataclass(frozen=True)
class Series:
    name: str
    style: str
    points: Sequence[tuple[float, float]]
    ranges: Sequence[tuple[float, float, float]] = ()
    """An x, and the low and high ends of a whisker there."""


def colour(index: int) -> str:
    return f"c{index % COLOURS}" + " dashed" * (index // COLOURS % 2)


def lines(series: Sequence[Series], x_title: str, labels: Mapping[float, str] | None = None, zero: bool = False) -> str:
    """`labels` names the places on an x axis of categories."""
    if not (series := [one for one in series if one.points]):
        return ""
    xs = [x for one in series for x, _ in one.points] + list(labels or ())
    ys = [y for one in series for _, y in one.points] + [y for one in series for _, *ends in one.ranges for y in ends]
    ticks = _ticks(min([*ys, *[0.0] * zero]), max([*ys, *[0.0] * zero]))
    margin = 0.4 if labels or min(xs) == max(xs) else 0.0
    left, right = min(xs) - margin, max(xs) + margin

    def across(x: float) -> str:
        return f"{LEFT + (x - left) / (right - left) * (WIDTH - LEFT - RIGHT):.1f}"

    def up(y: float) -> str:
        return f"{HEIGHT - BOTTOM - (y - ticks[0]) / (ticks[-1] - ticks[0]) * (HEIGHT - BOTTOM - TOP):.1f}"

    parts = [f'<path class="grid" d="{"".join(f"M{LEFT} {up(y)}H{WIDTH - RIGHT}" for y in ticks)}"/>']
    parts += [f'<text class="y" x="{LEFT - 6}" y="{up(y)}">{_short(y)}</text>' for y in ticks]
    places = list((labels or {x: f"{x:g}" for x in _ticks(left, right) if left <= x <= right and x % 1 == 0}).items())
    places = places[:: math.ceil(len(places) / 6) or 1]
    room = 48 // max(len(places), 1)
    for x, label in places:
        short = label if len(label) <= room else f"…{label[1 - room :]}"
        parts.append(f'<text x="{across(x)}" y="{HEIGHT - BOTTOM + 16}">{text(short)}</text>')
    parts.append(f'<text x="{(LEFT + WIDTH - RIGHT) / 2}" y="{HEIGHT - 4}">{text(x_title)}</text>')
    for one in series:
        path = " ".join(f"{across(x)},{up(y)}" for x, y in _thinned(one.points))
        dots = "".join(f"M{across(x)} {up(y)}h0" for x, y in one.points) if len(one.points) <= 24 else ""
        whiskers = "".join(f"M{across(x)} {up(low)}V{up(high)}" for x, low, high in one.ranges)
        marks = f'<polyline points="{path}"/><path class="dots" d="{dots}"/><path d="{whiskers}"/>'
        parts.append(f'<g class="{one.style}"><title>{text(one.name)}</title>{marks}</g>')
    drawing = f'<svg class="lines" viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{"".join(parts)}</svg>'
    return drawing + legend((one.name, one.style) for one in series)


def _thinned(points: Sequence[tuple[float, float]]) -> Sequence[tuple[float, float]]:
    """No more points than can be seen, with every spike kept."""
    if len(points) <= WIDTH:
        return points
    size = math.ceil(2 * len(points) / WIDTH)
    runs = (sorted(points[at : at + size], key=lambda point: point[1]) for at in range(0, len(points), size))
    return [point for run in runs for point in sorted({run[0], run[-1]})]


def _ticks(low: float, high: float) -> list[float]:
    """Round values that enclose the range."""
    span = max(high - low, abs(high) * 1e-4, 1e-12) if high > low else abs(high) or 1.0
    power = 10.0 ** math.floor(math.log10(span / 4))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= span / 4)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.5g}{suffix}"
    return f"{value:.6g}"
