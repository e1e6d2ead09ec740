"""The CUDA bridge on a stand-in for NVIDIA's driver: two GPUs, WSL2, and a neighbour's capture."""

import re
import subprocess
import textwrap
from pathlib import Path

import pytest
from support import ROOT, run_script

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver, pytest.mark.unsanitized]

PRELUDE = """
import ctypes
cuda = ctypes.CDLL("libcuda.so.1")

def flag(name):
    return ctypes.c_int.in_dll(cuda, name)

def choose(ordinal):
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context := ctypes.c_void_p()), ordinal)
    cuda.cuCtxSetCurrent(context)

async def round_trip(device, kind="device"):
    x = await device.from_host(np.arange(4), kind=kind)
    assert (await device.to_host(x)).tolist() == [0, 1, 2, 3]
    return x
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs the body of an async function on the stand-in, and returns the words that it prints."""
    folder, source = tmp_path_factory.mktemp("cuda"), Path(__file__).with_name("two_gpus.c")
    listed = re.findall(r'X\((\w+), "(\w*)"', (ROOT / "aioze/_native/cuda/api.h").read_text())
    rest = (f"__attribute__((weak)) int cu{a}{b}(void) {{ return 0; }}\n" for a, b in listed)
    (folder / "rest.c").write_text("".join(rest))
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", "libcuda.so.1"]
    subprocess.run(["cc", *flags, source, "rest.c"], cwd=folder, check=True)

    def run(body):
        body = textwrap.indent(textwrap.dedent(body), "    ")
        script = f"{PRELUDE}\nasync def main():{body}\nasyncio.run(main())"
        return run_script(script, LD_LIBRARY_PATH=str(folder), ZE_ENABLE_ALT_DRIVERS=None).split()

    return run


def test_work_leaves_the_thread_with_its_own_gpu(run):
    assert run("""
        async with aioze.open_device("cuda:1") as second, aioze.open_device("cuda:0") as first:
            for chosen in None, 0, 1:
                if chosen is not None:
                    choose(chosen)
                for device in second, first:
                    await round_trip(device)
                    print(cuda.current_gpu())
    """) == ["0", "0", "0", "0", "1", "1"]


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_a_producer_is_asked_with_the_gpu_of_its_array_current(run, protocol):
    assert run(f"""
        from aioze._memory import dlpack

        data, seen = np.arange(4), []

        class ByDlpack:
            def __dlpack_device__(self):
                return dlpack.CUDA, 1

            def __dlpack__(self, *, stream, max_version):
                seen.append(cuda.current_gpu())
                if len(seen) == 1:
                    raise BufferError
                return dlpack.pack(data, (dlpack.CUDA, 1), True, False)

        class ByInterface:
            @property
            def __cuda_array_interface__(self):
                seen.append(cuda.current_gpu())
                if len(seen) == 1:
                    raise BufferError
                return data.__array_interface__ | {{"stream": 1}}

        async with aioze.open_device("cuda:1") as device:
            await round_trip(device)
            choose(0)
            for _ in range(2):
                try:
                    buffer = await device.from_dlpack(By{protocol.title()}())
                except BufferError:
                    pass
                print(seen[-1], cuda.current_gpu())
            print(buffer.address == data.ctypes.data)
    """) == ["1", "0", "1", "0", "True"]


def test_polling_spoils_no_capture_and_leaves_the_thread_in_its_mode(run):
    assert run("""
        choose(0)
        async with aioze.open_device("cuda:0") as device:
            flag("capturing").value = 1
            (await round_trip(device)).free()
            await device.trim()
            print(await device.call(cuda.current_mode), cuda.current_mode())
        print(flag("spoiled").value)
    """) == ["0", "0", "0"]


def test_no_launch_has_to_enlarge_the_stack(run):
    assert run("""
        ptx = b".version 7.0\\n.target sm_50\\n.address_size 64\\n.visible .entry k()\\n{ ret; }\\n"
        for id in "cuda:0", "cuda:1":
            async with aioze.open_device(id) as device:
                await device.launch((await device.load(ptx))["k"], 1)
        print(flag("resizes_in_launches").value)
    """) == ["0"]


@pytest.mark.parametrize("wsl", [False, True])
def test_wsl_gets_no_managed_memory_and_claims_no_pinning(run, wsl):
    assert run(f"""
        flag("like_wsl").value = {wsl}
        async with aioze.open_device("cuda:0") as device:
            x = await round_trip(device, "shared")
            await aioze.gather(device.prefetch(x), device.advise(x, "prefer_device"))
            print(x.kind, flag("managed_allocations").value > 0, device.info.has("pinning"))
            info = device.info
            print(info._hardware.groups[0].engines, info.has("compute_slices"))
    """) == ["shared", str(not wsl), str(not wsl), "32", "False"]


def test_a_gpu_that_another_process_has_to_itself(run):
    printed = run("""
        flag("unavailable_gpu").value = 0
        async with aioze.open_device("cuda:1") as device:
            await round_trip(device)
        try:
            await aioze.open_device("cuda:0")
        except aioze.DriverError as error:
            print(error)
    """)
    assert "CUDA device 0 is unavailable: its compute mode" in " ".join(printed)


def test_a_free_that_stalls_the_driver_does_not_stall_the_loop(run):
    assert run("""
        import threading

        async with aioze.open_device("cuda:0") as device:
            x = await round_trip(device)
            (await device.empty(64 << 20, "u1")).free()
            flag("slow_frees").value = 1
            trimming = asyncio.create_task(device.trim())
            while not flag("freeing").value:
                await asyncio.sleep(0)
            download = device.to_host(x)
            while not flag("stalled").value:
                await asyncio.sleep(0)
            print(flag("stalled").value == threading.get_native_id(), download.done())
            flag("slow_frees").value = 0
            print(*await download, await trimming >= 64 << 20)
    """) == ["False", "False", "0", "1", "2", "3", "True"]


def test_a_free_stalls_the_process_but_delays_only_the_holds_of_its_own_gpu(run):
    assert run("""
        from aioze._engine.holds import Hold, is_stalled

        async with aioze.open_device("cuda:0") as device, aioze.open_device("cuda:1") as other:
            own, foreign = (Hold(each.info._hardware, None, None) for each in (device, other))
            (await device.empty(64 << 20, "u1")).free()
            print(is_stalled())
            flag("slow_frees").value = 1
            trimming = asyncio.create_task(device.trim())
            while not flag("freeing").value:
                await asyncio.sleep(0)
            for hold in own, own, foreign:
                hold.take()
            print(is_stalled(), own.is_ready, foreign.is_ready)
            for hold in own, foreign, foreign:
                hold.release()
            flag("slow_frees").value = 0
            await trimming
            print(is_stalled())
    """) == ["False", "True", "False", "True", "False"]
