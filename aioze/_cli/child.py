"""Runs calls in another process, so that a driver's crash or hang does not end the command."""

import argparse
import asyncio
import json
import math
import os
import resource
import signal
import subprocess
import sys
import tempfile
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self

_START_LIMIT = 120.0
_KILL_WAIT = 5.0
_LAST_LINES = 12


class CallError(Exception):
    """A call gave no result. `outcome` is "failed", "crashed" or "hung"."""

    def __init__(self, outcome: str, detail: str, error_type: str = "") -> None:
        super().__init__(detail)
        self.outcome = outcome
        self.error_type = error_type


def add_time_limit(parser: argparse.ArgumentParser) -> None:
    def seconds(text: str) -> float:
        if not 0 < float(text) <= 86400:
            raise argparse.ArgumentTypeError(f"{text} is not between 0 and 86400 seconds")
        return float(text)

    text = "the time limit of each step; default: 60"
    parser.add_argument("--timeout", type=seconds, default=60.0, metavar="SECONDS", help=text)


class Child:
    """Awaits the functions of a module of this package, on one loop of a process of their own."""

    def __init__(self, module: str, limit: float) -> None:
        self._module = f"{__package__}.{module}"
        self._limit = limit
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="aioze-", ignore_cleanup_errors=True)
        self._output = Path(self._folder.name, "output")
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._folder.cleanup()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        code = f"from {__name__} import serve; serve({self._module!r}, {theirs.fileno()})"
        variables = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "AIOZE_CACHE_DIR": self._folder.name,  # An old entry would hide a broken compiler.
            "TMPDIR": self._folder.name,
        }
        self._output.write_bytes(b"")
        with theirs, self._output.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-X", "faulthandler", "-c", code],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._receive(_START_LIMIT)

    def stop(self) -> int | None:
        """End the process with its compilers, and return its status. A later call starts anew."""
        process, self._process = self._process, None
        if process is None:
            return None
        os.killpg(process.pid, signal.SIGKILL)  # It is not reaped yet, so the id is still its own.
        self._pipe.close()
        try:
            return process.wait(_KILL_WAIT)
        except subprocess.TimeoutExpired:  # It is stuck in the kernel's driver.
            return None

    def call(self, function: str, *args: object) -> Any:
        if self._process is None:
            self._start()
        self._output.write_bytes(b"")
        try:
            self._pipe.send_bytes(json.dumps([function, args, self._limit]).encode())
        except ConnectionError:
            pass  # The missing answer tells how it ended.
        result, error_type, message = self._receive(self._limit)
        if error_type:
            raise CallError("failed", message, error_type)
        return result

    def _receive(self, limit: float) -> Any:
        try:
            if self._pipe.poll(limit):
                return json.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            assert self._process is not None
            # The pipe may close a moment before the status is set.
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
            status = self.stop() or 0
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise CallError("crashed", f"the process ended: {cause}{self._last_words()}") from None
        self.stop()
        raise CallError("hung", f"no answer within {limit:g} s{self._last_words()}")

    def _last_words(self) -> str:
        before, fatal, dump = self._output.read_text(errors="replace").partition("Fatal Python")
        lines = before.splitlines()[-_LAST_LINES:]
        if fatal:  # Of faulthandler's stacks, only the top of the faulting thread's says much.
            lines += dump.partition("Current thread")[2].split("\n\n")[0].splitlines()[1:5]
        return "".join(f"\n{line[:200]}" for line in lines if line.strip())


def _explain(error: BaseException) -> str:
    causes = error.exceptions[:3] if isinstance(error, BaseExceptionGroup) else [error.__cause__]
    return "\n".join([str(error), *(f"from: {_explain(each)}" for each in causes if each)])


def serve(module: str, descriptor: int) -> None:
    """The child's side."""
    os.set_inheritable(descriptor, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    functions, pipe, loop = import_module(module), Connection(descriptor), asyncio.new_event_loop()
    try:
        pipe.send_bytes(b"null")
        while True:
            name, args, limit = json.loads(pipe.recv_bytes())
            signal.alarm(math.ceil(limit + _KILL_WAIT))  # in case the parent is killed
            try:
                answer = loop.run_until_complete(getattr(functions, name)(*args)), "", ""
            except Exception as error:
                answer = None, type(error).__name__, _explain(error)
            signal.alarm(0)
            pipe.send_bytes(json.dumps(answer).encode())
    except (EOFError, ConnectionError):
        os._exit(0)
