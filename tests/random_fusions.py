"""Random functions, dtypes, shapes and layouts, fused and compared with NumPy.

`python tests/random_fusions.py 0 500` is a long run, over those seeds.

An even seed draws small whole numbers and steps that do not round, so every result must be exact,
in whatever order a device adds. An odd seed draws real numbers and steps that round. Its results
are compared with the same function in `np.longdouble`. They may be off by ERROR_EACH machine
epsilons of the coarser input for each step, times the largest result if that is above one.
"""

import asyncio
import random
import sys

import ml_dtypes
import numpy as np

import aioze
from aioze._commands.fusing import Fusions

ERROR_EACH = 4
FLOATS = ["float16", "bfloat16", "float32", "float32", "float64"]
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
# None of these magnifies the error of an earlier one by much.
REAL_STEPS = (
    "np.tanh(y * b) + y / n",
    "np.sqrt(y * y + n)",
    "np.log1p(np.abs(y)) - np.sin(b)",
    "np.clip(y, -1, n) / (b * b + 1)",
    "y - y.mean(AXIS, keepdims=True)",
    "y / (1 + y.std(AXIS, keepdims=True))",
    "np.tanh(y) + np.tanh(y).var()",
    "(e := np.exp(y - y.max(AXIS, keepdims=True))) / e.sum(AXIS, keepdims=True)",
    "np.tanh(y).cumsum(AXIS) / y.shape[AXIS]",
    "np.maximum(y[..., ::-1], y.min(0))",
    "y.T.reshape(y.shape)",
)
REAL_ENDINGS = (
    "y",
    "y.T",
    "np.abs(np.tanh(y)).sum(AXIS)",
    "y.mean(), y.std(AXIS)",
    "aioze.top_k(y, 1)[0]",
)


def draw_function(draw, ndim, is_real):
    """Return the text of a function, and the function fused."""
    steps = draw.choices(REAL_STEPS if is_real else STEPS, k=draw.randint(1, 4))
    ending = draw.choice(REAL_ENDINGS if is_real else ENDINGS)
    lines = ["def function(y, b, n):", *(f"y = {step}" for step in steps), f"return {ending}"]
    text = "\n    ".join(line.replace("AXIS", str(draw.randrange(ndim))) for line in lines)
    names = {"np": np, "aioze": aioze}
    exec(text, names)
    return text, aioze.fuse(names["function"])


async def draw_input(draw, device, shape, dtype, is_real):
    """An array, and the same values as an array or a buffer in a random layout."""
    strides = [draw.choice((1, 1, 1, 2, -1)) for _ in shape]
    order = list(range(len(shape)))
    if draw.random() < 0.3:
        draw.shuffle(order)
    whole = [shape[axis] * abs(strides[axis]) for axis in order]
    source = np.random.default_rng(draw.getrandbits(32))
    data = (source.uniform(-2, 2, whole) if is_real else source.integers(0, 6, whole)).astype(dtype)
    given = await device.from_host(data) if draw.random() < 0.7 else data
    index = tuple(slice(None, None, stride) for stride in strides)
    back = np.argsort(order).tolist()
    return data.transpose(back)[index], given.transpose(back)[index]


def draw_shape(draw, ndim, turn):
    """Small in the first turns, and then with one long axis, or in turn 5 with two wide ones."""
    if turn < 3:
        return draw.choices((1, 2, 3, 8, 33), k=ndim)
    shape = draw.choices((1, 2, 3), k=ndim)
    shortest, longest = (16_000, 20_000) if turn > 5 else (50, 5000)
    shape[draw.randrange(ndim)] = draw.randint(shortest, longest)
    if turn == 5:
        shape = [min(extent, 300) for extent in shape]
        shape[draw.randrange(ndim)] = draw.choice((32, 64, 100))
    return shape


def takes_cpu_kernels(device):
    """A GPU takes only its own kind of kernels, and the CPU driver takes both."""
    return "AIOZE_driver_cpu" in device.info._hardware.extensions


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


async def check(device, seed):
    """Check one function on eight inputs. Return its largest error, as a part of that allowed."""
    draw = random.Random(seed)
    is_real = bool(seed % 2)
    worst = 0
    choices = [
        x for x in (FLOATS if is_real else DTYPES) if device.info.has("fp64") or x != "float64"
    ]
    ndim, dtypes = draw.randint(1, 4), draw.choices(choices, k=2)
    if set(dtypes) == {"float16", "bfloat16"}:  # NumPy has no type that holds both.
        dtypes[1] = "float32"
    text, function = draw_function(draw, ndim, is_real)
    device._runtime.fusions = fusions = device._runtime.fusions or Fusions(device._runtime)
    fusions._on_cpu = takes_cpu_kernels(device) and seed % 4 < 2
    for turn in range(8):
        shape = draw_shape(draw, ndim, turn)
        a, given_a = await draw_input(draw, device, shape, dtypes[0], is_real)
        broadcast = [draw.choice((1, extent)) for extent in shape]
        b, given_b = await draw_input(draw, device, broadcast, dtypes[1], is_real)
        n = draw.randint(1, 4)
        found = as_tuple(await device.apply(function, given_a, given_b, n))
        with np.errstate(all="ignore"):
            expected = tuple(map(np.asarray, as_tuple(function(a, b, n))))
        context = f"seed {seed}, turn {turn}, {dtypes}, {a.shape} and {b.shape}\n{text}"
        assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected], (
            context
        )
        if not is_real:
            for mine, theirs in zip(found, expected, strict=True):
                np.testing.assert_array_equal(mine, theirs, context)
            continue
        exact = function(*(x.astype(np.float64).astype(np.longdouble) for x in (a, b)), n)
        allowed = ERROR_EACH * text.count("\n") * max(float(ml_dtypes.finfo(x).eps) for x in dtypes)
        for mine, theirs in zip(found, as_tuple(exact), strict=True):
            error = np.abs(mine.astype(np.float64) - theirs).max() / max(np.abs(theirs).max(), 1)
            assert error <= allowed, f"an error of {error} is over {allowed}: {context}"
            worst = max(worst, error / allowed)
    return worst


async def main(first, last):
    async with aioze.open_device() as device:
        for seed in range(first, last):
            print(f"seed {seed}: {await check(device, seed):.0%} of the allowed error", flush=True)
    print(f"{last - first} functions matched NumPy")


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
