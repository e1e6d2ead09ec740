"""Soak the search service with clients that leave midway, and fail if anything in it grows."""

import argparse
import asyncio
import gc
import json
import multiprocessing
import random
import socket
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from time import monotonic

import numpy as np
from search_load import Connection, fetch_all, request

import aioze
from aioze._cpu_controls import CpuControls

sys.path.insert(0, str(Path(__file__).parent.parent / "examples" / "search_service"))

from device_index import DeviceIndex
from routes import Limits
from server import create_server, listen, quieten_collector, run

LIMITS = Limits(max_batch=8, max_pending=16, timeout=60)
ROUNDS = 40  # The server's process is measured after each.
QUERIES = 64
DIMS = 64
BEHAVIOURS = {"waits": 6, "leaves": 4, "leaves midway": 1, "is wrong": 1}
"""What a client may do, with the weight of each choice."""
ALLOWED_GROWTH = {
    "resident KiB": 2048,
    "Python blocks": 1000,
    "descriptors": 0,
    "threads": 0,
    "tasks": 0,
    "device KiB": 0,
    "handles": 0,
    "allocations": 0,
}


def serve(path: Path, listener: socket.socket) -> None:
    """Run the service, with one more route that measures its process."""

    async def main() -> None:
        async with aioze.open_device() as device:
            index = await DeviceIndex.load(device, path, LIMITS.max_batch)
            idle = device.stats().bytes_in_use

            async def sample() -> dict[str, int]:
                async with asyncio.timeout(LIMITS.timeout):
                    while device.stats().bytes_in_use > idle:  # Batches outlive their clients.
                        await asyncio.sleep(0.01)
                gc.collect()
                lines = Path("/proc/self/status").read_text().splitlines()
                status = {name: value for name, _, value in (s.partition(":") for s in lines)}
                figures = {
                    "resident KiB": int(status["VmRSS"].split()[0]),
                    "Python blocks": sys.getallocatedblocks(),
                    "descriptors": len(list(Path("/proc/self/fd").iterdir())),
                    "threads": int(status["Threads"]),
                    "tasks": len(asyncio.all_tasks()),
                    "device KiB": index.device_bytes() >> 10,
                }
                if device.info.id.startswith("cpu"):  # No other driver counts them.
                    figures["handles"], figures["allocations"], *_ = CpuControls().counts()
                return figures

            server = create_server(index, LIMITS)
            server.config.app.get("/sample")(sample)  # type: ignore[union-attr]
            quieten_collector()
            await server.serve([listener])

    run(main())


class Clients:
    """Random clients of the service, and the counts of what became of them."""

    def __init__(self, port: int, matrix: np.ndarray, seed: int) -> None:
        self.port = port
        self.random = random.Random(seed)
        self.outcomes: Counter[str] = Counter()
        # A row is its own nearest neighbour.
        self.rows = self.random.sample(range(len(matrix)), QUERIES)
        self.bodies = [json.dumps({"vector": matrix[row].tolist()}).encode() for row in self.rows]

    async def visit(self, behaviour: str, query: int, patience: float) -> None:
        """Be one client, and count its outcome. One that leaves waits `patience` seconds."""
        connection = await Connection.open(self.port)
        message = request("/search", b"{}" if behaviour == "is wrong" else self.bodies[query])
        try:
            async with asyncio.timeout(patience if "leaves" in behaviour else 2 * LIMITS.timeout):
                cut = -20 if behaviour == "leaves midway" else None  # The body's end never comes.
                status, body = await connection.ask(message[:cut])
        except TimeoutError:
            outcome = "left" if "leaves" in behaviour else "unanswered"
        else:
            outcome = {200: "answered", 422: "refused", 503: "shed"}.get(status, f"status {status}")
            if (status == 422) != (behaviour == "is wrong") and status != 503:
                outcome = f"status {status}"
            elif status == 200 and json.loads(body)["ids"][0] != self.rows[query]:
                outcome = "wrong answer"
        finally:
            connection.writer.close()
        self.outcomes[outcome] += 1

    async def load(self, rate: float, seconds: float) -> None:
        """Send clients in bursts, so that batches form and the queue sometimes overflows."""
        rng = self.random
        end = monotonic() + seconds
        while (start := monotonic()) < end:
            size = rng.choice((1, 2, 4, 8, 16, 64))
            async with asyncio.TaskGroup() as tasks:
                for behaviour in rng.choices(list(BEHAVIOURS), [*BEHAVIOURS.values()], k=size):
                    patience = 10 ** rng.uniform(-3.5, -1)
                    tasks.create_task(self.visit(behaviour, rng.randrange(QUERIES), patience))
            await asyncio.sleep(start + size / rate - monotonic())


def verdict(samples: list[dict[str, int]], outcomes: Counter[str]) -> list[str]:
    """Return the faults that a soak has shown.

    The first quarter of the samples warms up, and the last quarter is compared with the second.
    """
    quarter = len(samples) // 4
    faults = []
    for name in samples[0]:
        figures = [sample[name] for sample in samples]
        early = statistics.median_high(figures[quarter : 2 * quarter])
        late = statistics.median_low(figures[-quarter:])
        if late - early > ALLOWED_GROWTH[name]:
            faults.append(f"{name} grew from {early} to {late}")
    faults += [f"no client was counted as {o}" for o in ("answered", "left") if not outcomes[o]]
    unexpected = outcomes.keys() - {"answered", "left", "refused", "shed"}
    return faults + [f"{outcomes[outcome]} times: {outcome}" for outcome in sorted(unexpected)]


async def soak(clients: Clients, rate: float, seconds: float) -> list[str]:
    """Load the service in rounds, print its figures after each, and return the faults."""
    samples: list[dict[str, int]] = []
    await fetch_all(clients.port, [request("/health")])
    start = monotonic()
    for number in range(1, ROUNDS + 1):
        await clients.load(rate, start + number * seconds / ROUNDS - monotonic())
        (body,) = await fetch_all(clients.port, [request("/sample")])
        samples.append(json.loads(body))
        row = {"seconds": round(monotonic() - start), **samples[-1]}
        if number == 1:
            print(*row, sep="  ")
        print(*(f"{value:{len(name)}}" for name, value in row.items()), sep="  ", flush=True)
    print("Clients:", ", ".join(f"{n} {outcome}" for outcome, n in clients.outcomes.most_common()))
    return verdict(samples, clients.outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=20, help="how long")
    parser.add_argument("--rate", type=float, default=40, help="clients a second")
    parser.add_argument("--rows", type=int, default=20_000, help="of the random matrix")
    parser.add_argument("--seed", type=int, default=0, help="for the matrix and the clients")
    args = parser.parse_args()
    if not (args.minutes > 0 and args.rate > 0 and args.rows >= QUERIES):
        parser.error(f"--minutes and --rate must be positive, and --rows at least {QUERIES}")
    matrix = np.random.default_rng(args.seed).standard_normal((args.rows, DIMS), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "matrix.npy")
        np.save(path, matrix)
        with listen("127.0.0.1", 0) as listener:
            clients = Clients(listener.getsockname()[1], matrix, args.seed)
            server = multiprocessing.get_context("spawn").Process(
                target=serve, args=(path, listener)
            )
            server.start()
        try:
            faults = asyncio.run(soak(clients, args.rate, args.minutes * 60))
        finally:
            server.kill()
            server.join()
    print("\n".join(f"FAILED: {fault}" for fault in faults) or "Passed: nothing grew.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
