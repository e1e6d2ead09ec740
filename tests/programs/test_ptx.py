"""What aioze reads from PTX and cubins, and its rewriting, checked by NVIDIA's own tools."""

import os
import re
import shutil
import subprocess

import pytest
from support import require

from aioze._programs import elf, ptx

pytestmark = pytest.mark.once

# PTX in the manner of NVIDIA's OpenCL compiler.
OPENCL = b"""
.version 8.0
.target sm_90, texmode_independent
.address_size 64
.extern .func (.param .b32 func_retval0) twice (.param .b32 twice_param_0);
.global .align 4 .u32 total = 5;
.const .align 4 .b8 primes[8] = {2, 0, 0, 0, 3, 0, 0, 0};
.global .align 1 .b8 $str[2] = {65, 0};
.visible .func (.param .b32 func_retval0) row()
{
    .reg .b32 %r<2>;
    mov.b32 %r1, %envreg4;
    st.param.b32 [func_retval0+0], %r1;
    ret;
}
.entry k(
    .param .u64 .ptr .global .align 4 k_param_0
)
.reqntid 4, 2, 1
{
    .reg .b32 %r<3>;
    .reg .b64 %rd<2>;
    ld.param.u64 %rd1, [k_param_0];
    mov.b32 %r1, %envreg3;
    mov.b32 %r2, %envreg0;
    add.s32 %r1, %r1, %r2;
    st.global.u32 [%rd1], %r1;
    ret;
}
.entry bare()
{
    ret;
}
"""
# Without optimization, references are pointers and helpers stay functions.
IMAGES = b"""
.version 8.0
.target sm_90, texmode_independent
.address_size 64
.global .samplerref nearest = { addr_mode_0 = wrap, filter_mode = nearest };
.func (.param .b32 func_retval0) width(.param .b64 width_param_0)
{
    .reg .b32 %r<2>;
    .reg .b64 %rd<2>;
    ld.param.u64 %rd1, [width_param_0];
    txq.width.b32 %r1, [%rd1];
    st.param.b32 [func_retval0+0], %r1;
    ret;
}
.func (.param .b32 func_retval0) three()
{
    st.param.b32 [func_retval0+0], 3;
    ret;
}
.entry sample(
    .param .u64 .ptr .shared .align 4 sample_param_0,
    .param .texref sample_param_1,
    .param .u64 .ptr .samplerref sample_param_2
)
.reqntid 4, 1, 1
{
    .reg .b32 %r<2>;
    .reg .f32 %f<5>;
{
    mov.u32 %r1, 0;
}
    tex.2d.v4.f32.s32 {%f1, %f2, %f3, %f4}, [sample_param_1, nearest, {%r1, %r1}];
    ret;
}
.entry paint(
    .param .surfref paint_param_0
)
{
    .reg .b32 %r<2>;
    suq.channel_order.b32 %r1, [paint_param_0];
    sust.b.2d.b32.trap [paint_param_0, {%r1, %r1}], {%r1};
    ret;
}
.entry fine(
    .param .u64 .ptr .global .align 4 fine_param_0
)
{
    .reg .b64 %rd<3>;
    ld.param.u64 %rd1, [fine_param_0];
    mov.u64 %rd2, nearest;
    st.global.u32 [%rd1], 7;
    ret;
}
"""
CUDA = """
__device__ int total = 5;
__constant__ float table[4];
extern __device__ float twice(float);
extern "C" __global__ void k(float *x) { assert(x); x[0] = twice(sinf(x[1])) + table[total++]; }
"""


def run_tool(name, *arguments, cwd):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    require(path, name)
    subprocess.run([path, "-arch=sm_90", *arguments], cwd=cwd, check=True)


def test_globals_and_linkage_of_opencl():
    binary = ptx.read(OPENCL)
    assert (binary.variables, binary.offsets) == ({"total": True}, "on request")
    assert (binary.imports, binary.exports) == ({"twice"}, {"row"})


@pytest.mark.parametrize(
    ("declaration", "shares_state"),
    [
        (".global .align 1 .b8 $str$1[2] = {65, 0};", False),
        (".const .align 4 .b8 table[16];", False),
        (".global .align 4 .u32 _ZZ1kPiE5calls;", True),
        ("    .global .attribute(.managed) .align 4 .u32 __hidden;", True),
    ],
)
def test_only_writable_globals_are_shared_state(declaration, shares_state):
    text = f".version 8.0\n{declaration}\n.entry k(.param .u64 .ptr .global .align 4 x) {{}}"
    assert ptx.read(text.encode()).shares_state == shares_state


def test_only_the_variant_reads_an_offset():
    plain = ptx.read(OPENCL).data
    variant = ptx.with_offset(plain)
    assert b"aioze" not in plain
    assert variant.count(b".b8 aioze_offset[12]\n)") == 2
    assert b"ld.shared.u32 %r1, [aioze_kept_offset+0];\n    mov.u32 %r2, 0;" in variant
    assert b"ld.shared.u32 %r1, [aioze_kept_offset+4];" in variant


def test_nothing_of_an_image_reaches_the_driver():
    binary = ptx.read(IMAGES)
    assert not re.search(rb"ref\b|\b(?:tex|txq|suq|sust)\.", binary.data)
    kinds = {name: [x.kind for x in each.parameters] for name, each in binary.signatures.items()}
    assert kinds == {
        "sample": ["local", "object", "object"],
        "paint": ["object"],
        "fine": ["pointer"],
    }
    heads = re.findall(r"\.entry (\w+)\(([^)]*)\)", binary.data.decode())
    assert {name: x.count(".param") for name, x in heads} == {"sample": 3, "paint": 1, "fine": 1}


def test_the_code_beside_an_image_is_kept():
    binary = ptx.read(IMAGES)
    assert binary.data.endswith(IMAGES[IMAGES.index(b".entry fine") :])
    assert IMAGES[IMAGES.index(b"three()") : IMAGES.index(b".entry sample")] in binary.data
    assert b".global .align 8 .b8 nearest[8];" in binary.data
    assert (binary.variables, binary.has_globals) == ({}, False)


def test_the_textures_of_cuda_c_are_kept():
    data = ptx.read(IMAGES.replace(b", texmode_independent", b"")).data
    assert b"txq.width" in data and b".param .surfref paint_param_0" in data


@pytest.mark.gpu
def test_a_module_assembles_without_its_images(tmp_path):
    plain = ptx.read(IMAGES).data
    for text in (plain, ptx.with_offset(plain)):
        (tmp_path / "k.ptx").write_bytes(text)
        run_tool("ptxas", "-c", "k.ptx", "-o", "k.cubin", cwd=tmp_path)


@pytest.mark.gpu
def test_the_rewritten_text_assembles(tmp_path):
    plain = ptx.read(OPENCL).data
    for text in (plain, ptx.with_offset(plain)):
        (tmp_path / "k.ptx").write_bytes(text)
        run_tool("ptxas", "-c", "k.ptx", "-o", "k.cubin", cwd=tmp_path)
        assert elf.read_variables((tmp_path / "k.cubin").read_bytes())["total"]


@pytest.mark.gpu
def test_globals_and_linkage_of_cuda_c(tmp_path):
    (tmp_path / "k.cu").write_text("#include <assert.h>\n" + CUDA)
    for kind in ("-ptx", "-cubin"):
        run_tool("nvcc", kind, "-rdc=true", "k.cu", cwd=tmp_path)
    binary = ptx.read((tmp_path / "k.ptx").read_bytes())
    assert binary.variables == {"total": True, "table": False}
    assert (binary.prints, binary.offsets) == (True, "never")
    assert "_Z5twicef" in binary.imports - binary.exports
    assert elf.read_variables((tmp_path / "k.cubin").read_bytes()) == binary.variables


def test_only_the_metadata_is_cut():
    metadata = b'.metadata_section {\n.metadata 0 {\n"name"\n}\n} // end of .metadata_section\n'
    data = ptx.read(OPENCL + metadata + b'.file 1 "k.cl"\n.section .debug_str {\n.b8 0\n}\n').data
    assert b'"name"' not in data and data.endswith(b'"k.cl"\n.section .debug_str {\n.b8 0\n}\n')
