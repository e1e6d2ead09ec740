"""Runs scripts on Intel's real GPU driver, in the mode that records commands for a simulator.

Nothing executes in that mode. It shows the result codes and the facts that the driver reports, but
no data.
"""

import asyncio
import shutil
import textwrap
from contextlib import asynccontextmanager
from ctypes.util import find_library
from pathlib import Path

import aioze


def run_recorded(script, folder, chip, **variables):
    """Run a script on the system's driver, as if for this chip, and return what it prints."""
    # This import is late, because the scripts import this file too, and should not load pytest.
    from support import require, run_script

    found = find_library("ze_intel_gpu") and find_library("ze_loader") and shutil.which("ocloc")
    require(found, "Intel's GPU driver and the loader (intel-opencl-icd, libze1)")
    return run_script(with_prelude(script), folder, **settings(chip) | variables)


def with_prelude(script):
    """Return the script, after lines that import `open_played` for it."""
    here = str(Path(__file__).parent)
    return (
        f"sys.path.append({here!r})\nfrom recording import open_played\n{textwrap.dedent(script)}"
    )


def settings(chip):
    """Return the variables that make the driver record for this chip. None unsets a variable."""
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
    """Signal all of the device's events over and over, since nothing else would in that mode."""
    context = device._lifetime.context
    while True:
        for event in list(context.lists._handles["Event"]):
            context.api.call("zeEventHostSignal", event)
        await asyncio.sleep(0.001)


@asynccontextmanager
async def open_played(**options):
    """Open the recording device, with a task that plays the GPU's part so that awaits end."""
    async with aioze.open_device("intel", **options) as device:
        gpu = asyncio.create_task(play_the_gpu(device))
        try:
            yield device
        finally:
            gpu.cancel()  # Closing destroys the events.
