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

_START_SECONDS = 120.0  # for the child's imports
_KILL_SECONDS = 5.0  # for a killed child to end
_MAX_TIMEOUT = 86400
# How much of a dead child's output an error quotes.
_QUOTED_LINES, _QUOTED_FRAMES, _QUOTED_WIDTH = 12, 4, 200


class CallError(Exception):
    """A call in the child process gave no result.

    `outcome` is "failed", "crashed" or "hung". After "failed", `error_type` names the class of the
    exception that the function raised.
    """

    def __init__(self, outcome: str, detail: str, error_type: str = "") -> None:
        super().__init__(detail)
        self.outcome = outcome
        self.error_type = error_type


def add_time_limit(parser: argparse.ArgumentParser) -> None:
    """Add the option `--timeout`, whose value a `Child` takes."""

    def seconds(text: str) -> float:
        if not 0 < float(text) <= _MAX_TIMEOUT:
            raise argparse.ArgumentTypeError(f"{text} is not between 0 and {_MAX_TIMEOUT} seconds")
        return float(text)

    text = "the time limit of each step; default: 60"
    parser.add_argument("--timeout", type=seconds, default=60.0, metavar="SECONDS", help=text)


class Child:
    """A process that runs the async functions of one module of this package, all on one loop.

    Use it in a `with` block. The process starts with the first call, and again with the first call
    after a crash, a hang or `stop`.
    """

    def __init__(self, module: str, timeout: float) -> None:
        self._module = f"{__package__}.{module}"
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="aioze-", ignore_cleanup_errors=True)
        self._output = Path(self._folder.name, "output")
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._folder.cleanup()

    def _start(self) -> None:
        self._pipe, childs_end = Pipe()
        code = f"from {__name__} import serve; serve({self._module!r}, {childs_end.fileno()})"
        variables = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "AIOZE_CACHE_DIR": self._folder.name,  # A cached build would hide a broken compiler.
            "TMPDIR": self._folder.name,
        }
        self._output.write_bytes(b"")
        with childs_end, self._output.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-X", "faulthandler", "-c", code],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[childs_end.fileno()],
                start_new_session=True,
            )
        self._receive(_START_SECONDS)

    def stop(self) -> int | None:
        """Kill the process and the compilers that it started. Return its exit status, if known."""
        process, self._process = self._process, None
        if process is None:
            return None
        # The process has not been reaped yet, so no other one can have been given its id.
        os.killpg(process.pid, signal.SIGKILL)
        self._pipe.close()
        try:
            return process.wait(_KILL_SECONDS)
        except subprocess.TimeoutExpired:  # The process is stuck in a driver of the Linux kernel.
            return None

    def call(self, function: str, *args: object) -> Any:
        """Return the result of a function, or raise `CallError`. All values travel as JSON."""
        if self._process is None:
            self._start()
        self._output.write_bytes(b"")
        try:
            self._pipe.send_bytes(json.dumps([function, args, self._timeout]).encode())
        except ConnectionError:
            pass  # `_receive` finds out how the process ended.
        result, error_type, message = self._receive(self._timeout)
        if error_type:
            raise CallError("failed", message, error_type)
        return result

    def _receive(self, timeout: float) -> Any:
        try:
            if self._pipe.poll(timeout):
                return json.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            assert self._process is not None
            # The pipe may close a moment before the status is set.
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
            status = self.stop() or 0
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise CallError(
                "crashed", f"the process ended: {cause}{self._end_of_output()}"
            ) from None
        self.stop()
        raise CallError("hung", f"no answer within {timeout:g} s{self._end_of_output()}")

    def _end_of_output(self) -> str:
        """Return the last lines that the process wrote, each after a line break."""
        before, fatal, dump = self._output.read_text(errors="replace").partition("Fatal Python")
        lines = before.splitlines()[-_QUOTED_LINES:]
        if fatal:  # faulthandler dumps every thread, but only the one that crashed matters.
            stack = dump.partition("Current thread")[2].partition("\n\n")[0]
            frames = stack.splitlines()[1:]
            lines += frames[:_QUOTED_FRAMES]
        return "".join(f"\n{line[:_QUOTED_WIDTH]}" for line in lines if line.strip())


def _explain(error: BaseException) -> str:
    """Return an error's message, followed by those of its cause or of its first few members."""
    causes = error.exceptions[:3] if isinstance(error, BaseExceptionGroup) else [error.__cause__]
    return "\n".join([str(error), *(f"from: {_explain(each)}" for each in causes if each)])


def serve(module: str, descriptor: int) -> None:
    """In the child process, answer the calls that arrive on a descriptor until it closes."""
    os.set_inheritable(descriptor, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    functions = import_module(module)
    pipe = Connection(descriptor)
    loop = asyncio.new_event_loop()
    try:
        pipe.send_bytes(b"null")  # This tells the parent that the imports are done.
        while True:
            name, args, timeout = json.loads(pipe.recv_bytes())
            # The alarm ends a call that hangs, if the parent is no longer there to do that.
            signal.alarm(math.ceil(timeout + _KILL_SECONDS))
            try:
                answer = loop.run_until_complete(getattr(functions, name)(*args)), "", ""
            except Exception as error:
                answer = None, type(error).__name__, _explain(error)
            signal.alarm(0)
            pipe.send_bytes(json.dumps(answer).encode())
    except (EOFError, ConnectionError):
        os._exit(0)
