"""The names that are blamed when NVIDIA's OpenCL linker fails without a log."""

import pytest

from aioze._programs import link_faults

pytestmark = pytest.mark.once

CALLER = "int twice(int); kernel void k(global int *x, int n) { x[0] = twice(n) + 1; }"
LIBRARY = "// int k() {}\nstatic int own() { return 2; }\nint twice(int n) { return own() * n; }"
HEAD = ".func  (.param .b32 func_retval0) {}\n(\n\t.param .b32 param_0\n)\n"
CALLS = HEAD.format("twice") + ";\n" + HEAD.format("vprintf") + ";\n.entry k(\n)\n{\n}\n"
DEFINES = "// .globl\ttwice\n" + HEAD.format("own") + "{\n}\n" + HEAD.format("twice") + "{\n}\n"
REFUSED = "ptxas fatal   : Unresolved extern function 'twice'\n"


@pytest.mark.parametrize(
    ("caller", "library", "calls", "defines"),
    [
        ("", "", CALLS, DEFINES),
        (CALLER, LIBRARY, CALLS, DEFINES),
        (CALLER, LIBRARY, REFUSED, ".version 8.0\n"),
        (CALLER, LIBRARY, "", ""),
    ],
    ids=["PTX alone", "PTX and source", "built alone", "source alone"],
)
def test_the_name_is_found(caller, library, calls, defines):
    def explain(libraries):
        return link_faults.explain(
            [caller] + [library] * libraries, [calls] + [defines] * libraries
        )

    assert explain(0) == "the program has unresolved names: 'twice'"
    assert explain(1) is None
    assert explain(2) == "more than one module defines 'twice'"


def test_a_repeated_kernel_is_found():
    source = "kernel __attribute__((reqd_work_group_size(1, 1, 1))) void k2() {}"
    for sources, evidence in [([source] * 2, [""] * 2), ([""] * 2, [".entry k2()\n{\n}"] * 2)]:
        assert link_faults.explain(sources, evidence) == "more than one module defines 'k2'"
