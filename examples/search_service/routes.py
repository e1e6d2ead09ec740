"""The HTTP side of the service. It knows an index only by the protocol below.

`POST /search` takes a `vector`, and a `k` of up to 1,000. It answers with `ids` and `scores`, best
first. Equal scores come in row order, and a row of zeros scores 0. Bad input gets 422, and a slow
body 408. Each query of a batch in flight takes 4 bytes of device memory for each row.
"""

import asyncio
import math
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Protocol

import numpy as np
import prometheus_client as prometheus
from embeddings import Hits, Query, normalize
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

import aioze
from aioze.serving import (
    Admission,
    Batcher,
    BodyTooLargeError,
    DisconnectedError,
    read_body,
    while_connected,
)

SEARCH = "/search"
RETRY_HEADERS = {"Retry-After": "1"}
MAX_K = 1000
CLIENT_LEFT = 499  # nginx's status for a request whose client did not wait for the answer


class Index(Protocol):
    name: str
    rows: int
    dims: int

    def is_lost(self) -> bool: ...
    def device_bytes(self) -> int: ...
    async def search(self, queries: list[Query]) -> list[Hits]: ...


@dataclass(frozen=True)
class Limits:
    max_batch: int = 32
    max_wait: float = 0.005
    max_in_flight: int = 2
    max_pending: int = 256
    max_body: int = 256 << 10
    timeout: float = 10.0


# The body of a search. A docstring would become a part of the OpenAPI schema.
class Search(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    vector: Annotated[list[float], Field(fail_fast=True)]
    k: Annotated[int, Field(ge=1, le=MAX_K)] = 10


def parse(body: bytes, index: Index) -> Query:
    try:
        search = Search.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "body"
        raise HTTPException(422, f"{place}: {first['msg']}") from None
    if len(search.vector) != index.dims:
        raise HTTPException(422, f"vector: it has {len(search.vector)} numbers, not {index.dims}")
    vector, length = np.array(search.vector), math.hypot(*search.vector)
    if not length:
        raise HTTPException(422, "vector: its length is 0, so it has no direction")
    # Dividing is quicker than `normalize`, but outside this range the length is not accurate.
    unit = (
        vector / length if sys.float_info.min <= length < math.inf else normalize(vector[None])[0]
    )
    return Query(unit, min(search.k, index.rows))


class Service:
    """The routes' handlers, with the batcher, the admission control and the metrics they share."""

    def __init__(self, index: Index, limits: Limits) -> None:
        self.index, self.limits = index, limits
        self.batcher = Batcher(
            self._search_batch,
            max_size=limits.max_batch,
            max_wait=limits.max_wait,
            max_pending=limits.max_pending,
            max_in_flight=limits.max_in_flight,
        )
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.requests = prometheus.Counter(
            "search_requests", "Searches, by HTTP status", ["status"], registry=registry
        )
        self.seconds = prometheus.Histogram(
            "search_seconds",
            "Time to answer a search that succeeds",
            buckets=[2.0**power for power in range(-11, 4)],
            registry=registry,
        )
        self.batch_size = prometheus.Histogram(
            "search_batch_size",
            "Queries in a batch",
            buckets=[2**power for power in range(9)],
            registry=registry,
        )
        for name, meaning, read in (
            ("search_pending", "Queries that wait for a batch", lambda: self.batcher.pending),
            ("search_device_bytes", "Device memory, in use or cached", index.device_bytes),
        ):
            prometheus.Gauge(name, meaning, registry=registry).set_function(read)
        refused = self.requests.labels(503)
        self.admission = Admission(self.batcher, paths=[SEARCH], on_refusal=refused.inc)

    async def _search_batch(self, queries: list[Query]) -> list[Hits]:
        self.batch_size.observe(len(queries))
        return await self.index.search(queries)

    async def search(self, request: Request) -> Response:
        """The ids of the k rows nearest to the vector, best first, and their cosines."""
        start = time.perf_counter()
        status = 500
        try:
            hits = await self._answer(request)
            await self.admission.pace_answer()
            status = 200
            self.seconds.observe(time.perf_counter() - start)
            return Response(to_json(hits._asdict()), media_type="application/json")
        except HTTPException as refusal:
            status = refusal.status_code
            raise
        except asyncio.CancelledError:  # Ray Serve cancels the route of a client that has left.
            status = CLIENT_LEFT
            raise
        finally:
            self.requests.labels(status).inc()

    async def _answer(self, request: Request) -> Hits:
        limits = self.limits
        body = None
        try:
            async with asyncio.timeout(limits.timeout):
                body = await read_body(request.scope, request.receive, max_bytes=limits.max_body)
                return await while_connected(request.receive, self.batcher(parse(body, self.index)))
        except BodyTooLargeError as error:
            raise HTTPException(413, str(error)) from None
        except DisconnectedError:
            raise HTTPException(CLIENT_LEFT, "the client left") from None
        except TimeoutError:
            if body is None:
                raise HTTPException(408, "the body did not arrive in time") from None
            raise HTTPException(504, "the search did not end in time") from None
        except (aioze.OverloadedError, aioze.OutOfMemoryError, aioze.DeviceLostError) as error:
            raise HTTPException(503, str(error), RETRY_HEADERS) from None

    async def health(self) -> Response:
        """Report the device's state. This waits for nothing, so a busy device cannot delay it."""
        index, lost = self.index, self.index.is_lost()
        state = {"device": index.name, "rows": index.rows, "dimensions": index.dims}
        return JSONResponse({"status": "lost" if lost else "ok", **state}, 503 if lost else 200)

    async def metrics(self) -> Response:
        text = prometheus.generate_latest(self.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)


def create_app(index: Index, limits: Limits) -> FastAPI:
    service = Service(index, limits)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with service.batcher:
            yield

    app = FastAPI(title="Nearest-neighbour search", lifespan=lifespan)
    # The route reads its own body, to bound its size, so FastAPI must be told the schema.
    body = {"content": {"application/json": {"schema": Search.model_json_schema()}}}
    app.post(SEARCH, openapi_extra={"requestBody": body})(service.search)
    app.get("/health")(service.health)
    app.get("/metrics")(service.metrics)
    app.add_middleware(service.admission.middleware)
    app.state.admission = service.admission
    return app
