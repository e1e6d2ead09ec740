"""What to sample, and what OpenCL's specification says of it.

As a script, it saves what PyOpenCL gives on the CPU for all of these, in the file that is named.
"""

import itertools
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

SOURCE = Path(__file__).with_name("image_kernels.cl").read_text()
SIDES = 3, 5, 7
ADDRESSES = "none", "clamp_to_edge", "clamp", "repeat", "mirrored_repeat"
SAMPLERS = [
    (filter_, address, normalized)
    for filter_, address, normalized in itertools.product(
        ("nearest", "linear"), ADDRESSES, (False, True)
    )
    if normalized or "repeat" not in address
]


class Format(NamedTuple):
    dimensions: int
    channels: int
    dtype: str
    normalized: bool = False

    def __str__(self):
        return f"{self.dimensions}d-{self.channels}x{self.dtype}{'-normalized' * self.normalized}"

    @property
    def shape(self):
        return *SIDES[-self.dimensions :], self.channels

    @property
    def reads(self):
        """As the kernels take it."""
        return 0 if self.normalized else "fiu".index(self.dtype[0])

    @property
    def texel(self):
        return np.dtype("fiu"[self.reads] + "4")

    def pixels(self):
        random = np.random.default_rng(self.channels)
        if self.dtype[0] == "f":
            return random.uniform(-1, 1, self.shape).astype(self.dtype)
        limits = np.iinfo(self.dtype)
        pixels = random.integers(limits.min, limits.max, self.shape, self.dtype)
        pixels.flat[:2] = limits.min, limits.max
        return pixels

    def texels(self, pixels):
        """All four channels of each pixel, as a kernel sees them."""
        if self.normalized:
            pixels = np.maximum(pixels / np.iinfo(self.dtype).max, -1)
        texels = np.zeros((*pixels.shape[:-1], 4), self.texel)
        texels[..., 3], texels[..., : self.channels] = 1, pixels
        return texels

    def samplers(self):
        return [each for each in SAMPLERS if each[0] == "nearest" or self.reads == 0]


TYPES = [(code, False) for code in ("u1", "u2", "u4", "i1", "i2", "i4", "f2", "f4")]
TYPES += [(code, True) for code in ("u1", "u2", "i1", "i2")]
FORMATS = [
    Format(n, channels, *type_) for n in (1, 2, 3) for channels in (1, 2, 4) for type_ in TYPES
]
SAMPLED = [
    Format(n, *rest)
    for n in (1, 2, 3)
    for rest in ((4, "f4"), (1, "f4"), (4, "u1", True), (2, "f2"), (4, "i2"), (1, "u4"))
]


def coordinates(format, sampler):
    """Around the image and far beyond. None is near a pixel's edge, where rounding may differ."""
    _, address, normalized = sampler
    sizes = np.array([*format.shape[-2::-1], 1, 1, 1][:4])
    random = np.random.default_rng(0)
    at = random.integers(-2 * sizes, 3 * sizes, (96, 4))
    at[:64] = random.integers(-1, sizes + 1, (64, 4))
    at = at + random.uniform(0.05, 0.95, at.shape)
    if address == "none":  # Anything may come from outside.
        at = np.clip(at, 0.55, np.maximum(sizes - 0.55, 0.55))
    return (at / sizes if normalized else at).astype(np.float32)


def by_the_specification(format, sampler, at):
    filter_, address, normalized = sampler
    texels = format.texels(format.pixels())
    border = format.texels(np.zeros(format.channels, format.dtype))
    taps = []
    for axis, size in enumerate(format.shape[-2::-1]):
        u = at[:, axis].astype(float)
        if address == "mirrored_repeat":
            u = abs(u - 2 * np.rint(u / 2))
        u = u * size if normalized else u
        if filter_ == "nearest":
            pairs = [(np.floor(u), 1)]
        else:
            low, weight = np.divmod(u - 0.5, 1)
            pairs = [(low, 1 - weight), (low + 1, weight)]
        taps.append(
            [(i.astype(int) % size if address == "repeat" else i.astype(int), w) for i, w in pairs]
        )
    total = np.zeros((len(at), 4))
    for corner in itertools.product(*taps[::-1]):
        indices, weights = zip(*corner, strict=True)
        inside = [np.clip(i, 0, n - 1) for i, n in zip(indices, format.shape, strict=False)]
        values = texels[tuple(inside)]
        if address == "clamp":
            values[np.any(np.not_equal(inside, indices), 0)] = border
        total += values * np.prod(weights, 0).reshape(-1, 1)
    return total.astype(format.texel)


def save_pyopencl(path):
    import pyopencl as cl

    context = cl.Context(cl.get_platforms()[0].get_devices(cl.device_type.CPU))
    queue = cl.CommandQueue(context)
    kernels = {
        each.function_name: each for each in cl.Program(context, SOURCE).build().all_kernels()
    }
    types = {"f4": "FLOAT", "f2": "HALF_FLOAT", "u1": "UNORM_INT8"}
    types |= {"i2": "SIGNED_INT16", "u4": "UNSIGNED_INT32"}
    copied, results = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, {}
    for format in SAMPLED:
        order = getattr(cl.channel_order, "RGBA"[: format.channels])
        described = cl.ImageFormat(order, getattr(cl.channel_type, types[format.dtype]))
        desc = cl.ImageDescriptor()
        desc.image_type = getattr(cl.mem_object_type, f"IMAGE{format.dimensions}D")
        desc.shape, desc.pitches = format.shape[-2::-1], (0, 0)
        # PyOpenCL's `create_image` makes no image of one dimension.
        image = cl.Image(
            context,
            copied,
            described,
            desc=desc,
            hostbuf=format.pixels(),
            _through_create_image=True,
        )
        for sampler in format.samplers():
            filter_, address, normalized = sampler
            modes = (
                getattr(cl.addressing_mode, address.upper()),
                getattr(cl.filter_mode, filter_.upper()),
            )
            at = coordinates(format, sampler)
            inputs, out = (cl.Buffer(context, copied, hostbuf=at) for _ in range(2))
            arguments = (
                image,
                cl.Sampler(context, normalized, *modes),
                np.int32(format.reads),
                inputs,
                out,
            )
            kernels[f"sample{format.dimensions}"](queue, (len(at),), None, *arguments)
            results[f"{format} {sampler}"] = result = np.empty(at.shape, format.texel)
            cl.enqueue_copy(queue, result, out)
    np.savez(path, **results)


if __name__ == "__main__":
    save_pyopencl(sys.argv[1])
