"""Loads a safetensors file from the page cache with aioze, and with safetensors' own loader."""

import argparse
import asyncio
import statistics
import tempfile
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import safetensors.numpy

import aioze

TICK = 0.001


def write_weights(path: Path, mebibytes: int, tensors: int) -> dict[str, np.ndarray]:
    words = np.random.default_rng(0).integers(0, 2**31, (mebibytes << 18) // tensors, np.int32)
    arrays = {f"layer{number}": words ^ number for number in range(tensors)}
    safetensors.numpy.save_file(arrays, path)
    return arrays


def their_loader(path: Path, device: aioze.Device) -> tuple[str, Callable[[], Any]]:
    """PyTorch's on an NVIDIA GPU. Its tensors for the CPU only map the file, so there NumPy's."""
    if not device.info.id.startswith("cuda"):
        return "safetensors.numpy.load_file", partial(safetensors.numpy.load_file, path)
    import torch
    from safetensors.torch import load_file

    def load() -> Any:
        tensors = load_file(path, device=device.info.id)
        torch.cuda.synchronize(device.info.id)
        return tensors

    return "safetensors.torch.load_file", load


async def timed(load: Callable[[], Awaitable[Any]], lags: list[float]) -> float:
    """The seconds that a load takes. How late a ticking task wakes meanwhile goes into `lags`."""

    async def tick() -> None:
        while True:
            due = perf_counter() + TICK
            await asyncio.sleep(TICK)
            lags.append(max(0, perf_counter() - due))

    ticker, start = asyncio.create_task(tick()), perf_counter()
    weights = await load()
    seconds = perf_counter() - start
    ticker.cancel()
    del weights
    return seconds


async def measure(path: Path, options: argparse.Namespace) -> None:
    arrays = write_weights(path, options.mib, options.tensors)
    async with aioze.open_device() as device:
        for name, buffer in (await aioze.files.load(device, path)).items():
            with buffer:
                if not np.array_equal(await device.to_host(buffer), arrays.pop(name)):
                    raise SystemExit(f"aioze loaded {name} wrongly")
        title, theirs = their_loader(path, device)
        theirs()
        loaders: dict[str, Callable[[], Awaitable[Any]]] = {
            "aioze.files.load": partial(aioze.files.load, device, path),
            f"{title}, in a thread": partial(asyncio.to_thread, theirs),
        }
        print(f"{options.mib} MiB in {options.tensors} tensors, on {device.info.name}")
        for title, load in loaders.items():
            lags: list[float] = []
            seconds = statistics.median([await timed(load, lags) for _ in range(options.runs)])
            rate = path.stat().st_size / seconds / 1e9
            lag = np.percentile(lags or [np.nan], 99) * 1e3
            print(f"{title:42} {seconds * 1e3:7.1f} ms {rate:6.2f} GB/s, loop lag p99 {lag:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2048, help="the size of the file")
    parser.add_argument("--tensors", type=int, default=128)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--folder", help="where to write the file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        asyncio.run(measure(Path(folder) / "weights.safetensors", options))


if __name__ == "__main__":
    main()
