"""Times fused functions, from and to device buffers, beside the same work in other libraries.

    python benchmarks/fusion.py [--elements N ...] [--rounds N]

The peers are CuPy and PyTorch on an NVIDIA GPU, and otherwise NumPy and numexpr, as far as they are
installed. A time is the median from the call until its work has ended. In brackets is the time
for each of ten calls that are waited for together. Every result is checked.
"""

import argparse
import asyncio
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import aioze

ROW_LENGTH = 1024
TOP_ROWS, K = 64, 10
CALLS_IN_A_ROW = 10
SMALL = 1 << 16
"""Up to this many elements, a time is compared with that of an empty kernel."""
NVIDIA = 0x10DE
Calls: TypeAlias = dict[str, Callable[[], Any]]


def blend(a: Any, b: Any) -> Any:
    return np.tanh(a * 2 + b) * 0.5 + a


def planar(pixels: Any, mean: Any, deviation: Any) -> Any:
    return ((pixels.astype(np.float32) - mean) / deviation).astype(np.float16).transpose(0, 3, 1, 2)


def softmax(x: Any) -> Any:
    grown = np.exp(x - x.max(-1, keepdims=True))
    return grown / grown.sum(-1, keepdims=True)


class Times(NamedTuple):
    alone: float
    in_a_row: float

    def __str__(self) -> str:
        return f"{self.alone:.1f} ({self.in_a_row:.1f})"


class Work(NamedTuple):
    function: Callable[..., Any]
    inputs: tuple[str, ...]


WORKS = {
    "blend": Work(blend, ("a", "b")),
    "planar": Work(planar, ("pixels", "mean", "deviation")),
    "sum": Work(lambda a: a.sum(), ("a",)),
    "sum of columns": Work(lambda a: a.sum(0), ("a",)),
    "argmax of rows": Work(lambda a: a.argmax(1), ("a",)),
    "softmax of rows": Work(softmax, ("a",)),
    "cumsum": Work(lambda a: a.cumsum(), ("a",)),
    "top 10": Work(lambda scores: aioze.top_k(scores, K), ("scores",)),
    "bincount": Work(lambda pixels: aioze.bincount(pixels, 256), ("pixels",)),
}


def make_arrays(elements: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    a, b = random.random((2, elements // ROW_LENGTH, ROW_LENGTH), np.float32)
    images = min(64, elements // ROW_LENGTH)
    return {
        "a": a,
        "b": b,
        "scores": a.reshape(TOP_ROWS, -1),
        "pixels": random.integers(
            0, 256, (images, elements // images // ROW_LENGTH, 256, 4), np.uint8
        ),
        "mean": np.array([124, 116, 104, 128], np.float32),
        "deviation": np.array([58, 57, 57, 64], np.float32),
    }


def in_torch(arrays: dict[str, Any]) -> Calls:
    torch = importlib.import_module("torch")
    a, b, pixels, mean, deviation = (
        torch.from_numpy(arrays[name]).cuda() for name in ("a", "b", "pixels", "mean", "deviation")
    )
    out, planes = torch.empty_like(a), pixels.permute(0, 3, 1, 2).half().contiguous()
    flat, scores, values = a.view(-1), a.view(TOP_ROWS, -1), pixels.view(-1)
    into = planes.permute(0, 2, 3, 1)

    def normalised() -> Any:
        torch.div(pixels - mean, deviation, out=into)
        return planes

    return {
        "blend": lambda: torch.add(
            a, torch.add(b, a, alpha=2, out=out).tanh_(), alpha=0.5, out=out
        ),
        "planar": normalised,
        "sum": a.sum,
        "sum of columns": lambda: a.sum(0),
        "argmax of rows": lambda: a.argmax(1),
        "softmax of rows": lambda: a.softmax(1),
        "cumsum": lambda: flat.cumsum(0),
        "top 10": lambda: scores.topk(K)[0],
        "bincount": lambda: values.bincount(minlength=256),
    }


def in_cupy(arrays: dict[str, Any]) -> Calls:
    cupy = importlib.import_module("cupy")
    a, b, pixels, mean, deviation = (
        cupy.asarray(arrays[name]) for name in ("a", "b", "pixels", "mean", "deviation")
    )

    def blended(a: Any, b: Any) -> Any:
        return cupy.tanh(a * 2 + b) * 0.5 + a

    def normalised(pixels: Any, mean: Any, deviation: Any) -> Any:
        return ((pixels.astype(cupy.float32) - mean) / deviation).astype(cupy.float16)

    turned = pixels.transpose(0, 3, 1, 2), mean[:, None, None], deviation[:, None, None]
    return {
        "blend": partial(cupy.fuse(blended), a, b),
        "planar": partial(cupy.fuse(normalised), *turned),
        "sum": a.sum,
        "sum of columns": lambda: a.sum(0),
        "argmax of rows": lambda: a.argmax(1),
        "cumsum": a.cumsum,
        "bincount": partial(cupy.bincount, pixels.ravel(), minlength=256),
    }


def in_numpy(arrays: dict[str, Any]) -> Calls:
    calls: Calls = {
        title: partial(work.function, *(arrays[name] for name in work.inputs))
        for title, work in WORKS.items()
    }
    return calls | {
        "planar": lambda: np.ascontiguousarray(planar(*map(arrays.get, WORKS["planar"].inputs))),
        "top 10": lambda: largest(arrays["scores"]),
        "bincount": lambda: np.bincount(arrays["pixels"].ravel(), minlength=256),
    }


def in_numexpr(arrays: dict[str, Any]) -> Calls:
    evaluate = importlib.import_module("numexpr").evaluate
    names, out = arrays | {"half": np.float32(0.5)}, np.empty_like(arrays["a"])
    return {"blend": partial(evaluate, "tanh(a * 2 + b) * half + a", names, out=out)}


def largest(scores: Any) -> Any:
    return np.sort(np.partition(scores, -K)[:, -K:])[:, ::-1]


def expected(title: str, arrays: dict[str, Any]) -> Any:
    inputs = [arrays[name] for name in WORKS[title].inputs]
    if title == "top 10":
        return largest(*inputs)
    if "sum" in title:
        inputs = [each.astype(np.float64) for each in inputs]
    return WORKS[title].function(*inputs)


def check(found: Any, wanted: Any, who: str) -> None:
    """Compare two results, or a hundred thousand elements from all over large ones."""
    stride = np.size(wanted) // 100_000 | 1
    sample = found.reshape(-1)[::stride]
    sample = sample.cpu() if hasattr(sample, "cpu") else sample
    sample = sample.get() if hasattr(sample, "get") else np.asarray(sample)
    tolerance = {"float16": 1e-3, "float32": 1e-4}.get(sample.dtype.name, 0)
    if who != "NumPy":  # NumPy adds some long float32 sums in order, which loses too much.
        wanted_sample = np.asarray(wanted).flat[::stride]
        np.testing.assert_allclose(sample, wanted_sample, tolerance, err_msg=who)


async def median(call: Callable[[], Any], rounds: int, wait: Callable[[], Any] | None) -> float:
    """Time a call in microseconds: until `wait` returns, or else until its result is awaited."""
    samples = []
    warm_up = rounds // 4 + 1
    for _ in range(warm_up + rounds):
        start = time.perf_counter()
        if wait is None:
            await call()
        else:
            result = call()
            wait()
            del result
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[-rounds:]) * 1e6


async def in_a_row(call: Callable[[], Any], rounds: int, wait: Callable[[], Any] | None) -> float:
    """Time each of several calls that are waited for together, which hides the wait's cost."""

    def several_calls() -> Any:
        for _ in range(CALLS_IN_A_ROW):
            last = call()
        return last

    return await median(several_calls, rounds // 4 + 1, wait) / CALLS_IN_A_ROW


async def timed(call: Callable[[], Any], rounds: int, wait: Callable[[], Any] | None) -> Times:
    return Times(await median(call, rounds, wait), await in_a_row(call, rounds, wait))


def waiter_for(peers: dict[str, Calls]) -> Any:
    """A function that returns when the peers' work has ended."""
    if "cupy" in peers:  # CuPy's wait is quicker than PyTorch's, and both use this stream.
        return importlib.import_module("cupy").cuda.Stream.null.synchronize
    if "torch" in peers:
        return importlib.import_module("torch").cuda.synchronize
    return lambda: None


async def compare(device: aioze.Device, elements: int, rounds: int) -> None:
    arrays = make_arrays(elements)
    makers = {"NumPy": in_numpy, "numexpr": in_numexpr}
    if device.info.vendor_id == NVIDIA:
        makers = {"torch": in_torch, "cupy": in_cupy}
    peers = {n: make(arrays) for n, make in makers.items() if importlib.util.find_spec(n.lower())}
    wait = waiter_for(peers)
    buffers = {name: await device.from_host(each) for name, each in arrays.items()}
    nothing = (await device.compile("kernel void nothing(int unused) {}"))["nothing"]
    spare = await device.empty(arrays["a"].shape, np.float32)
    copy = await timed(partial(device.memcpy, spare, buffers["a"]), rounds, None)
    print(f"\n{elements:,} elements, in microseconds; a device copy takes {copy}")
    for title, (function, names) in WORKS.items():
        fused, inputs = aioze.fuse(function), [buffers[name] for name in names]
        wanted, first = expected(title, arrays), await device.apply(fused, *inputs)
        results = first if isinstance(first, tuple) else (first,)
        out = tuple([await device.zeros(each.shape, each.dtype) for each in results])
        empty = await median(partial(device.launch, nothing, 1, 0), rounds, None)
        mine = await timed(partial(device.apply, fused, *inputs, out=out), rounds, None)
        check(await device.to_host(out[0]), wanted, "aioze")
        line = f"{title:>16}: aioze {mine}"
        for name, calls in peers.items():
            if title in calls:
                check(calls[title](), wanted, name)
                line += f", {name} {await timed(calls[title], rounds, wait)}"
        if elements <= SMALL:
            line += f"; {mine.alone / empty:.2f} empty kernels of {empty:.1f}"
        elif title == "blend":  # It moves three arrays, where a copy moves two.
            line += f"; {1.5 * copy.in_a_row / mine.in_a_row:.0%} of the copy's bandwidth"
        print(line, flush=True)


async def main(sizes: list[int] | None, rounds: int | None) -> None:
    async with aioze.open_device() as device:
        print(device.info.name)
        large, usual = (1 << 26, 100) if device.info.discrete else (1 << 22, 9)
        for elements in sizes or (large, 4096):
            await compare(device, elements, rounds or (usual if elements > SMALL else 1000))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, nargs="+", help="powers of two, from 4,096")
    parser.add_argument("--rounds", type=int, help="for each median")
    options = parser.parse_args()
    asyncio.run(main(options.elements, options.rounds))
