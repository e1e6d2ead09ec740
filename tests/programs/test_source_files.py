"""Kernel source and options build the same, however they were saved or typed."""

from ctypes.util import find_library

import pytest
from support import require, run_script

import aioze

pytestmark = [pytest.mark.once, pytest.mark.asyncio]

SOURCE = """// Größe, 大小
#include "size é.h"
#define TWICE(x) \\
    (2 * (x))
kernel void none(void) {}
kernel void k(global int *x) {
    x[0] = TWICE(SIZE), x[1] = __LINE__, x[2] = sizeof(TEXT), x[3] = sizeof(TYPE); /* naïve */
}
"""
MACROS = ['-DTEXT="a b\\\\"', "-DTYPE=char", "-UTYPE", "-DTYPE=unsigned\tshort"]
EXPECTED = [10, 7, 5, 2]


@pytest.fixture
def options(tmp_path):
    (tmp_path / "my kernels é").mkdir()
    (tmp_path / "my kernels é/size é.h").write_bytes(b"\xef\xbb\xbf// \xe9\r\n#define SIZE 5")
    return ["-I", str(tmp_path / "my kernels é"), *MACROS]


async def test_line_ends_and_byte_order_marks(device, options):
    joined = "\ufeff" + SOURCE.replace("\n", "\n\ufeff", 1)
    for source in (joined.replace("\n", "\r\n"), SOURCE.replace("\n", "\r").strip()):
        x = await device.zeros(4, "i4")
        await device.launch((await device.compile(source, options=options))["k"], 1, x)
        assert (await device.to_host(x)).tolist() == EXPECTED


async def test_source_that_was_read_in_the_wrong_encoding(device):
    for wrong, text in [
        ("\n// é".encode("latin-1").decode(errors="surrogateescape"), "line 2 .* encoding"),
        (SOURCE.encode("utf-16").decode("latin-1"), "NUL"),
    ]:
        with pytest.raises(ValueError, match=text):
            await device.compile(wrong)


@pytest.mark.cpu_driver  # NVIDIA's compiler ignores #line in its messages.
async def test_a_macro_with_a_space_keeps_the_lines_of_errors(device):
    with pytest.raises(aioze.BuildError, match=r":2:.*nonsense"):
        await device.compile("\nint f() { return nonsense; }", options=["-DA=1 + 1", "-DB"])


@pytest.mark.cpu_driver
async def test_pocl_builds_the_source_in_a_standard_that_it_lists(options, tmp_path):
    require(find_library("pocl"), "PoCL (pocl-opencl-icd)")
    source = f"{SOURCE}#if __OPENCL_C_VERSION__ != 300\n#error PoCL lists 1.2 and 3.0\n#endif"
    script = f"""
    from aioze._programs import toolchain
    toolchain.wheel_file = lambda *args: None

    async def main():
        async with aioze.open_device() as device:
            module = await device.compile({source!a}, options={options!a})
            x = await device.zeros(4, "i4")
            await device.launch(module["k"], 1, x)
            print((await device.to_host(x)).tolist())
    asyncio.run(main())
    """
    assert run_script(script, POCL_CACHE_DIR=str(tmp_path)) == str(EXPECTED)
