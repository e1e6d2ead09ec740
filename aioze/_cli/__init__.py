"""The `aioze` command."""

import argparse
import sys

from .._errors import Error
from . import bench


def main() -> int:
    parser = argparse.ArgumentParser(prog="aioze", description="Tools for aioze's devices.")
    bench.add_to(parser.add_subparsers(required=True, metavar="COMMAND"))
    options = parser.parse_args()
    try:
        status: int = options.run(options)
    except Error as error:
        print(f"aioze: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
