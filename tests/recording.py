"""Runs scripts on Intel's real GPU driver, in the mode that records commands for a simulator.

Nothing executes in that mode, so it shows result codes and what the driver tells, and no data.
"""

import asyncio
import shutil
import textwrap
from contextlib import asynccontextmanager
from ctypes.util import find_library
from pathlib import Path

import aioze


def run_recorded(script, folder, chip, **variables):
    """Return what the script prints on the system's driver."""
    from support import require, run_script  # The scripts import this file, and need no pytest.

    found = find_library("ze_intel_gpu") and find_library("ze_loader") and shutil.which("ocloc")
    require(found, "Intel's GPU driver and the loader (intel-opencl-icd, libze1)")
    return run_script(with_prelude(script), folder, **settings(chip) | variables)


def with_prelude(script):
    """The script can then get its devices from `open_played`."""
    here = str(Path(__file__).parent)
    return (
        f"sys.path.append({here!r})\nfrom recording import open_played\n{textwrap.dedent(script)}"
    )


def settings(chip):
    """The variables that make the driver record for this chip."""
    return {
        "NEOReadDebugKeys": "1",
        "SetCommandStreamReceiver": "1",
        "ProductFamilyOverride": chip,
        "AUBDumpCaptureFileName": "/dev/null",  # The recording would take a gigabyte.
        "ZE_ENABLE_ALT_DRIVERS": None,
        "ZE_ENABLE_VALIDATION_LAYER": "1",
        "ZE_ENABLE_PARAMETER_VALIDATION": "1",
    }


async def play_the_gpu(device):
    """No event ever fires by itself."""
    context = device._lifetime.context
    while True:
        for event in list(context.lists._made["Event"]):
            context.api.call("zeEventHostSignal", event)
        await asyncio.sleep(0.001)


@asynccontextmanager
async def open_played(**options):
    async with aioze.open_device("intel", **options) as device:
        gpu = asyncio.create_task(play_the_gpu(device))
        try:
            yield device
        finally:
            gpu.cancel()  # Closing destroys the events.
