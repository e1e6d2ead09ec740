"""The search service on Ray Serve. Each replica holds the whole matrix on its own device.

    serve run --working-dir . on_ray:build embeddings=/data/rows.npy replicas=2

Run that in this folder, with `gpus=0` for the CPU. The file must have the same path on every node.
`/health` and `/metrics` describe whichever replica answers. A request that is on a node when that
dies can fail, and is safe to repeat.
"""

from pathlib import Path
from typing import Any

from device_index import DeviceIndex
from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field
from ray import serve
from routes import Limits, create_app
from server import warm_up

import aioze
from aioze.serving.ray import selector


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid")

    embeddings: Path
    """Every node reads it at this path."""
    replicas: int = Field(1, ge=1)
    gpus: float = Field(1, ge=0, le=1)
    """The share of a GPU that each replica gets. With 0, replicas run on the CPU."""


class Replica:
    """One copy of the service. Serve awaits its constructor and its destructor."""

    async def __init__(self, embeddings: Path, limits: Limits) -> None:  # type: ignore[misc]
        self._limits = limits
        self._device = await aioze.open_device(selector())
        self._index = await DeviceIndex.load(self._device, embeddings, limits.max_batch)
        await warm_up(self._index, limits)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._index, self._limits)

    async def check_health(self) -> None:
        if self._index.is_lost():  # Serve then replaces the replica.
            raise aioze.DeviceLostError(f"{self._index.name} is lost")

    async def __del__(self) -> None:
        """Close the device, after the replica's last request."""
        if hasattr(self, "_device"):
            await self._device.aclose()


def build(arguments: Arguments) -> Any:
    limits = Limits()
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="search",
        num_replicas=arguments.replicas,
        ray_actor_options={"num_gpus": arguments.gpus},
        # Serve's defaults would let no batch fill, and would queue without a bound.
        max_ongoing_requests=limits.max_pending,
        max_queued_requests=limits.max_pending,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(arguments.embeddings, limits)
