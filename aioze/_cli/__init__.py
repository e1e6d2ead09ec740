"""The `aioze` command."""

import argparse
import os
import sys

from .._errors import Error
from . import bench, doctor, info, selftest


def main() -> int:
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
    except BrokenPipeError:  # Python would complain of it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return status
