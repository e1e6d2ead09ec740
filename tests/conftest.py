import asyncio
import gc
import os
import signal
import sys
import warnings
from importlib import machinery

import pytest
import pytest_asyncio
from loops import ASYNCIO_LOOPS
from support import KERNELS, wait_until

if os.environ.get("AIOZE_TEST_UNCOMPILED"):  # A .py file then hides the module built from it.
    loaders = (
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    )
    sys.path_hooks.insert(0, machinery.FileFinder.path_hook(*loaders))

import aioze
from aioze._cpu_controls import CpuControls
from aioze._engine import dispatcher

if os.environ.get("AIOZE_TEST_SPARE_CORES"):  # The dispatcher acts as it would on a large machine.
    dispatcher.usable_cores = lambda: 16

if (LOOP := os.environ.get("AIOZE_TEST_LOOP", "asyncio")) != "asyncio":
    if LOOP not in ASYNCIO_LOOPS:
        raise pytest.UsageError(f"AIOZE_TEST_LOOP is one of {[*ASYNCIO_LOOPS]} here, not {LOOP!r}")
    # Policies are deprecated, but every version of pytest-asyncio follows one, as does asyncio.run.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        asyncio.get_event_loop_policy().new_event_loop = ASYNCIO_LOOPS[LOOP]

# Else an old pytest-asyncio makes a loop that it never closes, and some later test gets the blame.
asyncio.set_event_loop(None)

# A shell's background job ignores SIGINT, and so would the processes that the tests interrupt.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

ON_CPU = os.environ.setdefault("AIOZE_DEVICE", "cpu").strip().lower().startswith("cpu")


def pytest_collection_finish():
    # Else each of the tests' collections walks every object of SciPy, FastAPI and the rest.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not os.environ["AIOZE_DEVICE"].startswith("cuda"):
        pytest.skip("needs an NVIDIA GPU: set AIOZE_DEVICE=cuda")
    if item.get_closest_marker("cpu_driver") and not ON_CPU:
        pytest.skip("needs the CPU driver: set AIOZE_DEVICE=cpu")


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    os.environ["AIOZE_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def driver():
    """The CPU driver's controls. No test may misuse the driver, or leave anything in it."""
    controls = CpuControls()
    before = controls.counts()[:3]
    yield controls
    controls.reset()

    def is_released():
        gc.collect()  # Each time: a thread that is about to end may still hold the garbage.
        return controls.counts()[:3] <= before

    if controls.counts()[:3] != before:
        wait_until(is_released)
    assert controls.take_misuse() == ""


@pytest_asyncio.fixture
async def device(driver):
    async with aioze.open_device() as device:
        yield device
        driver.reset()


@pytest.fixture(scope="session")
def binaries():
    return {}


@pytest_asyncio.fixture
async def kernels(device, binaries):
    if not ON_CPU:
        return await device.compile(KERNELS)
    # The CPU's runtime takes fifteen times as long to build them as to load what it built.
    if KERNELS not in binaries:
        binaries[KERNELS] = await (await device.compile(KERNELS)).native_binary()
    return await device.load(binaries[KERNELS])
