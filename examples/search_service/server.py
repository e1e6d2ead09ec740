"""Runs the routes under uvicorn."""

import asyncio
import gc
import signal
import socket
from collections.abc import Coroutine
from typing import Any

import numpy as np
import uvicorn
from embeddings import Query
from refusing import refusing_protocol
from routes import Index, Limits, create_app

GC_THRESHOLD = 100_000
"""The number of new objects that starts a garbage collection. The requests of a full queue hold
fewer. A collection that walked those would take milliseconds, and would free nothing."""


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=2048)
    # Connections inherit this option. Without it, a response's body waits for the ACK of its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_server(index: Index, limits: Limits) -> uvicorn.Server:
    app = create_app(index, limits)
    config = uvicorn.Config(
        app,
        http=refusing_protocol(app.state.admission),
        lifespan="on",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        # Every request has ended by then, unless its client does not read the answer.
        timeout_graceful_shutdown=int(limits.timeout) + 2,
    )
    return uvicorn.Server(config)


async def warm_up(index: Index, limits: Limits) -> None:
    """Run full batches, so that a device with no room for them fails now, and not under load."""
    batch = [Query(np.zeros(index.dims), 1)] * limits.max_batch
    await asyncio.gather(*(index.search(batch) for _ in range(limits.max_in_flight)))


def quieten_collector() -> None:
    gc.freeze()  # A full collection over the imported modules would stall the loop.
    gc.set_threshold(GC_THRESHOLD)


async def prepare(index: Index, limits: Limits) -> uvicorn.Server:
    """Return a server that SIGINT or SIGTERM stops, once it has answered the begun requests."""
    await warm_up(index, limits)
    server = create_server(index, limits)
    server.config.load()
    # uvicorn raises the signal again when it has stopped. The default handlers would then end the
    # process while the device is still open.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    quieten_collector()
    return server


def describe(index: Index) -> str:
    return f"{index.rows} x {index.dims} from {index.name}"


def announce(description: str, listener: socket.socket) -> None:
    host, port, *_ = listener.getsockname()
    address = f"[{host}]" if ":" in host else host
    print(f"Serving {description} at http://{address}:{port}", flush=True)


async def serve(index: Index, limits: Limits, host: str, port: int) -> None:
    server = await prepare(index, limits)
    with listen(host, port) as listener:
        announce(describe(index), listener)
        await server.serve([listener])


def run(main: Coroutine[Any, Any, None]) -> None:
    """Run the coroutine on uvloop if that is installed, and otherwise on asyncio's own loop."""
    try:
        import uvloop
    except ImportError:
        asyncio.run(main)
    else:
        uvloop.run(main)
