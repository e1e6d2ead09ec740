"""What NVIDIA's compilers give for kernels with images. Reading it needs no GPU."""

import pytest

from aioze._programs import ptx
from aioze._programs.compile_worker import renumber

pytestmark = pytest.mark.once

PTX = b"""
.version 8.0
.target sm_90
.address_size 64
.visible .entry k(.param .u64 k_param_0, .param .u64 k_param_1, .param .u64 k_param_2)
{
    ld.param.u64 %rd1, [k_param_0];
    ld.param.u64 %rd2, [k_param_1];
    ld.param.u64 %rd3, [k_param_2];
    { tex.2d.v4.u32.s32 {%r1, %r2, %r3, %r4}, [%rd3, {%r5, %r6}]; }
    sust.b.2d.b32.trap [%rd1, {%r5, %r6}], {%r1};
    st.global.u32 [%rd2], %r1;
}
.visible .entry plain(.param .u64 plain_param_0)
{
    ld.param.u64 %rd3, [plain_param_0];
}
"""


def test_a_word_is_named_for_what_its_own_kernel_does_with_it():
    names = {
        kernel: [each.type_name for each in signature.parameters]
        for kernel, signature in ptx.read(PTX).signatures.items()
    }
    assert names == {"k": ["cudaSurfaceObject_t", "", "cudaTextureObject_t"], "plain": [""]}


def test_the_headers_fetches_reach_cuda_without_a_sampler():
    opencl = PTX.replace(b"sm_90", b"sm_90, texmode_independent")
    binary = ptx.read(opencl.replace(b"[%rd3, {", b"[%rd3,%rd3,{"))
    assert b"texmode" not in binary.data and b"[%rd3,{%r5, %r6}]" in binary.data
    assert binary.offsets == "on request"


def test_nvidias_messages_get_the_lines_of_the_users_source():
    log = b"<kernel>:4:1: error\n<kernel>:1:9: note"
    assert renumber(log, "a\n#line 1\nb\nc") == b"<kernel>:2:1: error\n<aioze>:1:9: note"
    assert renumber(log, "#line 1\nb\nc\nd").startswith(b"<kernel>:3:1")
    assert renumber(log, "a\nb\nc\nd") == log
