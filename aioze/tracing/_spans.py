"""What a trace keeps of each command, and the rows that it is shown in."""

from collections import defaultdict
from dataclasses import dataclass


@dataclass(slots=True)
class Span:
    serial: int
    name: str
    device: str
    task: str
    place: str
    waited_for: tuple[int, ...]
    track: str
    submitted: float
    started: float = 0.0
    ended: float = 0.0
    error: str | None = None


def rows(spans: list[Span]) -> dict[tuple[str, str], list[Span]]:
    """By device and name. Spans of one track that overlap get further rows, as "name (2)"."""
    tracks: defaultdict[tuple[str, str], list[list[Span]]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span.started, span.ended)):
        track = tracks[span.device, span.track]
        row = next((row for row in track if row[-1].ended <= span.started), None)
        if row is None:
            track.append([span])
        else:
            row.append(span)
    return {
        (device, f"{name} ({n})" if n > 1 else name): row
        for (device, name), track in sorted(tracks.items())
        for n, row in enumerate(track, 1)
    }
