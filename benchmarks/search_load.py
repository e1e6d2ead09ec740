"""Load for the search service's benchmark. A client library would cost more than the server."""

import asyncio
import gc
import itertools
import re
from collections import Counter, deque
from time import perf_counter
from typing import NamedTuple

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_CONNECTIONS = 900  # within the usual limit of 1,024 descriptors


def request(path: str, body: bytes = b"") -> bytes:
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


class Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def open(cls, port: int) -> "Connection":
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    async def ask(self, message: bytes) -> tuple[int, bytes]:
        self.writer.write(message)
        head = await self.reader.readuntil(b"\r\n\r\n")
        (length,) = _LENGTH.findall(head)
        return int(head[9:12]), await self.reader.readexactly(int(length))

    async def fetch(self, message: bytes) -> bytes:
        status, body = await self.ask(message)
        if status != 200:
            raise RuntimeError(f"the server answered {status}: {body.decode()}")
        return body


async def fetch_all(port: int, messages: list[bytes]) -> list[bytes]:
    connections = [await Connection.open(port) for _ in messages]
    bodies = await asyncio.gather(*map(Connection.fetch, connections, messages))
    for connection in connections:
        connection.writer.close()
    return bodies


async def in_turn(port: int, messages: list[bytes], clients: int, seconds: float) -> list[float]:
    """Each client asks again when it is answered. Return the latencies, after a warm-up."""
    start, latencies, cycle = perf_counter() + seconds / 4, [], itertools.cycle(messages)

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
    """Ask at this rate, whatever the server does. Count the outcomes."""
    outcomes: Counter[str] = Counter()
    idle: deque[Connection] = deque()
    asking: set[asyncio.Task[None]] = set()

    async def ask(message: bytes) -> None:
        while idle and idle[0].reader.at_eof():  # The server closes those that are long idle.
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
        if len(asking) < _CONNECTIONS:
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
    """The health route's latencies, and samples of the server's host and device bytes.

    Run it in a process of its own, so that the load's client does not delay it.
    """

    async def run() -> tuple[list[float], list[float]]:
        connection, latencies = await Connection.open(port), []
        memory: list[float] = []
        start = perf_counter()
        while (sent := perf_counter()) < start + seconds:
            await connection.fetch(request("/health"))
            latencies.append(perf_counter() - sent)
            if sent - start >= len(memory) * seconds / 12:
                text = (await connection.fetch(request("/metrics"))).decode()
                sizes = re.findall(r"^\w+_(?:resident_memory|device)_bytes (\S+)", text, re.M)
                host, device = map(float, sizes)
                memory.append(host + device)
            await asyncio.sleep(0.01)
        connection.writer.close()
        return latencies, memory

    gc.disable()
    return asyncio.run(run())
