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
Load = Callable[[], Awaitable[Any]]


def write_weights(path: Path, mebibytes: int, tensors: int) -> dict[str, np.ndarray]:
    words = np.random.default_rng(0).integers(0, 2**31, (mebibytes << 18) // tensors, np.int32)
    arrays = {f"layer{number}": words ^ number for number in range(tensors)}
    safetensors.numpy.save_file(arrays, path)
    return arrays


def their_loader(path: Path, device: aioze.Device) -> tuple[str, Callable[[], Any]]:
    """The name of safetensors' own loader for the device, and a function that loads with it.

    On an NVIDIA GPU that is the one for PyTorch. Elsewhere it is the one for NumPy, because
    PyTorch's tensors on the CPU would only map the file.
    """
    if not device.info.id.startswith("cuda"):
        return "safetensors.numpy.load_file", partial(safetensors.numpy.load_file, path)
    import torch
    from safetensors.torch import load_file

    def load() -> Any:
        tensors = load_file(path, device=device.info.id)
        torch.cuda.synchronize(device.info.id)
        return tensors

    torch.zeros(1, device=device.info.id)  # Starting CUDA is no part of its first load.
    return "safetensors.torch.load_file", load


async def timed(load: Load) -> float:
    start = perf_counter()
    weights = await load()
    seconds = perf_counter() - start
    del weights  # Freeing them is no part of the time.
    return seconds


async def turn_lags(load: Load) -> list[float]:
    """How long a task that became ready would wait for its turn, every 100 µs of a load."""
    turns = [perf_counter()]
    loading = asyncio.ensure_future(load())
    while not loading.done():
        await asyncio.sleep(0)
        turns.append(perf_counter())
    loading.result()
    moments = np.arange(turns[0], turns[-1], 100e-6)
    return list(np.take(turns, np.searchsorted(turns, moments)) - moments)


async def sleep_lags(load: Load) -> list[float]:
    """How late each sleep of 1 ms ends during a load.

    Whenever anything wakes asyncio's loop, it rounds the rest of a sleep up to a whole millisecond.
    So a sleep may be up to 1 ms late though the loop is not busy.
    """
    lags = []
    loading = asyncio.ensure_future(load())
    while not loading.done():
        due = perf_counter() + TICK
        await asyncio.sleep(TICK)
        lags.append(perf_counter() - due)
    loading.result()
    return lags


async def report(title: str, load: Load, nbytes: int, first: float, runs: int) -> None:
    seconds = statistics.median([await timed(load) for _ in range(runs)])
    line = f"{title:44} {seconds * 1e3:7.1f} ms {nbytes / seconds / 1e9:6.2f} GB/s"
    line += f", first {first * 1e3:.0f} ms; p99"
    for name, sample in ("loop lag", turn_lags), ("late sleep", sleep_lags):
        lags = np.concatenate([await sample(load) for _ in range(runs)])
        line += f" {name} {np.percentile(lags, 99) * 1e3:.2f} ms"
    print(line, flush=True)


async def measure_weights(device: aioze.Device, path: Path, options: argparse.Namespace) -> None:
    arrays = write_weights(path, options.mib, options.tensors)
    print(f"{options.mib} MiB in {options.tensors} tensors, on {device.info.name}")
    ours, nbytes = partial(aioze.files.load, device, path), path.stat().st_size
    first = await timed(ours)
    for name, buffer in (await ours()).items():
        with buffer:
            if not np.array_equal(await device.to_host(buffer), arrays.pop(name)):
                raise SystemExit(f"aioze loaded {name} wrongly")
    await report("aioze.files.load", ours, nbytes, first, options.runs)
    title, load = their_loader(path, device)
    theirs = partial(asyncio.to_thread, load)
    await report(f"{title}, in a thread", theirs, nbytes, await timed(theirs), options.runs)


async def measure_layouts(device: aioze.Device, folder: Path, options: argparse.Namespace) -> None:
    array = np.random.default_rng(0).integers(0, 16, (options.mib << 6, 4096), np.int32)
    np.save(folder / "plain.npy", array)
    np.save(folder / "big-endian.npy", array.astype(">i4"))
    np.save(folder / "fortran.npy", np.asfortranarray(array))
    np.savez(folder / "stored.npz", array)
    np.savez_compressed(folder / "compressed.npz", array)
    print(f"{options.mib} MiB in one array, on {device.info.name}")
    for path in sorted(folder.iterdir()):
        load = partial(aioze.files.load, device, path)
        first, loaded = await timed(load), await load()
        with loaded["arr_0"] if path.suffix == ".npz" else loaded as buffer:
            if not np.array_equal(await device.to_host(buffer), array):
                raise SystemExit(f"aioze loaded {path.name} wrongly")
        await report(path.name, load, array.nbytes, first, options.runs)


async def measure(folder: Path, options: argparse.Namespace) -> None:
    async with aioze.open_device() as device:
        if options.layouts:
            await measure_layouts(device, folder, options)
        else:
            await measure_weights(device, folder / "weights.safetensors", options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2048, help="the size of the file")
    parser.add_argument("--tensors", type=int, default=128)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--folder", help="where to write the file")
    parser.add_argument("--layouts", action="store_true", help="time NumPy's kinds of file instead")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        asyncio.run(measure(Path(folder), options))


if __name__ == "__main__":
    main()
