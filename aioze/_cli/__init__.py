"""The `aioze` command."""

import argparse
import os
import sys

from .._errors import Error
from . import bench, doctor, info, selftest

# A shell reports these statuses for a program that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def main() -> int:
    """Run the subcommand that the arguments name, and return the exit status."""
    parser = argparse.ArgumentParser(prog="aioze", description="Tools for aioze's devices.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (info, doctor, selftest, bench):
        command.add_to(commands)
    options = parser.parse_args()
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except Error as error:
        print(f"aioze: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # Python flushes the output again at exit, and would complain of the closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status
