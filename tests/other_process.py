"""A second process with a blocking device, which runs the code that a test sends it."""

import asyncio
import multiprocessing
import os
from pathlib import Path

import numpy as np

import aioze

PATIENCE = 30


def _serve(connection, given):
    with aioze.blocking.open_device() as device:
        names = {"aioze": aioze, "np": np, "os": os, "device": device, **given}
        while (request := connection.recv()) is not None:
            code, values = request
            names.update(values, answer=None)
            try:
                exec(code, names)
                connection.send(names.pop("answer"))
            except Exception as error:
                connection.send(error)


class OtherProcess:
    def __init__(self, **given):
        """`given` travels with the start of the process."""
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, given))
        self._process.start()
        theirs.close()

    def begin(self, code, **values):
        self.connection.send((code, values))

    async def answer(self):
        """What the code has assigned to `answer`. It raises what the code did."""
        assert await asyncio.to_thread(self.connection.poll, PATIENCE)
        if isinstance(answer := self.connection.recv(), Exception):
            raise answer
        return answer

    async def run(self, code, **values):
        self.begin(code, **values)
        return await self.answer()

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self.connection.close()
        self._process.close()


def open_files():
    """What this process's descriptors stand for."""
    found = []
    for entry in Path("/proc/self/fd").iterdir():
        try:
            found.append(str(entry.readlink()))
        except FileNotFoundError:
            pass
    return sorted(name for name in found if not name.startswith("/proc/"))


def leftovers(before):
    """The descriptors that were opened since `before`, and the mappings of semaphores."""
    now = open_files()
    for name in before:
        if name in now:
            now.remove(name)
    maps = Path("/proc/self/maps").read_text().splitlines()
    return now + [line for line in maps if "aioze-semaphore" in line]
