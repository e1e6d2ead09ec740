"""Intel's real GPU driver, in its recording mode, accepts the calls about programs."""

import pytest
from recording import run_recorded

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver]

SCRIPT = """
    from aioze._programs import build

    CALLER = '''
    int twice(int);
    global int total = 5;
    kernel void k(global int *x, local int *tile) { x[0] = total += twice(tile[x[1]]); }'''
    SPECIALIZED = '''
    int __attribute__((overloadable)) __spirv_SpecConstant(int id, int fallback);
    kernel __attribute__((reqd_work_group_size(8, 1, 1))) void s(global int *x) {
        x[get_global_id(0)] = __spirv_SpecConstant(1, 9);
    }'''

    async def main():
        async with open_played() as device:
            x, host = await device.empty(64, "i4"), await device.empty(4, "i4", kind="host")
            caller = await device.compile(CALLER, partial=True)
            library = await device.compile("int twice(int n) { return 2 * n; }", partial=True)
            try:
                await device.link(caller)
            except aioze.BuildError as error:
                print("=", str(error).splitlines()[0])
            linked = await device.link(caller, library)
            bare = device._lifetime.context.modules.native_binary(linked._loaded.resident.native)
            for module in linked, await device.load(await linked.native_binary()):
                total = module.variable("total", np.int32)
                await device.memcpy(total, np.int32([1]))
                await device.fill(total, 2)
                await device.launch(module["k"], 8, x, aioze.Local(64), reaches=[x, host])
                print("=", module.variables, (await device.to_host(total)).shape)
            print("=", list(await device.load(bare)))
            s = (await device.compile(SPECIALIZED))["s"]
            print("=", s.required_group, s.sub_group_size in device.info.sub_group_sizes)
            await device.launch(s, 8, x, constants={1: 2}, offset=8, cache="data")
            print("=", linked["k"].max_cooperative_groups(8, aioze.Local(64)) >= 1)
            size = 8 * min(2, s.max_cooperative_groups(8))  # Some chips take only one group.
            await aioze.gather(*[device.launch(s, size, x, cooperative=i == 1) for i in range(3)])
            wide = build.variant(device._lifetime.context, s._loaded.blueprint, {}, True, False)
            print("=", *wide.kernels)
    asyncio.run(main())
"""

EXPECTED = [
    "the program has unresolved names: 'twice'",
    "('total',) (1,)",
    "('total',) (1,)",
    "['k']",
    "(8, 1, 1) True",
    "True",
    "s",
]


def answers(printed):
    """Return the lines that the script marks with "= ", since the driver prints too."""
    return [line[2:].rstrip(":") for line in printed.splitlines() if line.startswith("= ")]


@pytest.mark.parametrize("chip", ["tgllp", "dg1"])
def test_recording_mode(tmp_path, chip):
    assert answers(run_recorded(SCRIPT, tmp_path, chip)) == EXPECTED
