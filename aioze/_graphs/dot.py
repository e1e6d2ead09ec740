"""Writes a graph's calls in Graphviz's DOT language."""

from collections import defaultdict

from .._commands.labels import label
from .._commands.runtime import Runtime
from .._order.command import Command
from .._order.hazards import Ledger
from .calls import Call


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def to_dot(runtime: Runtime, calls: list[Call]) -> str:
    commands = [call.plan(runtime, *call.arguments) for call in calls]
    numbers: dict[Call | Command, int] = {call: n for n, call in enumerate(calls)}
    numbers |= {command: n for n, command in enumerate(commands)}
    ledgers: defaultdict[object, Ledger] = defaultdict(Ledger)
    lines = ["digraph aioze {", "  node [shape=box];"]
    edges = []
    for n, (call, command) in enumerate(zip(calls, commands, strict=True)):
        line = f'n{n} [label="{_escaped(label(command))}"];'
        for closer in reversed(call.subgraphs):
            line = f"subgraph cluster_{numbers[closer]} {{ {line} }}"
        lines.append(f"  {line}")
        earlier: list[Command] = []
        for regions, writes in ((command.writes, True), (command.reads, False)):
            for each in regions:
                ledger = ledgers[each.allocation]
                ledger.add(command, each.low, each.high, writes or each.exclusive, earlier)
        sources = {numbers[other]: "" for other in earlier}
        sources |= {numbers[other]: " [style=dashed]" for other in (*call.needs, *call.follows)}
        edges += [f"  n{source} -> n{n}{style};" for source, style in sorted(sources.items())]
    return "\n".join([*lines, *edges, "}", ""])
