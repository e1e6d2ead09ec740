"""`printf` prints what OpenCL C specifies."""

import struct

import pytest
from support import run_script

from aioze._programs import ptx, ptx_printf

pytestmark = pytest.mark.once

SIXTEEN = ",".join(map(str, range(16)))
WIDE = ",".join(["1000000000"] * 3)
# The format, its arguments, and what they print.
CASES = [
    ("%hhd %hhu %hd %hx %s", '200, 300, 40000, -1, "a"', "-56 44 -25536 ffff a"),
    ("%v3hhd %c %v2hd", "(char3)(-1, 2, -3), 'x', (short2)(-4, 5)", "-1,2,-3 x -4,5"),
    ("%d %.1v3hlf %s", '1, (float3)(0.5f, 1, 2), "b"', "1 0.5,1.0,2.0 b"),
    (
        "%#v2lx %03v4hlu 9%%",
        "(ulong2)(1UL << 40, 1), (uint4)(7)",
        "0x10000000000,0x1 007,007,007,007 9%",
    ),
    ("%v3hld %v3lx %d", "(int3)(x[0], -2, 3), (ulong3)(1UL << 36), 4", f"0,-2,3 {WIDE} 4"),
    ("5%% of %d", "20", "5% of 20"),
    ("%g %v2lg %ld", "0.25f, (double2)(1e10, -2), -(1L << 33)", "0.25 1e+10,-2 -8589934592"),
    ("%.1F %s", '1.5f, "%v2hd"', "1.5 %v2hd"),
    (
        "%v16hhu %v16hd %v16hlu %s",
        f'(uchar16)({SIXTEEN}), (short16)({SIXTEEN}), (uint16)({SIXTEEN}), "c"',
        f"{SIXTEEN} {SIXTEEN} {SIXTEEN} c",
    ),
]
CODES = {"s8": "b", "u8": "B", "s16": "h", "u16": "H", "s32": "i", "u32": "I", "s64": "q"}
CODES |= {"u64": "Q", "f16": "e", "f32": "f", "f64": "d"}


def test_vectors_and_small_integers_among_other_arguments():
    calls = "".join(f'x[0] |= printf("{text}\\n", {values});' for text, values, _ in CASES)
    script = f"""
        async def main():
            async with aioze.open_device() as device:
                module = await device.compile({f"kernel void k(global int *x) {{ {calls} }}"!r})
                await device.launch(module["k"], 1, x := await device.zeros(1, "i4"))
                print((await device.to_host(x))[0])
        asyncio.run(main())
    """
    assert run_script(script).splitlines() == [*(printed for _, _, printed in CASES), "0"]


@pytest.mark.parametrize(
    ("text", "packing", "values", "printed"),
    [
        (b"%hhd %hu %ld", "iiq", (200, -1, -5), b"-56 65535 -5"),
        (b"%d %v3hlf %d", "i12x3f4xi", (1, 2, 3, 4, 5), b"1 2.000000,3.000000,4.000000 5"),
        (b"%v2hhx %.1f %.1v2hf%%", "2B6xd2e", (10, 255, 0.5, 1, 2), b"a,ff 0.5 1.0,2.0%"),
        (b"%*d %v2ld", "ii8x2q", (3, 7, -1, 1 << 40), b"  7 -1,1099511627776"),
        (b"%v16hhu%v16hhu%v2hhu", "34B", (1,) * 34, b"1," * 15 + b"11," + b"1," * 14 + b"11,1"),
    ],
)
def test_what_cuda_is_given_instead(text, packing, values, printed):
    packed, output = struct.pack("=" + packing, *values), b""
    for call in ptx_printf._calls(text):
        assert len(call.values) <= 32 and b"v" not in call.text and b"h" not in call.text
        found = (struct.unpack_from(CODES[type_], packed, at)[0] for at, type_ in call.values)
        output += call.text.replace(b"ll", b"") % tuple(found)
    assert output == printed


def test_every_call_goes_through_the_adapter():
    text = """.target sm_90, texmode_independent
.func  (.param .b32 func_retval0) vprintf
(.param .b64 vprintf_param_0, .param .b64 vprintf_param_1)
;
.global .align 1 .b8 _$_str[5] = {37, 104, 104, 100};
.global .align 1 .b8 _$_str$1[3] = {37, 100};
.entry k() { call.uni (retval0),
    vprintf, (param0, param1); }"""
    binary = ptx.read(text.encode())
    kernel, _, adapter = binary.data.decode().partition(".entry k")[2].partition(".func")
    assert "aioze_printf, (param0" in kernel and "vprintf" not in kernel
    assert "%long, _$_str;" in adapter and "_$_str$1" not in adapter
    assert (binary.prints, binary.shares_state) == (True, False)
