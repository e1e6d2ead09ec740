"""The AIOZE_* variables are read as a person would write them."""

import asyncio
from pathlib import Path

import pytest
from support import PATIENCE, Gate, run_script

import aioze
from aioze import _environment
from aioze._programs import toolchain

pytestmark = pytest.mark.once


@pytest.mark.asyncio
@pytest.mark.parametrize("text", ["off", " OFF ", "No", "disabled", "0"])
async def test_serial_can_be_switched_off(monkeypatch, text):
    monkeypatch.setenv("AIOZE_SERIAL", text)
    async with aioze.open_device() as device:
        gate = Gate(device)
        await asyncio.wait_for(device.call(int), PATIENCE)
        gate.open()


def test_a_switch_that_is_neither_on_nor_off_warns(monkeypatch):
    monkeypatch.setenv("AIOZE_SERIAL", "Yes")
    assert _environment.switch("AIOZE_SERIAL")
    monkeypatch.setenv("AIOZE_SERIAL", "of")
    with pytest.warns(RuntimeWarning, match="AIOZE_SERIAL is 'on' or 'off', not 'of'"):
        assert _environment.switch("AIOZE_SERIAL")


@pytest.mark.parametrize(
    ("read", "amounts", "refused"),
    [
        (
            _environment.nbytes,
            {"": 7, "12": 12, "1 GB": 10**9, "256MiB": 1 << 28, "1.5k": 1536, "1e6": 10**6},
            ["-1", "5 s", "nan", "1,5G"],
        ),
        (
            _environment.seconds,
            {" ": 7, "Off": 0, ".5": 0.5, "30S": 30, "2 min": 120, "1_000ms": 1},
            ["soon", "1MiB", "inf"],
        ),
    ],
)
def test_amounts_take_units(monkeypatch, read, amounts, refused):
    for text, amount in amounts.items():
        monkeypatch.setenv("AIOZE_AMOUNT", text)
        assert read("AIOZE_AMOUNT", 7) == amount
    for text in refused:
        monkeypatch.setenv("AIOZE_AMOUNT", text)
        with pytest.raises(ValueError, match=f"AIOZE_AMOUNT is a number .* not '{text}'"):
            read("AIOZE_AMOUNT", 7)


@pytest.mark.cpu_driver
def test_the_cpu_driver_reads_its_settings_alike():
    runtime = Path(toolchain.chosen_runtime())
    script = """
    with aioze.blocking.open_device() as device:
        print(*device.compile("kernel void k(void) {}"), device.info.discrete)
    """
    settings = {"AIOZE_CPU_SHAPE": " Tiles\n", "AIOZE_LISTS": "Regular "}
    if runtime.is_absolute():
        settings |= {"HOME": str(runtime.parent), "AIOZE_OPENCL_RUNTIME": f" ~/{runtime.name} "}
    assert run_script(script, **settings) == "k True"
