"""The fuzzer's targets.

A target takes any bytes, and returns whether its parser accepted them. It catches only the error
that the parser promises, so that any other exception is a finding.
"""

import ctypes
import hashlib
import os
import shlex
import struct
import subprocess
import tempfile
from functools import cache, wraps
from pathlib import Path

import aioze
from aioze._programs import cache as kernel_cache
from aioze._programs import compilers, elf, link_faults, ptx, saved, spirv
from aioze._programs.binary import Binary
from aioze._programs.blueprint import Blueprint, Unit

SOURCE = """
/* a comment */
typedef struct { char tag; float weights[3]; } record;
int __attribute__((overloadable)) __spirv_SpecConstant(int id, int fallback);
int twice(int);
global int total;
kernel void none(void) { printf("text"); }
kernel __attribute__((reqd_work_group_size(4, 2, 1)))
void k(global const float4 *x, local int *tile, record r, short2 v, double d) {
    total = twice(__spirv_SpecConstant(1, 2));
}
"""
PTX = b""".version 8.0
.target sm_90, texmode_independent
.address_size 64
// .globl k
.func (.param .b32 func_retval0) vprintf(.param .b64 a, .param .b64 b);
.extern .shared .align 16 .b8 dynamic[];
.visible .global .align 4 .u32 total = 5;
.entry k(.param .u64 .ptr .const .align 4 p0, .param .u64 .ptr .shared .align 4 p1,
    .param .align 8 .b8 p2[16], .param .f32 p3)
.reqntid 4, 2
{
    mov.b32 %r1, %envreg3;
    mov.u64 %rd2, dynamic;
    ld.param.u64 %rd1, [p1];
}
.metadata_section {
.metadata 0 { "cl_kernel_arg_info", "k", .metadata_index 1 .metadata_index 2 .metadata_index 3 }
.metadata 1 { "cl_kernel_arg_name", "x", "tile", "v", "a" }
.metadata 2 { "cl_kernel_arg_type", "float*", "int*", "float4", "float" }
.metadata 3 { "cl_kernel_arg_type_qual", "const", "", "", "" }
}
"""
KEY, PAYLOAD = "0" * 64, b"a program"

scratch = tempfile.TemporaryDirectory(prefix="aioze-fuzz-")
TARGETS = {}


def target(seed, refusal=aioze.BuildError):
    """Register a target. `seed` returns a valid input, and `refusal` is the promised error."""

    def register(function):
        @wraps(function)
        def run(data):
            try:
                return function(data) is not False
            except refusal:
                return False

        TARGETS[function.__name__] = run, seed
        return run

    return register


@cache
def compiled():
    compiler = next(compilers.for_opencl(aioze.devices("cpu")[0]._hardware))
    return compiler.compile(SOURCE, ["-cl-kernel-arg-info"])


def check_signatures(binary):
    """Check what a launch needs: it packs each size in 32 bits, and divides by the alignment."""
    for signature in binary.signatures.values():
        for each in signature.parameters:
            assert 0 < each.size < 1 << 32, each
            assert each.alignment > 0, each


@target(compiled)
def spirv_in_python(data):
    check_signatures(spirv.read(data))


@cache
def c_reader():
    here, library = Path(__file__).parent, f"{scratch.name}/spirv_target.so"
    checks = "-fsanitize=undefined -fsanitize-undefined-trap-on-error"
    command = shlex.split(os.environ.get("AIOZE_FUZZ_CC", f"cc {checks}"))
    flags = ["-std=gnu11", "-D_GNU_SOURCE", "-g", "-shared", "-fPIC"]
    subprocess.run([*command, *flags, here / "spirv_target.c", "-o", library], check=True)
    return ctypes.CDLL(library).read_spirv


@target(compiled)
def spirv_in_c(data):
    return bool(c_reader()(data, ctypes.c_size_t(len(data))))


@target(lambda: PTX)
def ptx_text(data):
    link_faults.explain([], [data.decode(errors="replace")])
    binary = ptx.read(data)
    check_signatures(binary)
    ptx.with_offset(binary.data)


def small_elf():
    names, symbols = b"\0total\0\0", bytes(24) + struct.pack("<IBBHQQ", 1, 0x11, 0, 3, 0, 4)
    header = elf.MAGIC.ljust(32, b"\0") + struct.pack("<QQ6x4H2x", 0, 120, 0, 0, 64, 4)
    sections = [(0, 0, 0, 0, 0), (3, 0, 64, 8, 0), (2, 0, 72, 48, 1), (8, 3, 0, 4, 0)]
    table = b"".join(struct.pack("<4xIQ8xQQI20x", *each) for each in sections)
    return header + names + symbols + table


@target(small_elf)
def elf_binary(data):
    assert all(name.isidentifier() for name in elf.read_variables(data))


def saved_description():
    blueprint = Blueprint((Unit(b"code", ("-flag",), {1: b"\2"}),), Binary(b""))
    return saved.pack(b"native", blueprint).partition(saved._SEPARATOR)[2][64:]


@target(saved_description)
def saved_binary(data):
    """The input is given its checksum, so that it reaches the parser."""
    checksum = hashlib.sha256(b"native" + data).hexdigest().encode()
    found = saved.unpack(b"native" + saved._SEPARATOR + checksum + data)
    assert found.units
    assert all(unit.data and all(type(x) is str for x in unit.flags) for unit in found.units)


@cache
def cache_entry():
    os.environ["AIOZE_CACHE_DIR"] = scratch.name
    kernel_cache.store(KEY, PAYLOAD)
    return Path(scratch.name, KEY).read_bytes()


@target(cache_entry, refusal=())
def cache_file(data):
    cache_entry()
    Path(scratch.name, KEY).write_bytes(data)
    sound = data[:32] == hashlib.sha256(KEY.encode() + data[32:]).digest()
    assert kernel_cache.fetch(KEY) == (data[32:] if sound else None)
    return sound


@target(lambda: f'#include "a.h"{SOURCE}'.encode(), refusal=())
def source_text(data):
    text = data.decode(errors="replace")
    kernel_cache.included_names(text)
    ptx.add_placeholders(text)
    link_faults.explain([text], [])


@target(lambda: b" CPU:0\nopencl:cpu,0.*;!level_zero:1.2.3", refusal=())
def selectors(data):
    name, _, variable = os.fsdecode(data.replace(b"\0", b"")).partition("\n")
    os.environ["ONEAPI_DEVICE_SELECTOR"] = variable
    try:
        found = aioze.devices(name)
    except ValueError as error:
        assert str(error).startswith("ONEAPI_DEVICE_SELECTOR=")
        return False
    finally:
        del os.environ["ONEAPI_DEVICE_SELECTOR"]
    wanted = name.strip().lower()
    assert all(wanted in (info.id, info.type, info.id.partition(":")[0]) for info in found)
    return bool(found)
