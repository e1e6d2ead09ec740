"""Draws a timeline."""

import math
from html import escape

from ._spans import Span, rows

_WIDTH, _MARGIN, _ROW = 900, 170, 20
_COLOURS = {"launch": "#2a6fbb", "replay": "#2a6fbb", "memcpy": "#d9822b", "fill": "#3f9a5b"}
_OTHER, _FAILED = "#8a8f98", "#c9302c"


def _tick(length: float) -> float:
    """A round step that cuts the length into ten parts or fewer."""
    power = 10.0 ** math.floor(math.log10(length / 10))
    return next(power * n for n in (1, 2, 5, 10) if power * n * 10 >= length)


def draw(spans: list[Span]) -> str:
    origin = min((span.started for span in spans), default=0.0)
    length = max(max((span.ended for span in spans), default=0.0) - origin, 1e-6)
    scale, shapes, top, shown = (_WIDTH - _MARGIN - 30) / length, [], 4, None
    for (device, name), row in rows(spans).items():
        if device != shown:
            shapes.append(f'<text x="6" y="{top + 14}" font-weight="bold">{escape(device)}</text>')
            top, shown = top + _ROW, device
        shapes.append(f'<text x="6" y="{top + 14}">{escape(name)}</text>')
        for span in row:
            left, seconds = _MARGIN + (span.started - origin) * scale, span.ended - span.started
            colour = _FAILED if span.error else _COLOURS.get(span.name.split()[0], _OTHER)
            tip = f"{span.name}, {seconds * 1e3:.3f} ms, from {span.task}"
            shapes.append(
                f'<rect x="{left:.1f}" y="{top + 2}" width="{max(seconds * scale - 0.5, 0.7):.1f}" '
                f'height="{_ROW - 4}" fill="{colour}"><title>{escape(tip)}</title></rect>'
            )
        top += _ROW
    step, axis = _tick(length), []
    for n in range(int(length / step) + 1):
        left = _MARGIN + n * step * scale
        axis.append(f'<path d="M{left:.1f} {_ROW + 4}V{top + 3}" stroke="#ddd"/>')
        text = f"{n * step * 1e3:.6g} ms"
        axis.append(f'<text x="{left:.1f}" y="{top + 16}" text-anchor="middle">{text}</text>')
    size = f'width="{_WIDTH}" height="{top + _ROW + 4}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *axis, *shapes, "</svg>", ""])
