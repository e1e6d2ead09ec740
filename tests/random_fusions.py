"""Random functions, dtypes, shapes and layouts, fused and compared with NumPy.

`python tests/random_fusions.py 500` is a long run. Values are small whole numbers and no step
rounds, so every result must be exact, in whatever order a device adds.
"""

import asyncio
import random
import sys

import numpy as np

import aioze
from aioze._commands.fusing import Fusions

DTYPES = ["bool", "int8", "uint8", "int16", "uint32", "int64", "float32", "float64"]
# In these, y is the result so far, b is the second input, n is a number, and AXIS is one of y's.
STEPS = (
    "y + b",
    "np.maximum(y, b)",
    "y % (n + 1)",
    "np.where(y > n, y, b)",
    "np.clip(y, 1, n)",
    "y.astype(np.int32) - y.shape[AXIS] % 5",
    "y + y.max(AXIS, keepdims=True)",
    "y + (y > 1).sum(AXIS, keepdims=True) % 7",
    "y + np.expand_dims(y.argmin(AXIS), AXIS) % 7",
    "y + y.min()",
    "y + y.any(0)",
    "y.cumsum(AXIS) % 9",
    "y + aioze.top_k(y, 1)[1] % 7",
    "y[::-1]",
    "y[..., ::-1] + y[:1]",
    "y.T.reshape(y.shape)",
    "y.ravel()[::-1].reshape(y.shape)",
    "np.moveaxis(np.moveaxis(y, AXIS, 0) + n, 0, AXIS)",
)
ENDINGS = (
    "y",
    "y.T",
    "y[..., None, ::2]",
    "y.sum(AXIS), y",
    "y.argmax(AXIS, keepdims=True)",
    "y.all(), y.max(AXIS)",
    "aioze.top_k(y.ravel(), 1)",
    "aioze.bincount(y.astype(np.int16), 7)",
)


def draw_function(draw, ndim):
    steps = [f"y = {step}" for step in draw.choices(STEPS, k=draw.randint(1, 4))]
    lines = ["def function(y, b, n):", *steps, f"return {draw.choice(ENDINGS)}"]
    text = "\n    ".join(line.replace("AXIS", str(draw.randrange(ndim))) for line in lines)
    names = {"np": np, "aioze": aioze}
    exec(text, names)
    return text, aioze.fuse(names["function"])


async def draw_input(draw, device, shape, dtype):
    """An array, and the same values as an array or a buffer in a random layout."""
    steps = [draw.choice((1, 1, 2, -1)) for _ in shape]
    whole = [extent * abs(step) for extent, step in zip(shape, steps, strict=True)]
    data = np.random.default_rng(draw.getrandbits(32)).integers(0, 6, whole).astype(dtype)
    index = tuple(slice(None, None, step) for step in steps)
    return data[index], (await device.from_host(data) if draw.random() < 0.7 else data)[index]


async def check(device, seed):
    draw = random.Random(seed)
    ndim, dtypes = draw.randint(1, 3), draw.choices(DTYPES, k=2)
    text, function = draw_function(draw, ndim)
    device._runtime.fusions = fusions = device._runtime.fusions or Fusions(device._runtime)
    for turn in range(6):
        fusions._on_cpu = bool(turn % 2)
        shape = draw.choices((1, 2, 3, 8, 33), k=ndim)
        if turn >= 4:
            shape = draw.choices((1, 2, 3), k=ndim)
            shape[draw.randrange(ndim)] = draw.randint(16_000, 20_000)
        a, given_a = await draw_input(draw, device, shape, dtypes[0])
        b, given_b = await draw_input(draw, device, [draw.choice((1, n)) for n in shape], dtypes[1])
        n = draw.randint(1, 4)
        expected, found = function(a, b, n), await device.apply(function, given_a, given_b, n)
        if not isinstance(expected, tuple):
            expected, found = (expected,), (found,)
        for mine, theirs in zip(found, expected, strict=True):
            story = f"seed {seed}, turn {turn}, {dtypes}, {a.shape} and {b.shape}\n{text}"
            np.testing.assert_array_equal(mine, np.asarray(theirs), story, strict=True)


async def main(count):
    async with aioze.open_device() as device:
        for seed in range(count):
            await check(device, seed)
    print(f"{count} functions matched NumPy")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
