"""The blocking mode has every public call of the awaitable one, with the same parameters."""

import inspect

import pytest

import aioze
from aioze import blocking

pytestmark = pytest.mark.once

PUBLIC = {name: getattr(each, name) for each in (aioze, aioze.tracing) for name in each.__all__}
NAMES = [name for name, value in PUBLIC.items() if not inspect.ismodule(value)]
RENAMED = {"aclose": "close", "__aenter__": "__enter__", "__aexit__": "__exit__"}
RENAMED["__aiter__"] = "__iter__"
PROTOCOLS = {*RENAMED, *RENAMED.values(), "__getitem__", "__iter__", "__len__", "__contains__"}
SHARED_FUNCTIONS = {"bincount", "current_stream", "devices", "fuse", "grid", "top_k"}
# A blocking subclass may inherit only methods that work from any thread.
INHERITED = {
    "Operation": {"done", "profile"},
    "Event": {"done", "profile"},
    "Node": {"result"},
    "Trace": {"save_perfetto", "save_svg"},
    "Module": {"__iter__"},
}


def members(kind):
    names = (name for name in dir(kind) if not name.startswith("_") or name in PROTOCOLS)
    return {name: inspect.getattr_static(kind, name) for name in names}


def parameters(function):
    return [
        (each.name, each.kind, each.default, str(each.annotation).removeprefix("operation."))
        for each in inspect.signature(function).parameters.values()
    ]


def needs_the_loop(member):
    function = member.fget if isinstance(member, property) else member
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        return True
    return hasattr(function, "__code__") and "check_loop" in function.__code__.co_names


def drift(original, mirror, inherited=()):
    """List what keeps the class `mirror` from being the blocking counterpart of `original`."""
    found, counterparts = [], members(mirror)
    for name, member in members(original).items():
        counterpart = counterparts.pop(RENAMED.get(name, name), None)
        if counterpart is None:
            found.append(f"{name} is missing")
        elif counterpart is member:
            if needs_the_loop(member) or (callable(member) and name not in inherited):
                found.append(f"{name} is inherited")
        elif callable(member) != callable(counterpart):
            found.append(f"{name} is another kind of member")
        elif callable(member) and parameters(member) != parameters(counterpart):
            found.append(f"{name} has other parameters")
    return found + [f"{name} is extra" for name in counterparts]


@pytest.mark.parametrize("name", NAMES)
def test_every_public_name_has_its_counterpart(name):
    original, mirror = PUBLIC[name], getattr(blocking, name, None)
    if inspect.isfunction(original):
        assert name in SHARED_FUNCTIONS or parameters(mirror) == parameters(original)
    elif mirror is None:
        assert not [name for name, member in members(original).items() if needs_the_loop(member)]
    else:
        assert drift(original, mirror, INHERITED.get(name, ())) == []


def test_drift_is_found():
    class Grown(aioze.Queue):
        async def flush(self): ...
        def fill(self, dst, value, *, after=None, pattern=None): ...

    class Heir(aioze.Node):
        def extra(self): ...

    assert drift(Grown, blocking.Queue) == ["fill has other parameters", "flush is missing"]
    assert drift(aioze.Node, Heir, {"result"}) == ["update is inherited", "extra is extra"]


def test_a_coroutine_is_never_mirrored_as_a_plain_call():
    for name in set(aioze.__all__) & set(blocking.__all__):
        original, mirror = getattr(aioze, name), getattr(blocking, name)
        for key, member in members(original).items() if inspect.isclass(original) else ():
            if inspect.iscoroutinefunction(member) and not key.startswith("_"):
                assert "on_loop" not in getattr(mirror, RENAMED.get(key, key)).__code__.co_names


def test_help_shows_the_awaitable_calls_docstring():
    assert blocking.Device.memcpy.__doc__ == aioze.Device.memcpy.__doc__
    assert "memory_limit" in blocking.open_device.__doc__
    assert "async" not in blocking.open_device.__doc__
