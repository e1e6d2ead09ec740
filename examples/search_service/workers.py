"""Runs the service in several processes, which share one listening socket and one matrix.

The first worker loads the matrix, and sends its handle to the supervisor. The supervisor opens no
device. It keeps the handle for the other workers, and for those that replace any that die.
"""

import asyncio
import multiprocessing
import signal
import socket
import sys
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple, cast

from device_index import DeviceIndex, SharedMatrix
from embeddings import UnusableEmbeddingsError
from routes import Limits
from server import announce, describe, prepare, run

import aioze

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


class Settings(NamedTuple):
    embeddings: Path
    device: str | None
    limits: Limits


async def serve_as_worker(
    settings: Settings, listener: socket.socket, supervisor: Connection, matrix: SharedMatrix | None
) -> None:
    loop, limits = asyncio.get_running_loop(), settings.limits

    def stop_with_supervisor() -> None:
        loop.remove_reader(supervisor.fileno())
        signal.raise_signal(signal.SIGTERM)

    # The supervisor sends nothing, so the connection becomes readable only when it has died.
    loop.add_reader(supervisor.fileno(), stop_with_supervisor)
    async with aioze.open_device(settings.device) as device:
        if matrix is None:
            path = settings.embeddings
            index = await DeviceIndex.load(device, path, limits.max_batch, shareable=True)
        else:
            index = await DeviceIndex.attach(device, matrix, limits.max_batch)
        server = await prepare(index, limits)
        supervisor.send((describe(index), index.share() if matrix is None else None))
        await server.serve([listener])


def run_worker(
    settings: Settings, listener: socket.socket, supervisor: Connection, matrix: SharedMatrix | None
) -> None:
    try:
        run(serve_as_worker(settings, listener, supervisor, matrix))
    except (UnusableEmbeddingsError, aioze.Error, OSError) as error:
        sys.exit(f"error: {error}")


class Supervisor:
    """Starts the workers, and replaces each that ends, unless it ended with an error of its own."""

    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self._settings, self._listener = settings, listener
        self._workers: dict[Connection, BaseProcess] = {}
        self._matrix: SharedMatrix | None = None

    def run(self, count: int) -> None:
        """Keep `count` workers serving until SIGINT or SIGTERM, or until no worker is left."""
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: sys.exit(0))
        try:
            description, self._matrix = self._wait_until_started(self._start())
            for connection in [self._start() for _ in range(count - 1)]:
                self._wait_until_started(connection)
            announce(description, self._listener)
            while self._workers:
                for ready in wait(list(self._workers)):
                    self._handle_report_or_exit(cast(Connection, ready))
            sys.exit("error: no worker is left")
        finally:
            self._stop()

    def _start(self) -> Connection:
        context = multiprocessing.get_context("spawn")
        connection, workers_end = context.Pipe()
        arguments = self._settings, self._listener, workers_end, self._matrix
        process = context.Process(target=run_worker, args=arguments)
        # The worker inherits the ignoring of SIGINT, so Ctrl-C prints no traceback while it starts.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            process.start()
            self._workers[connection] = process
        finally:
            signal.signal(signal.SIGINT, handler)
            workers_end.close()
        return connection

    def _wait_until_started(self, connection: Connection) -> tuple[str, SharedMatrix | None]:
        try:
            return cast(tuple[str, SharedMatrix | None], connection.recv())
        except EOFError:
            sys.exit("error: a worker could not start")

    def _handle_report_or_exit(self, connection: Connection) -> None:
        try:
            connection.recv()  # A replacement says that it has started.
        except EOFError:
            process = self._workers.pop(connection)
            connection.close()
            process.join()
            # A positive code is the worker's own failure, which a replacement would repeat.
            is_replaced = (process.exitcode or 0) <= 0
            outcome = "is being replaced" if is_replaced else "is not replaced"
            print(
                f"worker {process.pid} ended with {process.exitcode}, and {outcome}",
                file=sys.stderr,
            )
            if is_replaced:
                self._start()

    def _stop(self) -> None:
        """End the workers. Each first answers the requests that it has begun."""
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        self._listener.close()
        for process in self._workers.values():
            process.terminate()
        for process in self._workers.values():
            process.join()
