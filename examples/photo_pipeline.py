"""Blur photographs and find their edges on a device, several at a time.

Each image is uploaded, filtered, downloaded and saved as a PNG. While one is on the compute engine,
others are on the copy engines, or being decoded and encoded in threads.
"""

import argparse
import asyncio
import contextlib
import importlib.metadata
import io
import sys
import time
from pathlib import Path
from typing import Any, TypeAlias

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from tqdm import tqdm

import aioze
from aioze.tracing import Trace

Image: TypeAlias = NDArray[Any]

SIGMA, RADIUS = 1.5, 5  # of the Gaussian blur, in pixels
GROUP_WIDTH, GROUP_HEIGHT = 64, 4  # A launch of multiples of these can be cut into large groups.
ORIENTATION_TAG = 0x0112  # in EXIF
PIL.Image.MAX_IMAGE_PIXELS = None  # Pillow needs no limit, since it reads only the tags here.
PIXEL_TYPES = {np.dtype(np.uint8): "uchar", np.dtype(np.uint16): "ushort"}
SAMPLES = (
    "astronaut.png brick.png camera.png chelsea.png coffee.png coins.png grass.png gravel.png "
    "hubble_deep_field.jpg ihc.png moon.png motorcycle_left.png retina.jpg rocket.jpg"
)


class UnusableImageError(Exception):
    """An image cannot be decoded or filtered, and is skipped."""


class Filters:
    """The kernels, built for each pixel type."""

    def __init__(
        self, device: aioze.Device, modules: list[aioze.Module], weights: aioze.Buffer, limit: int
    ) -> None:
        self.device = device
        self.modules = dict(zip(PIXEL_TYPES, modules, strict=True))
        self.weights = weights
        self.max_image_bytes = min(limit, device.info.total_memory) - weights.nbytes
        """The most memory that one image can ever get, since the weights stay on the device."""

    @classmethod
    async def build(cls, device: aioze.Device, limit: int = sys.maxsize) -> "Filters":
        source = await asyncio.to_thread(Path(__file__).with_name("photo_filters.cl").read_text)
        builds = (device.compile(source, options=[f"-DPIXEL={t}"]) for t in PIXEL_TYPES.values())
        modules = await asyncio.gather(*builds)
        bell = np.exp(-0.5 * (np.arange(-RADIUS, RADIUS + 1) / SIGMA) ** 2)
        weights = await device.from_host((bell / bell.sum()).astype(np.float32))
        return cls(device, modules, weights, limit)

    async def apply(self, image: Image) -> Image:
        device, kernels = self.device, self.modules[image.dtype]
        height, width = image.shape[:2]
        channels = image.size // (height * width)
        extent = width, height, channels
        size = round_up(width * channels, GROUP_WIDTH), round_up(height, GROUP_HEIGHT)
        needed = image.nbytes + 2 * image.size * np.dtype(np.float32).itemsize
        if needed > self.max_image_bytes:
            raise UnusableImageError(
                f"it needs {needed:,} bytes, and there are {self.max_image_bytes:,}; "
                "see --memory-mib"
            )
        # An image waits here until all three of its buffers fit.
        async with device.reserve(needed):
            with (
                await device.empty(image.shape, image.dtype) as pixels,
                await device.empty(image.shape, np.float32) as half_blurred,
                await device.empty(image.shape, np.float32) as blurred,
            ):
                blur = self.weights, RADIUS, *extent
                queue = device.queue(ordered=True)
                queue.memcpy(pixels, image)
                queue.launch(kernels["blur_rows"], size, pixels, half_blurred, *blur)
                queue.launch(kernels["blur_columns"], size, half_blurred, blurred, *blur)
                queue.launch(kernels["edges"], size, blurred, pixels, *extent)
                return await queue.to_host(pixels)


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def orientation_of(data: bytes) -> int:
    """Return how the camera was held, as EXIF's number from 1 to 8. 1 is upright."""
    # OpenCV turns a TIFF itself, and Pillow would decode a whole PNG only to find no tag.
    if data.startswith((b"II", b"MM")) or (data.startswith(b"\x89PNG") and b"eXIf" not in data):
        return 1
    try:
        with PIL.Image.open(io.BytesIO(data)) as header:
            orientation = header.getexif().get(ORIENTATION_TAG)
    except (OSError, SyntaxError, ValueError):
        return 1  # It is a format that only OpenCV reads, or its tags are damaged.
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def upright(image: Image, orientation: int) -> Image:
    """Undo an EXIF orientation: 5 to 8 are transposed, and most are also flipped."""
    if orientation >= 5:
        image = image.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(image[::rows, ::columns])


def read_image(path: Path) -> Image:
    data = path.read_bytes()
    mode = cv2.IMREAD_UNCHANGED  # No other mode keeps alpha, but this one ignores the orientation.
    image: Image | None = cv2.imdecode(np.frombuffer(data, np.uint8), mode) if data else None
    if image is None:
        raise UnusableImageError("it is not an image, or it is damaged")
    if image.dtype not in PIXEL_TYPES:
        raise UnusableImageError(f"its samples are {image.dtype}, not 8- or 16-bit unsigned")
    return upright(image, orientation_of(data))


def write_image(path: Path, image: Image) -> None:
    path.write_bytes(cv2.imencode(".png", image)[1].tobytes())


def name_outputs(paths: list[Path], folder: Path) -> list[tuple[Path, Path]]:
    """Pair each input with an output that is neither an input nor another output."""
    taken, pairs = {path.resolve() for path in paths}, []
    for path in paths:
        output, count = folder / f"{path.stem}.png", 1
        while output.resolve() in taken:
            count += 1
            output = folder / f"{path.stem}-{count}.png"
        taken.add(output.resolve())
        pairs.append((path, output))
    return pairs


async def process(
    filters: Filters, jobs: list[tuple[Path, Path]], depth: int, title: str
) -> tuple[list[tuple[Path, Path]], float]:
    """Keep `depth` images in flight. Return the jobs that succeeded, and the seconds taken."""
    waiting, finished = iter(jobs), []

    async def worker() -> None:
        for source, output in waiting:
            try:
                image = await asyncio.to_thread(read_image, source)
                await asyncio.to_thread(write_image, output, await filters.apply(image))
                finished.append((source, output))
            except (UnusableImageError, OSError, MemoryError, cv2.error) as error:
                progress.write(f"skipped {source}: {error}", file=sys.stderr)
            progress.update()

    start = time.perf_counter()
    with tqdm(total=len(jobs), desc=f"{title:>13}", unit="image") as progress:
        await asyncio.gather(*(worker() for _ in range(depth)))
    return finished, time.perf_counter() - start


async def run(jobs: list[tuple[Path, Path]], options: argparse.Namespace) -> int:
    limit, traced = options.memory_mib << 20, options.trace is not None
    async with aioze.open_device(memory_limit=limit, profile=traced) as device:
        print(f"Device: {device.info.name} ({device.info.id})", flush=True)
        filters = await Filters.build(device, limit)
        with Trace(device) if traced else contextlib.nullcontext() as trace:
            finished, overlapped = await process(filters, jobs, options.depth, "filtering")
        if trace is not None:
            save = trace.save_svg if options.trace.suffix == ".svg" else trace.save_perfetto
            await asyncio.to_thread(save, options.trace)
        comparison = ""
        if finished and not options.no_compare:
            # The first run paid for cold pools and file caches, so both ways are timed after it.
            finished, serial = await process(filters, finished, 1, "one at a time")
            finished, overlapped = await process(filters, finished, options.depth, "overlapped")
            comparison = f"; one at a time: {serial:.3f} s ({serial / overlapped:.2f}x)"
    print(f"Overlapped, {options.depth} in flight: {overlapped:.3f} s{comparison}")
    print(f"Saved {len(finished)} of {len(jobs)} images in {options.output}")
    return 0 if len(finished) == len(jobs) else 1


def sample_photographs() -> list[Path]:
    try:  # Their folder differs between releases.
        files = {file.name: file for file in importlib.metadata.files("scikit-image") or ()}
        return [Path(str(files[name].locate())) for name in SAMPLES.split()]
    except (importlib.metadata.PackageNotFoundError, KeyError):
        sys.exit("name some images, or install scikit-image for its sample photographs")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="AIOZE_DEVICE picks the device.")
    add = parser.add_argument
    add("images", nargs="*", type=Path, metavar="IMAGE", help="default: scikit-image's photographs")
    add("-o", "--output", type=Path, default=Path("edges"), help="folder (default: edges)")
    add("--depth", type=positive, default=4, help="images in flight (default: 4)")
    add("--memory-mib", type=positive, default=4096, help="device memory to use (default: 4096)")
    add("--no-compare", action="store_true", help="skip the two timed runs")
    add("--trace", type=Path, metavar="FILE", help="save a timeline: .svg, or else for Perfetto")
    options = parser.parse_args()
    jobs = name_outputs(options.images or sample_photographs(), options.output)
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        return asyncio.run(run(jobs, options))
    except (aioze.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
