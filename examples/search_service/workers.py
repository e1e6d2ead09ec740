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

STOPS = signal.SIGINT, signal.SIGTERM


class Settings(NamedTuple):
    embeddings: Path
    device: str | None
    limits: Limits


async def serve_as_worker(
    settings: Settings, listener: socket.socket, supervisor: Connection, matrix: SharedMatrix | None
) -> None:
    loop, limits = asyncio.get_running_loop(), settings.limits

    def follow_supervisor() -> None:
        loop.remove_reader(supervisor.fileno())
        signal.raise_signal(signal.SIGTERM)

    loop.add_reader(supervisor.fileno(), follow_supervisor)  # It sends nothing but its end.
    async with aioze.open_device(settings.device) as device:
        if matrix is None:
            path = settings.embeddings
            index = await DeviceIndex.load(device, path, limits.max_batch, shareable=True)
        else:
            index = await DeviceIndex.attach(device, matrix, limits.max_batch)
        server = await prepare(index, limits)
        supervisor.send((describe(index), index.share() if matrix is None else None))
        await server.serve([listener])


def work(
    settings: Settings, listener: socket.socket, supervisor: Connection, matrix: SharedMatrix | None
) -> None:
    try:
        run(serve_as_worker(settings, listener, supervisor, matrix))
    except (UnusableEmbeddingsError, aioze.Error, OSError) as error:
        sys.exit(f"error: {error}")


class Supervisor:
    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self._settings, self._listener = settings, listener
        self._workers: dict[Connection, BaseProcess] = {}
        self._matrix: SharedMatrix | None = None

    def run(self, count: int) -> None:
        """Until SIGINT or SIGTERM, or until no worker is left."""
        for number in STOPS:
            signal.signal(number, lambda *_: sys.exit(0))
        try:
            description, self._matrix = self._await_start(self._start())
            for connection in [self._start() for _ in range(count - 1)]:
                self._await_start(connection)
            announce(description, self._listener)
            while self._workers:
                for ready in wait(list(self._workers)):
                    self._hear_from(cast(Connection, ready))
            sys.exit("error: no worker is left")
        finally:
            self._stop()

    def _start(self) -> Connection:
        context = multiprocessing.get_context("spawn")
        connection, theirs = context.Pipe()
        arguments = self._settings, self._listener, theirs, self._matrix
        process = context.Process(target=work, args=arguments)
        # The worker inherits this, so that Ctrl-C prints no traceback while it starts.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            process.start()
            self._workers[connection] = process
        finally:
            signal.signal(signal.SIGINT, handler)
            theirs.close()
        return connection

    def _await_start(self, connection: Connection) -> tuple[str, SharedMatrix | None]:
        try:
            return cast(tuple[str, SharedMatrix | None], connection.recv())
        except EOFError:
            sys.exit("error: a worker could not start")

    def _hear_from(self, connection: Connection) -> None:
        try:
            connection.recv()  # A replacement says that it has started.
        except EOFError:
            process = self._workers.pop(connection)
            connection.close()
            process.join()
            # One that has failed by itself would fail again.
            is_replaced = (process.exitcode or 0) <= 0
            outcome = "is being replaced" if is_replaced else "is not replaced"
            print(
                f"worker {process.pid} ended with {process.exitcode}, and {outcome}",
                file=sys.stderr,
            )
            if is_replaced:
                self._start()

    def _stop(self) -> None:
        """Each worker answers the requests that it has begun."""
        for number in STOPS:
            signal.signal(number, signal.SIG_IGN)
        self._listener.close()
        for process in self._workers.values():
            process.terminate()
        for process in self._workers.values():
            process.join()
