"""What a trace keeps of each command, and the rows that it is shown in."""

from collections import defaultdict
from dataclasses import dataclass


@dataclass(slots=True)
class Span:
    """One command in a trace. Its times are in seconds, on the host's monotonic clock."""

    sequence: int
    name: str
    device: str
    task: str
    place: str
    """The line of source that submitted the command."""
    waited_for: tuple[int, ...]
    """The sequence numbers of the commands that it followed."""
    track: str
    """Where it ran: on an engine, or as a kind of work such as "host tasks"."""
    submitted: float
    started: float = 0.0
    ended: float = 0.0
    error: str | None = None


def rows(spans: list[Span]) -> dict[tuple[str, str], list[Span]]:
    """Arrange the spans in rows, within which none overlap. A key is a device and a row's name.

    A track's first row has the track's name, and further ones are named as in "host tasks (2)".
    """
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
