"""Times a bilinear resize of RGBA frames to and from 4K, beside CuPy's texture objects.

    python benchmarks/image_resize.py

Each contender reads a texture and writes a surface, in groups of 32 by 8. Frames take turns, so
that none stays in the GPU's cache. Without an NVIDIA GPU and CuPy, only OpenCL C is timed.
"""

import asyncio
import importlib
import importlib.util
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import aioze

WARM_UP_ROUNDS = 2  # aioze's graphs also record their lists in these.
ROUNDS = 7
FRAMES = 4
GROUP = 32, 8
RESIZES = ((2160, 3840), (1080, 1920)), ((1080, 1920), (2160, 3840))

OPENCL = """
const sampler_t bilinear = CLK_FILTER_LINEAR | CLK_ADDRESS_CLAMP_TO_EDGE;

kernel void resize(read_only image2d_t src, write_only image2d_t dst, float scale) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(dst, at, read_imagef(src, bilinear, (convert_float2(at) + 0.5f) * scale));
}
"""
CUDA = """
extern "C" __global__ void resize(cudaTextureObject_t src, cudaSurfaceObject_t dst, float scale) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    float4 c = tex2D<float4>(src, (x + 0.5f) * scale, (y + 0.5f) * scale);
    surf2Dwrite(make_uchar4(__float2int_rn(c.x * 255), __float2int_rn(c.y * 255),
                            __float2int_rn(c.z * 255), __float2int_rn(c.w * 255)), dst, 4 * x, y);
}
"""


class Contender(NamedTuple):
    """One way to resize frames."""

    launch: Callable[[int], Awaitable[object]]
    """Submits that many resizes, and waits for them."""
    replay: Callable[[], Awaitable[object]]
    """Replays a graph of many resizes, which leaves only the device's time."""
    result: Callable[[], Awaitable[NDArray[Any]]]


async def on_aioze(
    device: aioze.Device,
    kernel: aioze.Kernel,
    as_texture: bool,
    frame: NDArray[Any],
    shape: tuple[int, int],
    run_length: int,
) -> Contender:
    scale = frame.shape[0] / shape[0]
    arguments = []
    dst = await device.image((*shape, 4), np.uint8, normalized=True)
    for _ in range(FRAMES):
        src = await device.image(frame.shape, np.uint8, normalized=True)
        await device.memcpy(src, frame)
        arguments.append((src.texture(aioze.Sampler("linear")) if as_texture else src, dst, scale))
    graph, size = device.graph(), shape[::-1]
    for i in range(run_length):
        graph.launch(kernel, size, *arguments[i % FRAMES], group=GROUP)

    async def launch(count: int) -> None:
        for i in range(count):
            last = device.launch(kernel, size, *arguments[i % FRAMES], group=GROUP)
        await last

    return Contender(launch, graph.replay, lambda: device.to_host(dst))


def on_cupy(frame: NDArray[Any], shape: tuple[int, int], run_length: int) -> Contender:
    cupy = importlib.import_module("cupy")
    cuda, textures = cupy.cuda.runtime, cupy.cuda.texture
    channels = textures.ChannelFormatDescriptor(8, 8, 8, 8, cuda.cudaChannelFormatKindUnsigned)
    sampler = textures.TextureDescriptor(
        (cuda.cudaAddressModeClamp,) * 2,
        cuda.cudaFilterModeLinear,
        cuda.cudaReadModeNormalizedFloat,
    )

    def array(height: int, width: int) -> Any:
        pixels = textures.CUDAarray(channels, width, height, flags=cuda.cudaArraySurfaceLoadStore)
        return textures.ResourceDescriptor(cuda.cudaResourceTypeArray, cuArr=pixels)

    dst = array(*shape)
    scale = np.float32(frame.shape[0] / shape[0])
    surface = textures.SurfaceObject(dst)
    arguments = []
    for _ in range(FRAMES):
        src = array(*frame.shape[:2])
        src.cuArr.copy_from(frame.reshape(len(frame), -1))
        arguments.append((textures.TextureObject(src, sampler), surface, scale))
    kernel, stream = cupy.RawKernel(CUDA, "resize"), cupy.cuda.Stream(non_blocking=True)
    groups = shape[1] // GROUP[0], shape[0] // GROUP[1]
    kernel.compile()
    cuda.deviceSynchronize()

    def submit(count: int) -> None:
        with stream:
            for i in range(count):
                kernel(groups, GROUP, arguments[i % FRAMES])

    stream.begin_capture()
    submit(run_length)
    graph = stream.end_capture()

    async def launch(count: int) -> None:
        submit(count)
        stream.synchronize()

    async def replay() -> None:
        graph.launch(stream)
        stream.synchronize()

    async def result() -> NDArray[Any]:
        pixels = np.empty((shape[0], 4 * shape[1]), np.uint8)
        dst.cuArr.copy_to(pixels)
        return pixels.reshape(*shape, 4)

    return Contender(launch, replay, result)


async def compare(contenders: dict[str, Contender], run_length: int) -> None:
    """Print each contender's time for one resize: awaited alone, among `run_length` with one wait,
    and in a graph of as many. All must give the pixels that the first does, to within one."""
    times: dict[str, list[list[float]]] = {name: [] for name in contenders}
    for _ in range(WARM_UP_ROUNDS + ROUNDS):
        for name, contender in contenders.items():
            clock = [time.perf_counter()]
            for _ in range(run_length // 10):
                await contender.launch(1)
            clock.append(time.perf_counter())
            await contender.launch(run_length)
            clock.append(time.perf_counter())
            await contender.replay()
            clock.append(time.perf_counter())
            counts = run_length // 10, run_length, run_length
            times[name].append(list(np.diff(clock) / counts * 1e6))
    first = await next(iter(contenders.values())).result()
    for name, rounds in times.items():
        alone, in_run, in_graph = map(statistics.median, zip(*rounds[WARM_UP_ROUNDS:], strict=True))
        error = abs(first.astype(np.int16) - await contenders[name].result()).max()
        assert error <= 1, f"{name} differs by {error}"
        print(f"{name:>24}: {alone:7.1f} alone, {in_run:7.1f} in a run, {in_graph:7.1f} in a graph")


async def main() -> None:
    async with aioze.open_device() as device:
        on_nvidia = "cuda" in device.info.languages
        run_length = 200 if device.info.type == "gpu" else 10
        print(f"{device.info.name}; µs for one resize, medians of {ROUNDS} rounds")
        modules = {"OpenCL C": device.compile(OPENCL)}
        if on_nvidia:
            modules["OpenCL C, relaxed math"] = device.compile(
                OPENCL, options=["-cl-fast-relaxed-math"]
            )
            modules["CUDA C"] = device.compile(CUDA, language="cuda")
        built = dict(zip(modules, await asyncio.gather(*modules.values()), strict=True))
        for before, after in RESIZES:
            print(f"{before[1]} x {before[0]} to {after[1]} x {after[0]}")
            frame = np.random.default_rng(0).integers(0, 256, (*before, 4), np.uint8)
            contenders = {
                name: await on_aioze(
                    device, module["resize"], name == "CUDA C", frame, after, run_length
                )
                for name, module in built.items()
            }
            if on_nvidia and importlib.util.find_spec("cupy"):
                contenders["CuPy"] = on_cupy(frame, after, run_length)
            await compare(contenders, run_length)


if __name__ == "__main__":
    asyncio.run(main())
