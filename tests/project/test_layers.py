"""Imports point down the layers of docs/architecture.md, and never form a cycle."""

import ast
from graphlib import TopologicalSorter

import pytest
from support import ROOT

pytestmark = pytest.mark.once

# From the top. A module may import from its own part of the package, and from any later one.
LAYERS = [
    "__main__",
    "_cli",
    "_bench",
    "",  # aioze/__init__.py
    "serving",
    "testing",
    "blocking",
    "tracing",
    "files",
    "_device",
    "_graphs",
    "_commands",
    "_fusion",
    "_interop",
    "_order",
    "_engine",
    "_programs",
    "_memory",
    "_loop",
    "_cpu_controls",
    "_discovery",
    "_ze",
    "_native",
    "_settings",
    "_environment",
    "_cores",
    "_errors",
    "_log",
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "aioze").rglob("*.py")
}


def imports_of(name):
    """Return aioze's modules that this one imports, even in a function or under TYPE_CHECKING."""
    package = name.split(".") if FILES[name].name == "__init__.py" else name.split(".")[:-1]
    found = set()
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            source = ".".join([*base, *filter(None, [node.module])])
            names = (f"{source}.{alias.name}" for alias in node.names)
            found |= {each if each in FILES else source for each in names}
    return found & FILES.keys() - {name}


def layer_of(name):
    return LAYERS.index([*name.split("."), ""][1])


def test_no_import_points_up():
    edges = [(name, other) for name in FILES for other in imports_of(name)]
    assert ("aioze._order.command", "aioze._engine.dispatcher") in edges
    assert [(name, other) for name, other in edges if layer_of(other) < layer_of(name)] == []


def test_no_imports_form_a_cycle():
    order = list(TopologicalSorter({name: imports_of(name) for name in FILES}).static_order())
    assert order.index("aioze._errors") < order.index("aioze")
