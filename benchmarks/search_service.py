"""Benchmark examples/search_service beside the same service and kernels on CuPy."""

import argparse
import asyncio
import gc
import importlib.util
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import search_load as load

HERE = Path(__file__).parent
OURS, BATCHED, UNBATCHED = "aioze", "CuPy, batched", "CuPy, unbatched"
MIB = 1 << 20


class Speed(NamedTuple):
    """A server's requests a second, and its latencies in milliseconds."""

    rate: float
    median: float
    p99: float


class Target(NamedTuple):
    """A measured value, and the bound that it should stay above or below."""

    title: str
    value: float
    goal: float
    at_least: bool

    def __str__(self) -> str:
        met = self.value >= self.goal if self.at_least else self.value <= self.goal
        goal = f"{'at least' if self.at_least else 'at most'} {self.goal:g}"
        return f"  {self.title:52}{self.value:9.3f}  {goal:14} {'met' if met else 'missed'}"


def write_matrix(path: Path, rows: int, dims: int) -> None:
    """Write a .npy file of random numbers, in blocks of rows that threads draw side by side."""
    block_rows = 1 << 14

    def draw(start: int) -> bytes:
        shape = min(block_rows, rows - start), dims
        return (np.random.default_rng(start).random(shape, np.float32) - 0.5).tobytes()

    with path.open("wb") as file, ThreadPoolExecutor(4) as threads:
        header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (rows, dims)}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(threads.map(draw, range(0, rows, block_rows)))


@contextmanager
def running(*arguments: object) -> Iterator[subprocess.Popen[str]]:
    """Run Python with these arguments for as long as the block lasts."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.kill()


def wait_for_port(name: str, process: subprocess.Popen[str]) -> int:
    """Return the port that a server prints at the end of its first line."""
    assert process.stdout is not None
    if not (line := process.stdout.readline()):
        sys.exit(f"{name} did not start")
    print(f"{name}: {line}", end="", flush=True)
    return int(line.rpartition(":")[2])


def check_answers(ports: dict[str, int], messages: list[bytes], rows: list[int]) -> None:
    """Exit unless all servers give the same scores, and each query finds its own row first."""
    expected = None
    for name, port in ports.items():
        answers = [json.loads(body) for body in asyncio.run(load.fetch_all(port, messages))]
        scores = [answer["scores"] for answer in answers]
        expected = expected or scores
        found = [answer["ids"][0] for answer in answers]
        if found != rows or not np.allclose(scores, expected, rtol=0, atol=1e-5):
            sys.exit(f"{name} gives wrong answers")


def measure_speeds(
    ports: dict[str, int], messages: list[bytes], clients: int, seconds: float
) -> dict[str, Speed]:
    latencies: dict[str, list[float]] = {name: [] for name in ports}
    # Each server has two turns, in mirrored order, so that a drift of the machine favours none.
    for name in [*ports, *reversed(ports)]:
        latencies[name] += asyncio.run(load.in_turn(ports[name], messages, clients, seconds / 2))
    print(f"\n{f'{clients} clients':20}{'requests/s':>12}{'median ms':>12}{'p99 ms':>12}")
    speeds = {}
    for name, times in latencies.items():
        if not times:
            sys.exit(f"{name} answered nothing in time: use fewer --rows or more --seconds")
        speed = speeds[name] = Speed(len(times) / seconds, *np.percentile(times, [50, 99]) * 1e3)
        print(f"  {name:18}{speed.rate:12,.0f}{speed.median:12.2f}{speed.p99:12.2f}", flush=True)
    return speeds


def overload(port: int, messages: list[bytes], capacity: float, seconds: float) -> list[Target]:
    """Send twice the server's capacity, print what happens, and return the targets for that."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(load.request, "/").result()  # This waits for the process's imports.
        probing = process.submit(load.probe, port, seconds)
        outcomes = asyncio.run(load.at_rate(port, messages, 2 * capacity, seconds))
        health, memory = probing.result()
    median, p99, worst = np.percentile(health, [50, 99, 100]) * 1e3
    print(f"\naioze at {2 * capacity:,.0f} requests/s for {seconds:g} s")
    print("  outcomes:", ", ".join(f"{n:,} x {outcome}" for outcome, n in sorted(outcomes.items())))
    print(f"  health route, ms: median {median:.2f}, p99 {p99:.2f}, worst {worst:.2f}")
    print("  host and device MiB:", *(f"{size / MIB:.0f}" for size in memory))
    settled = memory[len(memory) // 3 :]
    answered = (outcomes["200"] + outcomes["503"]) / seconds / capacity
    growth = (max(settled) - settled[0]) / MIB
    return [
        Target("overload: answered or refused, over the capacity", answered, 1.9, at_least=True),
        Target("overload: growth of memory, MiB", growth, 16, at_least=False),
        Target("overload: health route's p99, ms", p99, 10, at_least=False),
    ]


def compare(speeds: dict[str, Speed]) -> Iterator[Target]:
    ours = speeds[OURS]
    for name, goal in (UNBATCHED, 3), (BATCHED, 1):
        if peer := speeds.get(name):
            speedup = ours.rate / peer.rate
            yield Target(f"requests/s over those of {name}", speedup, goal, at_least=True)
            yield Target(f"p99 over that of {name}", ours.p99 / peer.p99, 1, at_least=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--dims", type=int, default=384)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--max-batch", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=8, help="for each measurement")
    parser.add_argument("--no-peers", action="store_true", help="aioze alone, on any device")
    args = parser.parse_args()
    if not args.no_peers and importlib.util.find_spec("cupy") is None:
        parser.error("the peers need CuPy and an NVIDIA GPU; --no-peers runs without them")
    loop = "uvloop" if importlib.util.find_spec("uvloop") else "asyncio"
    print(f"{os.cpu_count()} cores; uvicorn on {loop}")

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        path = Path(folder, "embeddings.npy")
        write_matrix(path, args.rows, args.dims)
        service, peer = HERE.parent / "examples" / "search_service", HERE / "search_peer.py"
        commands = {OURS: [service, path, "--port=0", f"--max-batch={args.max_batch}"]}
        if not args.no_peers:
            commands[OURS].append("--device=cuda:0")
            # A peer takes the largest batch, and the most batches in flight.
            commands |= {BATCHED: [peer, path, args.max_batch, 2], UNBATCHED: [peer, path, 1, 8]}
        servers = {name: stack.enter_context(running(*each)) for name, each in commands.items()}
        ports = {name: wait_for_port(name, process) for name, process in servers.items()}

        rows = np.linspace(0, args.rows - 1, 50, dtype=int).tolist()
        vectors = np.load(path, mmap_mode="r")[rows].astype(float).round(6).tolist()
        messages = [load.request("/search", json.dumps({"vector": v}).encode()) for v in vectors]
        check_answers(ports, messages, rows)
        gc.freeze()
        speeds = measure_speeds(ports, messages, args.clients, args.seconds)
        under_overload = overload(ports[OURS], messages, speeds[OURS].rate, args.seconds)
    print("\nTargets", *compare(speeds), *under_overload, sep="\n")
    if args.no_peers:
        print("  Those against CuPy were not measured.")


if __name__ == "__main__":
    main()
