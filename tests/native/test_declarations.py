"""Our declarations against the real Level Zero headers.

AIOZE_TEST_HEADERS names another folder with ze_api.h, such as a checkout of a newer loader.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest
from support import ROOT, require

from aioze._native._binding import ffi, lib

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver]

NATIVE = ROOT / "aioze" / "_native"
HEADERS = Path(os.environ.get("AIOZE_TEST_HEADERS", "/usr/include/level_zero"))


def read(folder):
    return "".join(path.read_text() for path in sorted((NATIVE / folder).glob("*.h")))


OURS = read("ze")
FOR_SYCL = (NATIVE / "cpu" / "sycl.h").read_text()
ENTRY = r"FUNCTION\((\w+), (\w+), (\d+), (\d+)\)"
FUNCTIONS = re.findall(ENTRY, read("functions"))

# Debian 12 has the headers of API 1.4. Only these may be missing from them.
NEWER = {name for name, _, _, minor in FUNCTIONS + re.findall(ENTRY, FOR_SYCL) if int(minor) > 4}
NEWER |= set(re.findall(r"^[ }]*(\w+).*/\* since ", OURS, re.M))


@pytest.fixture
def known():
    """Tells whether to check a name: only a newer one may be missing from the real headers."""
    require((HEADERS / "ze_api.h").exists(), "the Level Zero headers (libze-dev)")
    names = set(re.findall(r"\w+", (HEADERS / "ze_api.h").read_text()))
    return lambda name: name in names or name not in NEWER


def compiles(lines):
    """Return True if the lines compile after the real headers, or else the compiler's errors."""
    source = "\n".join(["#include <stddef.h>", "#include <ze_ddi.h>", *lines])
    command = ["cc", "-fsyntax-only", "-Werror", f"-I{HEADERS}", "-xc", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    return done.stderr or done.returncode == 0


def equal(expression, value):
    return f'_Static_assert(({expression}) == {value}, "ours is {value}");'


def test_constants(known):
    lines = [equal(n, getattr(lib, n)) for n in dir(lib) if n.startswith("ZE_") and known(n)]
    assert len(lines) > 60
    assert compiles(lines) is True
    assert compiles([equal("ZE_RESULT_NOT_READY", 2)]) is not True


def test_sizes_and_offsets(known):
    lines = []
    for name in filter(known, re.findall(r"^\} (ze_\w+_t);", OURS, re.M)):
        lines.append(equal(f"sizeof({name})", ffi.sizeof(name)))
        if ffi.typeof(name).kind == "struct":
            for member, field in ffi.typeof(name).fields:
                lines.append(equal(f"offsetof({name}, {member})", field.offset))
                lines.append(equal(f"sizeof((({name} *)0)->{member})", ffi.sizeof(field.type)))
    assert len(lines) > 250
    assert compiles(lines) is True


def test_prototypes(known):
    """A compiler refuses a second declaration that differs from the first."""
    prototypes = re.findall(r"^(ze_result_t (ze\w+)\([^)]*\);)", OURS, re.M)
    assert [name for _, name in prototypes] == [name for name, *_ in FUNCTIONS]
    assert compiles([text for text, name in prototypes if known(name)]) is True


def test_what_only_other_clients_call(known):
    """Our structures get other names, and stand beside the real ones."""
    lines = [equal(*pair) for pair in re.findall(r"^ +(ZE_\w+) = (\w+),", FOR_SYCL, re.M)]
    for body, name in re.findall(r"typedef struct (\{.*?\}) (\w+);", FOR_SYCL, re.S):
        lines += [
            f"struct ours_{name} {body};",
            equal(f"sizeof({name})", f"sizeof(struct ours_{name})"),
        ]
        for member in re.findall(r"(\w+)[,;]", body):
            ours = f"offsetof(struct ours_{name}, {member})"
            lines.append(equal(f"offsetof({name}, {member})", ours))
    lines += re.findall(r"^ze_result_t ze\w+\([^)]*\);", FOR_SYCL, re.M)
    assert len(lines) > 12
    assert compiles(lines) is True


def test_dispatch_slots(known):
    lines = []
    for name, table, slot, _ in FUNCTIONS + re.findall(ENTRY, FOR_SYCL):
        struct = "ze" + re.sub("[A-Z]", lambda m: "_" + m[0].lower(), table) + "_dditable_t"
        member = "pfn" + name.removeprefix("ze").removeprefix(table.removesuffix("Exp"))
        if known(name):
            lines.append(equal(f"offsetof({struct}, {member})", 8 * int(slot)))
    assert compiles(lines) is True
