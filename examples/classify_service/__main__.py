"""Serve an image classifier: POST a JPEG or a PNG to /classify, and get its top five labels.

pip install torch 'aioze[cpu,classify]'
python examples/classify_service
curl --data-binary @cat.jpg http://127.0.0.1:8000/classify
"""

import argparse
import asyncio
import gc
import io
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from transformers import AutoModelForImageClassification, ImageProcessingMixin

import aioze
from aioze import serving

Pixels = NDArray[np.uint8]

TOP = 5
BATCH_SIZES = 1, 4, 16, 32
LONGEST_EDGE = 65_535  # It is JPEG's limit. A PNG of millions of thin rows would take gigabytes.
Image.MAX_IMAGE_PIXELS = None  # `decode` has a limit of its own.


class Classifier:
    """A Hugging Face model, and the preparation of images that it was trained with."""

    def __init__(self, name: str, device: str) -> None:
        """Load the model onto a PyTorch device. This blocks, and may download the model."""
        settings, _ = ImageProcessingMixin.get_image_processor_dict(name)
        size = settings["size"]
        self.side: int = size if isinstance(size, int) else min(size.values())
        """The model takes squares of this many pixels a side."""
        self.crop: float = settings.get("crop_pct", 1.0)
        """The fraction of an image's shorter edge that the square covers."""
        self._dtype = torch.float32 if device == "cpu" else torch.float16
        self._mean = torch.tensor(settings["image_mean"], device=device)
        self._deviation = torch.tensor(settings["image_std"], device=device)
        net = AutoModelForImageClassification.from_pretrained(name).eval()
        self.labels: dict[int, str] = net.config.id2label
        self._net = net.to(device, self._dtype, memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the best probabilities and their classes, for (n, side, side, 3) bytes."""
        planes = ((images / 255 - self._mean) / self._deviation).permute(0, 3, 1, 2)
        scores = self._net(planes.to(self._dtype)).logits.float().softmax(1)
        return tuple(scores.topk(min(TOP, len(self.labels))))


def upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    # Some cameras write faulty tags. Pillow raises over them only after it has turned the image.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, and not scale it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # A viewer shows white there, whatever colour is stored.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def crop_range(edge: int, shorter: int, side: int, crop: float) -> tuple[float, float]:
    """Return where the model's square starts and ends along one edge, in the image's own pixels.

    In training, the shorter edge was scaled to `side / crop`, and the middle `side` was cut out.
    """
    scaled = int(side / crop) * edge // shorter
    start = (scaled - side) // 2
    return start * edge / scaled, (start + side) * edge / scaled


def decode(data: bytes, side: int, crop: float, max_pixels: int) -> Pixels:
    """Return the middle of the picture, as (side, side, 3) bytes."""
    try:
        with Image.open(io.BytesIO(data), formats=["JPEG", "PNG"]) as file:
            if file.width * file.height > max_pixels:
                raise HTTPException(413, f"the image has more than {max_pixels} pixels")
            if max(file.size) > LONGEST_EDGE:
                raise HTTPException(413, f"an edge has more than {LONGEST_EDGE} pixels")
            file.draft(None, (4 * side, 4 * side))  # A large JPEG is decoded at a smaller scale.
            image = upright_rgb(file)
    except HTTPException:
        raise
    except UnidentifiedImageError:
        raise HTTPException(415, "the body is not a JPEG or a PNG") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise HTTPException(400, f"the image is damaged: {error}") from None
    # Scaling only the middle gives the same pixels, and cannot blow a thin image up.
    (left, right), (top, bottom) = (crop_range(n, min(image.size), side, crop) for n in image.size)
    box = left, top, right, bottom
    return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC, box))


def lifespan_of(args: argparse.Namespace) -> Callable[[FastAPI], Any]:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
        async with aioze.open_device(args.device) as device:
            where = device.info.id if device.info.id.startswith("cuda") else "cpu"
            classifier = await asyncio.to_thread(Classifier, args.model, where)
            example = np.zeros((1, classifier.side, classifier.side, 3), np.uint8)
            model = await device.capture(classifier.forward, example, batch_sizes=BATCH_SIZES)

            async def run_batch(images: list[Pixels]) -> list[Any]:
                scores, classes = await device.apply(model, np.stack(images))
                return list(zip(scores.tolist(), classes.tolist(), strict=True))

            async with serving.Batcher(
                run_batch,
                max_size=max(BATCH_SIZES),
                max_pending=args.max_pending,
                max_in_flight=1 if where == "cpu" else 4,  # One batch takes all of a CPU's cores.
            ) as batcher:
                gc.freeze()  # A full collection of PyTorch's objects would stall the loop.
                yield {"classifier": classifier, "batcher": batcher}

    return lifespan


def create_app(args: argparse.Namespace) -> FastAPI:
    app = FastAPI(title="Image classification", lifespan=lifespan_of(args))
    request_places = asyncio.Semaphore(args.max_pending)  # It bounds the bodies in memory too.

    async def labels_of(body: bytes, state: Any) -> JSONResponse:
        side, crop, labels = state.classifier.side, state.classifier.crop, state.classifier.labels
        pixels = await asyncio.to_thread(decode, body, side, crop, args.max_pixels)
        best = zip(*await state.batcher(pixels), strict=True)
        return JSONResponse([{"label": labels[number], "score": score} for score, number in best])

    @app.post("/classify")
    async def classify(request: Request) -> JSONResponse:
        if request_places.locked():
            raise HTTPException(503, "the service is overloaded", {"Retry-After": "1"})
        receive = request.receive
        try:
            async with request_places, asyncio.timeout(args.timeout):
                body = await serving.read_body(request.scope, receive, max_bytes=args.max_bytes)
                return await serving.while_connected(receive, labels_of(body, request.state))
        except serving.BodyTooLargeError as error:
            raise HTTPException(413, str(error)) from None
        except serving.DisconnectedError:
            raise HTTPException(499, "the client left") from None
        except TimeoutError:
            raise HTTPException(504, f"the request took more than {args.timeout} s") from None

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"model": args.model}

    return app


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default="microsoft/resnet-50", help="a name on Hugging Face, or a folder")
    add("--device", help="a selector, such as cpu or cuda:1")
    add("--host", default="127.0.0.1", help="the address to listen on")
    add("--port", type=int, default=8000, help="0 lets the system pick")
    add("--max-bytes", type=positive, default=20_000_000, help="of a file; more gets 413")
    add("--max-pixels", type=positive, default=64_000_000, help="of an image; more gets 413")
    add("--max-pending", type=positive, default=256, help="requests at once; more get 503")
    add("--timeout", type=positive, default=60, help="seconds for a request; longer gets 504")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    uvicorn.run(create_app(args), host=args.host, port=args.port, lifespan="on", access_log=False)


if __name__ == "__main__":
    main()
