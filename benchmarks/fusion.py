"""Times fused functions, from and to device buffers, beside the same functions in other libraries.

    python benchmarks/fusion.py [--elements N]

The peers are CuPy on an NVIDIA GPU, and otherwise NumPy and numexpr, as far as they are installed.
"""

import argparse
import asyncio
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import aioze

ROUNDS = 7
ROW = 1024


def softmax(x: Any) -> Any:
    grown = np.exp(x - x.max(-1, keepdims=True))
    return grown / grown.sum(-1, keepdims=True)


def blend(a: Any, b: Any) -> Any:
    return np.tanh(a * 2 + b) * 0.5 + a


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tanh(a * 2 + b) * 0.5 + a": blend,
    "sum": lambda x: x.sum(),
    "sum of columns": lambda x: x.sum(0),
    "argmax of rows": lambda x: x.argmax(1),
    "softmax of rows": softmax,
    "cumsum": lambda x: x.cumsum(),
}


def peers(
    on_nvidia: bool, function: Callable[..., Any], arrays: list[Any]
) -> dict[str, Callable[[], object]]:
    """Each blocks until its work has ended."""
    if on_nvidia and importlib.util.find_spec("cupy"):
        cupy = importlib.import_module("cupy")
        own = [cupy.asarray(each) for each in arrays]
        if function is blend:
            function = cupy.fuse(lambda a, b: cupy.tanh(a * 2 + b) * 0.5 + a)
        return {"CuPy": lambda: (function(*own), cupy.cuda.Stream.null.synchronize())}
    found: dict[str, Callable[[], object]] = {"NumPy": partial(function, *arrays)}
    if function is blend and importlib.util.find_spec("numexpr"):
        names = {"a": arrays[0], "b": arrays[1], "half": np.float32(0.5)}
        evaluate = importlib.import_module("numexpr").evaluate
        found["numexpr"] = partial(
            evaluate, "tanh(a * 2 + b) * half + a", names, out=np.empty_like(arrays[0])
        )
    return found


async def main(elements: int) -> None:
    data = list(np.random.default_rng(0).random((2, elements // ROW, ROW), np.float32))
    async with aioze.open_device() as device:
        print(f"{device.info.name}, {data[0].size:,} elements; medians of {ROUNDS} rounds")
        buffers = [await device.from_host(each) for each in data]
        for title, function in FUNCTIONS.items():
            count, fused = function.__code__.co_argcount, aioze.fuse(function)
            exact = function(*(each.astype(np.float64) for each in data[:count]))
            others = peers(device.info.vendor_id == 0x10DE, function, data[:count])
            times: dict[str, list[float]] = {name: [] for name in ("aioze", *others)}
            dtype = np.float32 if exact.dtype.kind == "f" else exact.dtype
            with await device.empty(exact.shape, dtype) as out:
                for _ in range(1 + ROUNDS):  # The first round builds and warms up.
                    for name, samples in times.items():
                        start = time.perf_counter()
                        if name == "aioze":
                            await device.apply(fused, *buffers[:count], out=out)
                        else:
                            others[name]()
                        samples.append(time.perf_counter() - start)
                np.testing.assert_allclose(await device.to_host(out), exact, rtol=1e-3)
            medians = (
                f"{n} {statistics.median(each[1:]) * 1e3:.3f} ms" for n, each in times.items()
            )
            print(f"{title:>26}: {', '.join(medians)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=1 << 24, help="a multiple of 1,024")
    asyncio.run(main(parser.parse_args().elements))
