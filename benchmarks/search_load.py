"""A small HTTP client that loads the services. A client library would cost more than they do."""

import asyncio
import gc
import itertools
import re
from collections import Counter, deque
from time import perf_counter
from typing import NamedTuple

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_MAX_CONNECTIONS = 900  # within the usual limit of 1,024 descriptors
_MEMORY_SAMPLES = 12


def request(path: str, body: bytes = b"") -> bytes:
    """Return the bytes of a request: a POST if it has a body, and otherwise a GET."""
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


class Connection(NamedTuple):
    """A connection to a server on loopback, for one request after another."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def open(cls, port: int) -> "Connection":
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    async def ask(self, message: bytes) -> tuple[int, bytes]:
        """Send a request, and return the status and the body of the answer."""
        self.writer.write(message)
        head = await self.reader.readuntil(b"\r\n\r\n")
        (length,) = _LENGTH.findall(head)
        status = int(head[9:12])  # It follows "HTTP/1.1 ".
        return status, await self.reader.readexactly(int(length))

    async def fetch(self, message: bytes) -> bytes:
        """Send a request, and return the body of the answer, which must have the status 200."""
        status, body = await self.ask(message)
        if status != 200:
            raise RuntimeError(f"the server answered {status}: {body.decode()}")
        return body


async def fetch_all(port: int, messages: list[bytes]) -> list[bytes]:
    """Send all the requests at once, each on its own connection, and return the answers' bodies."""
    connections = [await Connection.open(port) for _ in messages]
    bodies = await asyncio.gather(*map(Connection.fetch, connections, messages))
    for connection in connections:
        connection.writer.close()
    return bodies


async def in_turn(port: int, messages: list[bytes], clients: int, seconds: float) -> list[float]:
    """Let each client ask again as soon as it is answered. Return the latencies after a warm-up."""
    start = perf_counter() + seconds / 4  # The time until then warms up.
    latencies = []
    cycle = itertools.cycle(messages)

    async def client() -> None:
        connection = await Connection.open(port)
        while (sent := perf_counter()) < start + seconds:
            await connection.fetch(next(cycle))
            if start <= (answered := perf_counter()) < start + seconds:
                latencies.append(answered - sent)
        connection.writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return latencies


async def at_rate(port: int, messages: list[bytes], rate: float, seconds: float) -> Counter[str]:
    """Send requests at this rate, however fast the server answers. Return the outcomes' counts."""
    outcomes: Counter[str] = Counter()
    idle: deque[Connection] = deque()
    asking: set[asyncio.Task[None]] = set()

    async def ask(message: bytes) -> None:
        while idle and idle[0].reader.at_eof():  # The server closes long-idle connections.
            idle.popleft().writer.close()
        try:
            connection = idle.popleft() if idle else await Connection.open(port)
            outcomes[str((await connection.ask(message))[0])] += 1
            idle.append(connection)
        except (OSError, EOFError):
            outcomes["broken"] += 1

    start = perf_counter()
    for number in range(int(rate * seconds)):
        if (early := start + number / rate - perf_counter()) > 0:
            await asyncio.sleep(early)
        if len(asking) < _MAX_CONNECTIONS:
            task = asyncio.create_task(ask(messages[number % len(messages)]))
            asking.add(task)
            task.add_done_callback(asking.remove)
        else:
            outcomes["not sent"] += 1
    await asyncio.gather(*asking)
    for connection in idle:
        connection.writer.close()
    return outcomes


def probe(port: int, seconds: float) -> tuple[list[float], list[float]]:
    """Return the health route's latencies, and samples of the server's host plus device bytes.

    Run this in a process of its own, so that the client that makes the load does not delay it.
    """

    async def run() -> tuple[list[float], list[float]]:
        connection, latencies = await Connection.open(port), []
        memory: list[float] = []
        start = perf_counter()
        while (sent := perf_counter()) < start + seconds:
            await connection.fetch(request("/health"))
            latencies.append(perf_counter() - sent)
            if sent - start >= len(memory) * seconds / _MEMORY_SAMPLES:
                text = (await connection.fetch(request("/metrics"))).decode()
                sizes = re.findall(r"^\w+_(?:resident_memory|device)_bytes (\S+)", text, re.M)
                host, device = map(float, sizes)
                memory.append(host + device)
            await asyncio.sleep(0.01)
        connection.writer.close()
        return latencies, memory

    gc.disable()
    return asyncio.run(run())
