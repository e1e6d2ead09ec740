"""Measures what sharing costs and saves: attaching, a turn through a semaphore, and the memory of
the search service's workers."""

import argparse
import asyncio
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import aioze

SERVICE = Path(__file__).parent.parent / "examples" / "search_service"
MIB = 1 << 20
ATTACHES = 9  # for the median of each size
TURNS = 1000  # for each of the two processes
WORKERS = 4


async def take_turns(device: aioze.Device, turn: aioze.Semaphore, first: int) -> None:
    """Wait for every second value of the semaphore from `first` on, and signal the next."""
    queue = device.queue()
    for value in range(first, 2 * TURNS, 2):
        queue.wait_semaphore(turn, value)
        queue.signal_semaphore(turn, value + 1)
    await queue.drain()


async def receive(connection: Connection) -> None:
    """In the second process, time the attaching of each handle that comes, then take turns."""
    async with aioze.open_device() as device:
        for handle in iter(connection.recv, None):
            times = []
            for _ in range(ATTACHES):
                start = time.perf_counter()
                with await device.attach(handle):
                    times.append(time.perf_counter() - start)
                await device.trim()  # This waits for the free, so the next attach starts afresh.
            handle.close()
            connection.send(statistics.median(times))
        turn = await device.attach(connection.recv())
        connection.send(None)
        await take_turns(device, turn, 1)


def run_receiver(connection: Connection) -> None:
    asyncio.run(receive(connection))


async def measure_calls(sizes: list[int]) -> None:
    context = multiprocessing.get_context("spawn")
    connection, receivers_end = context.Pipe()
    receiver = context.Process(target=run_receiver, args=(receivers_end,), daemon=True)
    receiver.start()
    receivers_end.close()
    async with aioze.open_device() as device:
        print(device.info.name)
        for size in sizes:
            with await device.empty(size * MIB, np.uint8, shareable=True) as buffer:
                connection.send(buffer.share())
                print(f"attaching {size} MiB: {connection.recv() * 1e3:.3f} ms", flush=True)
        connection.send(None)
        turn = await device.semaphore()
        connection.send(turn.share())
        connection.recv()
        start = time.perf_counter()
        await take_turns(device, turn, 0)
        await device.wait_semaphore(turn, 2 * TURNS)
        turn_seconds = (time.perf_counter() - start) / (2 * TURNS)
        print(f"from one process's signal to the other's: {turn_seconds * 1e6:.0f} µs", flush=True)
    receiver.join()


def used_mib(on_nvidia: bool) -> int:
    """Return the memory in use on the first GPU or, for the CPU driver, on the host."""
    if on_nvidia:
        query = "nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"
        return int(subprocess.check_output(query))
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return (int(fields["AnonPages:"]) + int(fields["Shmem:"])) // 1024


def measure_service(rows: int, dims: int) -> None:
    """Print the memory of one service with several workers, and of as many separate services."""
    on_nvidia = aioze.devices()[0].vendor == "NVIDIA"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "embeddings.npy")
        np.save(path, np.random.default_rng(0).integers(-99, 99, (rows, dims), np.int8))
        print(f"the matrix takes {rows * dims * 4 // MIB} MiB on the device")
        for services, workers in (1, WORKERS), (WORKERS, 1):
            command = [sys.executable, str(SERVICE), str(path), "--port=0", f"--workers={workers}"]
            before = used_mib(on_nvidia)
            with ExitStack() as stack:
                processes = []
                for _ in range(services):
                    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
                    stack.callback(process.terminate)
                    processes.append(process)
                if not all(process.stdout and process.stdout.readline() for process in processes):
                    sys.exit("the service did not start")
                used = used_mib(on_nvidia) - before
                print(f"{services} x --workers {workers}: {used} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["calls", "service"])
    parser.add_argument("--mib", type=int, nargs="+", default=[2, 64, 1024], help="to attach")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the service's matrix")
    parser.add_argument("--dims", type=int, default=384)
    args = parser.parse_args()
    if args.part == "calls":
        asyncio.run(measure_calls(args.mib))
    else:
        measure_service(args.rows, args.dims)


if __name__ == "__main__":
    main()
