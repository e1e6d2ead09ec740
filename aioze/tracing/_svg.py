"""Draws spans as a timeline in SVG."""

import math
from html import escape

from ._spans import Span, rows

# These lengths are in pixels.
_WIDTH, _LEFT_MARGIN, _RIGHT_MARGIN, _TOP_MARGIN = 900, 170, 30, 4
_ROW_HEIGHT = 20
_BASELINE = 14  # from the top of a row to the foot of its text
_BAR_GAP, _THINNEST_BAR = 0.5, 0.7

_COLOURS = {"launch": "#2a6fbb", "replay": "#2a6fbb", "memcpy": "#d9822b", "fill": "#3f9a5b"}
_OTHER_COLOUR, _FAILED_COLOUR = "#8a8f98", "#c9302c"


def _tick_interval(duration: float) -> float:
    """Return a round interval that cuts the duration into ten parts or fewer."""
    power = 10.0 ** math.floor(math.log10(duration / 10))
    return next(power * n for n in (1, 2, 5, 10) if power * n * 10 >= duration)


def _bar(span: Span, left: float, top: int, pixels_per_second: float) -> str:
    seconds = span.ended - span.started
    width = max(seconds * pixels_per_second - _BAR_GAP, _THINNEST_BAR)
    colour = _FAILED_COLOUR if span.error else _COLOURS.get(span.name.split()[0], _OTHER_COLOUR)
    tooltip = f"{span.name}, {seconds * 1e3:.3f} ms, from {span.task}"
    return (
        f'<rect x="{left:.1f}" y="{top + 2}" width="{width:.1f}" height="{_ROW_HEIGHT - 4}" '
        f'fill="{colour}"><title>{escape(tooltip)}</title></rect>'
    )


def _axis(duration: float, bottom: int, pixels_per_second: float) -> list[str]:
    """Return a vertical line across the rows for each tick, with the tick's time below it."""
    interval = _tick_interval(duration)
    shapes = []
    for n in range(int(duration / interval) + 1):
        left = _LEFT_MARGIN + n * interval * pixels_per_second
        text = f"{n * interval * 1e3:.6g} ms"
        shapes += [
            f'<path d="M{left:.1f} {_TOP_MARGIN + _ROW_HEIGHT}V{bottom + 3}" stroke="#ddd"/>',
            f'<text x="{left:.1f}" y="{bottom + 16}" text-anchor="middle">{text}</text>',
        ]
    return shapes


def draw(spans: list[Span]) -> str:
    """Return the picture: each device's name, then its rows of bars, and the time axis below."""
    origin = min((span.started for span in spans), default=0.0)
    duration = max(max((span.ended for span in spans), default=0.0) - origin, 1e-6)
    pixels_per_second = (_WIDTH - _LEFT_MARGIN - _RIGHT_MARGIN) / duration
    shapes = []
    top = _TOP_MARGIN
    previous_device = None
    for (device, name), row in rows(spans).items():
        if device != previous_device:
            heading = escape(device)
            shapes.append(f'<text x="6" y="{top + _BASELINE}" font-weight="bold">{heading}</text>')
            top += _ROW_HEIGHT
            previous_device = device
        shapes.append(f'<text x="6" y="{top + _BASELINE}">{escape(name)}</text>')
        for span in row:
            left = _LEFT_MARGIN + (span.started - origin) * pixels_per_second
            shapes.append(_bar(span, left, top, pixels_per_second))
        top += _ROW_HEIGHT
    size = f'width="{_WIDTH}" height="{top + _ROW_HEIGHT + _TOP_MARGIN}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    axis = _axis(duration, top, pixels_per_second)
    return "\n".join([head, f'<rect {size} fill="white"/>', *axis, *shapes, "</svg>", ""])
