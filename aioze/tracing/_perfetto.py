"""Chrome's trace event format, which Perfetto reads."""

from typing import Any

from ._spans import Span, rows

# The values of an event's field "ph", which gives its type.
_METADATA, _SLICE, _FLOW_START, _FLOW_END = "M", "X", "s", "f"
_FIRST_THREAD_ID = 1001
"""Above the ids of the processes: a thread with its process's id is shown as the main thread."""


def events(spans: list[Span]) -> list[dict[str, Any]]:
    """Return a trace's events. A device is a process, a row a thread, and a dependency a flow."""
    origin = min((span.submitted for span in spans), default=0.0)
    result: list[dict[str, Any]] = []
    process_ids: dict[str, int] = {}
    starts: dict[int, dict[str, Any]] = {}  # Each span's time and thread, by its sequence number.

    def microseconds(moment: float) -> float:
        return round((moment - origin) * 1e6, 3)

    for thread_id, ((device, name), row) in enumerate(rows(spans).items(), _FIRST_THREAD_ID):
        thread = {"pid": process_ids.setdefault(device, len(process_ids) + 1), "tid": thread_id}
        for key, text in (("process_name", device), ("thread_name", name)):
            result.append({"ph": _METADATA, "name": key, "args": {"name": text}, **thread})
        for span in row:
            start = starts[span.sequence] = {"ts": microseconds(span.started), **thread}
            waited = f"{(span.started - span.submitted) * 1e6:.1f} us"
            facts = {"task": span.task, "source": span.place, "waited": waited}
            if span.error is not None:
                facts["error"] = span.error
            length = round(microseconds(span.ended) - start["ts"], 3)
            result.append({"ph": _SLICE, "name": span.name, "dur": length, "args": facts, **start})
    arrows = [(each, span.sequence) for span in spans for each in span.waited_for if each in starts]
    for number, (source, target) in enumerate(arrows):
        flow = {"name": "waits for", "cat": "order", "id": number}
        result.append({"ph": _FLOW_START, **flow, **starts[source]})
        # The binding point "e" ends the arrow at the slice that encloses its time, not the next.
        result.append({"ph": _FLOW_END, "bp": "e", **flow, **starts[target]})
    return result
