"""The reference is generated from docstrings, and users' type checkers read the annotations."""

import inspect
import json
import re
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
from snippets import as_program, code_in
from support import ROOT, require, run_python

import aioze

pytestmark = pytest.mark.once

MODULES = ["", ".blocking", ".blocking.files", ".files", ".serving", ".testing", ".tracing"]


def members_of(name, value):
    """Yield the value, and for a class the public methods and properties that aioze gave it."""
    yield name, value
    for key in dir(value) if inspect.isclass(value) else ():
        owner = next(each for each in value.__mro__ if key in vars(each))
        member = vars(owner)[key]
        is_code = isinstance(member, property) or inspect.isroutine(member)
        if is_code and not key.startswith("_") and owner.__module__.startswith(("aioze", __name__)):
            yield f"{name}.{key}", member


def gaps_in(name, value):
    for label, member in members_of(name, value):
        text = member.__doc__ or ""
        if not text.strip():
            yield f"{label} has no docstring"
        elif inspect.isfunction(member) and not re.search(r"[Rr]aise|Error", text):
            yield f"{label} does not say what it raises"
        elif inspect.iscoroutinefunction(member) and "cancel" not in text.lower():
            yield f"{label} does not say what cancelling does"


@pytest.mark.parametrize("suffix", MODULES)
def test_every_public_member_says_what_it_raises_and_what_cancelling_does(suffix):
    module = import_module(aioze.__name__ + suffix)
    public = {name: getattr(module, name) for name in module.__all__}
    assert [gap for each in public.items() if callable(each[1]) for gap in gaps_in(*each)] == []


def test_gaps_are_found():
    class Sample:
        @property
        def bare(self): ...
        def quiet(self):
            """Do it."""

        async def slow(self):
            """It raises nothing."""

    assert list(gaps_in("Sample", Sample)) == [
        "Sample has no docstring",
        "Sample.bare has no docstring",
        "Sample.quiet does not say what it raises",
        "Sample.slow does not say what cancelling does",
    ]


@pytest.fixture
def user_code(tmp_path):
    """A folder with typed_user.py, and each of the tutorial's snippets as a program."""
    (tmp_path / "typed_user.py").write_text((ROOT / "tests" / "typed_user.py").read_text())
    for number, code in enumerate(code_in(ROOT / "docs" / "tutorial.md")):
        (tmp_path / f"tutorial_{number}.py").write_text(as_program(code))
    return tmp_path


def test_a_users_code_passes_strict_mypy(user_code):
    require(find_spec("mypy"), "mypy")
    done = run_python("-m", "mypy", "--strict", user_code, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_users_code_passes_strict_pyright(user_code):
    require(find_spec("basedpyright"), "basedpyright")
    (readme,) = code_in(ROOT / "README.md")  # It has no annotations, which strict mode demands.
    (user_code / "readme.py").write_text(f"# pyright: standard\n{readme}")
    settings = {
        "typeCheckingMode": "strict",
        "extraPaths": [str(ROOT)],
        "enableTypeIgnoreComments": True,
        "reportUnnecessaryTypeIgnoreComment": "error",
    }
    (user_code / "pyrightconfig.json").write_text(json.dumps(settings))
    done = run_python("-m", "basedpyright", "--pythonpath", sys.executable, cwd=user_code)
    assert done.returncode == 0, done.stdout + done.stderr
