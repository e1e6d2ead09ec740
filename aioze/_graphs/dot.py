"""Writes a graph's steps in Graphviz's DOT language."""

from collections import defaultdict

from .._commands.command import Command
from .._commands.hazards import Ledger
from .._commands.labels import label
from .._commands.scheduler import Scheduler
from .steps import Step


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def to_dot(scheduler: Scheduler, steps: list[Step]) -> str:
    commands = [step.plan(scheduler, *step.arguments) for step in steps]
    numbers: dict[Step | Command, int] = {step: n for n, step in enumerate(steps)}
    numbers |= {command: n for n, command in enumerate(commands)}
    ledgers: defaultdict[object, Ledger] = defaultdict(Ledger)
    lines, edges = ["digraph aioze {", "  node [shape=box];"], []
    for n, (step, command) in enumerate(zip(steps, commands, strict=True)):
        line = f'n{n} [label="{_escaped(label(command))}"];'
        for closer in reversed(step.within):
            line = f"subgraph cluster_{numbers[closer]} {{ {line} }}"
        lines.append(f"  {line}")
        earlier: list[Command] = []
        for regions, writes in ((command.writes, True), (command.reads, False)):
            for each in regions:
                ledger = ledgers[each.allocation]
                ledger.add(command, each.low, each.high, writes or each.exclusive, earlier)
        sources = {numbers[other]: "" for other in earlier}
        sources |= {numbers[other]: " [style=dashed]" for other in (*step.needs, *step.follows)}
        edges += [f"  n{source} -> n{n}{style};" for source, style in sorted(sources.items())]
    return "\n".join([*lines, *edges, "}", ""])
