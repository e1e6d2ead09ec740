"""Selectors, the fallback to the CPU, and drivers that do not start."""

import dataclasses
import os

import pytest
from support import run_python, run_script

import aioze
from aioze._discovery import selectors

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "AIOZE_DEVICE": None, "AIOZE_CPU_SHAPE": None}
OPEN_TWICE = """
import asyncio, aioze
async def main():
    for _ in range(2):
        async with aioze.open_device() as device:
            print(device.info.id)
asyncio.run(main())
"""


@pytest.mark.asyncio
async def test_every_kind_of_selector():
    info = aioze.devices()[0]
    assert info.total_memory > 0
    assert info.name
    family = info.id.partition(":")[0]
    for selector in (None, info, f" {info.id.upper()} ", family, lambda d: (d == info) - 0.5):
        async with aioze.open_device(selector) as device:
            assert device.info == info
    assert aioze.devices(lambda d: -1) == []
    assert all(each.type == "gpu" for each in aioze.devices("gpu"))


def test_a_score_that_is_no_number_refuses_only_its_device(monkeypatch):
    scores = {"low": 1, "odd": float("nan"), "high": 2, "equal": 2}
    monkeypatch.setattr(selectors, "find", lambda: list(scores))
    assert aioze.devices(scores.get) == ["high", "equal", "low"]


@pytest.mark.asyncio
async def test_a_selector_never_falls_back():
    missing = dataclasses.replace(aioze.devices("cpu")[0], id="cpu:9")
    for selector in ("cpu:9", "tpu", "", missing, lambda d: -1):
        with pytest.raises(aioze.DeviceNotFoundError, match="cpu:0"):
            await aioze.open_device(selector)
    for selector in (0, lambda d: None):
        with pytest.raises(TypeError, match="selector"):
            await aioze.open_device(selector)


@pytest.mark.parametrize(
    ("option", "error"),
    [
        ({"memory_limit": -1}, ValueError),
        ({"memory_limit": 1e9}, TypeError),
        ({"max_pending": 0}, ValueError),
        ({"on_error": 5}, TypeError),
    ],
)
def test_bad_options(option, error):
    with pytest.raises(error, match=next(iter(option))):
        aioze.open_device(**option)


@pytest.mark.cpu_driver
def test_the_shape_is_the_one_that_was_asked_for():
    found = [(each.id, each.type, each.discrete) for each in aioze.devices("cpu")]
    expected = {
        "host": [("cpu:0", "cpu", False)],
        "integrated": [("cpu:0", "gpu", False)],
        "discrete": [("cpu:0", "gpu", True)],
        "tiles": [("cpu:0", "gpu", True), ("cpu:1", "gpu", True)],
        "legacy": [("cpu:0", "gpu", True)],
    }
    assert found == expected[os.environ.get("AIOZE_CPU_SHAPE", "host")]


@pytest.mark.cpu_driver
def test_the_driver_is_reached_through_the_loader_when_it_is_behind_one(driver):
    api = aioze.devices("cpu")[0]._hardware.api
    assert api.table.zeDeviceGetStatus(aioze._native._binding.ffi.NULL) != 0
    # With the validation layer in between, the null handle never reaches the driver.
    reached = bool(driver.take_misuse())
    assert reached == (os.environ.get("ZE_ENABLE_PARAMETER_VALIDATION") != "1")


@pytest.mark.once
def test_importing_loads_no_driver():
    show = "print(open('/proc/self/maps').read())"
    bare, maps = run_python("-c", show).stdout, run_script(show)  # A sanitizer may preload one.
    names = "_binding", "_driver", "libze", "libcuda", "intelocl"
    assert [name for name in names if name in maps and name not in bare] == ["_binding"]


@pytest.mark.once
def test_falling_back_to_the_cpu_warns_once_and_says_why():
    done = run_python("-c", OPEN_TWICE, **NO_GPU)
    assert done.stdout.split() == ["cpu:0", "cpu:0"]
    assert done.stderr.count("no GPU was found") == 1
    assert "\n  intel: " in done.stderr
    assert "\n  cuda: " in done.stderr
    assert "CUDA_VISIBLE_DEVICES is ''" in done.stderr


@pytest.mark.once
def test_a_broken_driver_hides_no_other_and_its_reason_is_kept(tmp_path):
    for name in ("libze_loader.so.1", "libcuda.so.1"):
        (tmp_path / name).write_text("broken")
    broken = NO_GPU | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert run_python("-c", OPEN_TWICE, **broken).stdout.split() == ["cpu:0", "cpu:0"]
    message = run_python("-c", OPEN_TWICE, **broken | {"AIOZE_DEVICE": "gpu"}).stderr
    assert "DeviceNotFoundError: no device matches AIOZE_DEVICE='gpu'" in message
    assert "libze_loader.so.1: file too short" in message
    assert "libcuda.so.1: file too short" in message
    message = run_python("-c", OPEN_TWICE, **broken | {"AIOZE_CPU_SHAPE": "round"}).stderr
    assert "cpu: AIOZE_CPU_SHAPE is 'round'" in message


def test_the_public_names():
    assert {name for name in dir(aioze) if not name.startswith("_")} == set(aioze.__all__)
    assert issubclass(aioze.OutOfMemoryError, MemoryError)
    errors = [getattr(aioze, name) for name in aioze.__all__ if name.endswith("Error")]
    assert all(issubclass(error, aioze.Error) for error in errors)
