"""Every aioze name in the porting tables exists, with the keywords and aspects that it is given."""

import ast
import inspect
import re

import pytest
from support import ROOT

import aioze

pytestmark = pytest.mark.once

OWNERS = {
    "aioze": aioze,
    "buffer": aioze.Buffer,
    "device": aioze.Device,
    "event": aioze.Event,
    "graph": aioze.Graph,
    "info": aioze.DeviceInfo,
    "kernel": aioze.Kernel,
    "module": aioze.Module,
    "node": aioze.Node,
    "operation": aioze.Operation,
    "queue": aioze.Queue,
}


def resolve(node):
    """Return the member that an expression names. Raise if it, or a keyword of it, is unknown."""
    if isinstance(node, ast.Name):
        return OWNERS[node.id]
    if isinstance(node, ast.Subscript):
        return resolve(node.value).__getitem__
    if isinstance(node, ast.Attribute):
        owner = resolve(node.value)
        return getattr(aioze.devices()[0] if owner is aioze.DeviceInfo else owner, node.attr)
    function = resolve(node.func)
    inspect.signature(function).bind_partial(**{each.arg: None for each in node.keywords})
    if function.__name__ == "has":
        function(node.args[0].value)
    return function


def check(code):
    if code.isupper():
        assert any(f'"{code}"' in path.read_text() for path in (ROOT / "aioze").rglob("*.py"))
    else:
        resolve(ast.parse(code, mode="eval").body)


def test_every_name_exists():
    lines = (ROOT / "docs" / "porting.md").read_text().splitlines()
    rows = [line.strip("|").split("|") for line in lines if line.startswith("| ")]
    assert {len(row) for row in rows} == {2, 4}
    cells = [row[3] for row in rows if len(row) == 4 and row[3] != " aioze "]
    assert len(cells) > 80
    for cell in cells:
        names = re.findall(r"`([^`]+)`", cell)
        assert names or "**none**" in cell, cell
        for code in names:
            check(code)


@pytest.mark.parametrize(
    "code", ["device.malloc()", "queue.launch(grid=1)", "stream.idle", "info.has('fp8')", "AIOZE_X"]
)
def test_a_wrong_name_is_noticed(code):
    with pytest.raises((AttributeError, TypeError, KeyError, ValueError, AssertionError)):
        check(code)
