"""examples/classify_service without aioze's device: `classify_peer.py KIND [its options]`.

A KIND that is a number calls eager PyTorch in that many threads, with as many batches in flight.
`ray` also puts Ray Serve and `serve.batch` in place of uvicorn and the batcher. `none`
runs no model at all, which shows what HTTP and decoding cost.
"""

import argparse
import asyncio
import gc
import os
import runpy
import socket
import sys
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import uvicorn
from fastapi.responses import JSONResponse

from aioze import serving

EXAMPLE = Path(__file__).parents[1] / "examples" / "classify_service" / "__main__.py"
TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def eager(classifier: Any, images: list[Any]) -> list[Any]:
    with torch.inference_mode():
        scores, classes = classifier.forward(torch.from_numpy(np.stack(images)).to(TORCH_DEVICE))
        return list(zip(scores.tolist(), classes.tolist(), strict=True))


def warm_threads(classifier: Any, count: int, largest: int) -> ThreadPoolExecutor:
    """Return a pool of threads, each of which has run every size of batch up to `largest`.

    cuDNN makes a plan for each size of batch in each thread, so `to_thread` would be slower.
    """
    blank = np.zeros((classifier.side, classifier.side, 3), np.uint8)
    threads = ThreadPoolExecutor(count)
    all_started = threading.Barrier(count)  # It makes each thread take exactly one call of `warm`.

    def warm(_: int) -> None:
        all_started.wait()
        for size in range(1, largest + 1) if TORCH_DEVICE == "cuda" else ():
            eager(classifier, [blank] * size)

    list(threads.map(warm, range(count)))
    return threads


def lifespan_of(example: dict[str, Any], args: argparse.Namespace, kind: str) -> Any:
    """Return a lifespan to replace the example's, with a batcher that calls eager PyTorch."""

    @asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[dict[str, Any]]:
        classifier = example["Classifier"](args.model, TORCH_DEVICE)
        largest = max(example["BATCH_SIZES"])
        in_flight = 1 if kind == "none" else int(kind)
        threads = warm_threads(classifier, in_flight, largest)
        loop = asyncio.get_running_loop()

        async def run_batch(images: list[Any]) -> list[Any]:
            if kind == "none":
                return [([0.2] * 5, range(5))] * len(images)
            return await loop.run_in_executor(threads, eager, classifier, images)

        async with serving.Batcher(run_batch, max_size=largest, max_in_flight=in_flight) as batcher:
            gc.freeze()
            yield {"classifier": classifier, "batcher": batcher}

    return lifespan


def serve_with_ray(largest: int, args: argparse.Namespace) -> None:
    if "RAY_ADDRESS" not in os.environ or [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this through classification.py, whose cluster reaches nothing outside")
    import ray
    from ray import serve

    class Service:
        def __init__(self) -> None:
            example = runpy.run_path(str(EXAMPLE))
            self.classifier = example["Classifier"](args.model, TORCH_DEVICE)
            self.decode = example["decode"]
            gc.freeze()

        @serve.batch(max_batch_size=largest, batch_wait_timeout_s=0)  # type: ignore[untyped-decorator]
        async def run_batch(self, images: list[Any]) -> list[Any]:
            return await asyncio.to_thread(eager, self.classifier, images)

        async def __call__(self, request: Any) -> JSONResponse:
            net, body = self.classifier, await request.body()
            pixels = await asyncio.to_thread(self.decode, body, net.side, net.crop, args.max_pixels)
            best = zip(*await self.run_batch(pixels), strict=True)
            return JSONResponse([{"label": net.labels[c], "score": s} for s, c in best])

    ray.init(os.environ["RAY_ADDRESS"])
    deployment = serve.deployment(
        ray_actor_options={"num_cpus": os.cpu_count(), "num_gpus": 1},
        max_ongoing_requests=args.max_pending,
        logging_config={"enable_access_log": False},
    )(Service)
    serve.start(http_options={"host": args.host, "port": args.port})
    serve.run(deployment.bind(), blocking=True)


def main() -> None:
    kind = sys.argv.pop(1)  # The example parses the remaining arguments.
    example = runpy.run_path(str(EXAMPLE))
    args = example["parse_arguments"]()
    if kind == "ray":
        serve_with_ray(max(example["BATCH_SIZES"]), args)
        return
    app = example["create_app"](args)
    app.router.lifespan_context = lifespan_of(example, args, kind)
    uvicorn.run(app, host=args.host, port=args.port, lifespan="on", access_log=False)


if __name__ == "__main__":
    main()
