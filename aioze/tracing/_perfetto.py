"""Chrome's trace event format, which Perfetto reads."""

from typing import Any

from ._spans import Span, rows


def events(spans: list[Span]) -> list[dict[str, Any]]:
    """A device is a process, a row is a thread, and a dependency is a flow."""
    origin = min((span.submitted for span in spans), default=0.0)
    found: list[dict[str, Any]] = []
    processes: dict[str, int] = {}
    starts: dict[int, dict[str, Any]] = {}

    def microseconds(moment: float) -> float:
        return round((moment - origin) * 1e6, 3)

    for thread, ((device, name), row) in enumerate(rows(spans).items(), 1001):
        where = {"pid": processes.setdefault(device, len(processes) + 1), "tid": thread}
        for what, text in (("process_name", device), ("thread_name", name)):
            found.append({"ph": "M", "name": what, "args": {"name": text}, **where})
        for span in row:
            start = starts[span.serial] = {"ts": microseconds(span.started), **where}
            facts = {"task": span.task, "source": span.place}
            facts["waited"] = f"{(span.started - span.submitted) * 1e6:.1f} us"
            facts |= {} if span.error is None else {"error": span.error}
            length = round(microseconds(span.ended) - start["ts"], 3)
            found.append({"ph": "X", "name": span.name, "dur": length, "args": facts, **start})
    arrows = ((other, span.serial) for span in spans for other in span.waited_for)
    for number, (source, target) in enumerate(each for each in arrows if each[0] in starts):
        flow = {"name": "waits for", "cat": "order", "id": number}
        found.append({"ph": "s", **flow, **starts[source]})
        found.append({"ph": "f", "bp": "e", **flow, **starts[target]})
    return found
