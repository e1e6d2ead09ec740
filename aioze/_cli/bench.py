"""`aioze bench`."""

import argparse
import asyncio
import json
import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

from .._bench import report
from .._bench.run import DEFAULT, WORKLOADS, run
from .._device.opening import open_device
from .._discovery.visibility import Visibility


def add_to(commands: Any) -> None:
    summary = "measure aioze on a device, beside the same work in C and beside other libraries"
    parser = commands.add_parser("bench", help=summary, description=summary)
    add = parser.add_argument
    add("--device", help="a selector; default: AIOZE_DEVICE, or the best device")
    peers = "also measure CuPy or PyOpenCL and, with --only, other libraries that are installed"
    add("--peers", action="store_true", help=peers)
    add("--loop", choices=["asyncio", "uvloop", "trio"], default="asyncio")
    further = [name for name in WORKLOADS if name not in DEFAULT]
    names = f"some of: {', '.join(DEFAULT)}; and of these, which run only if named: "
    add("--only", nargs="+", choices=WORKLOADS, metavar="NAME", help=names + ", ".join(further))
    add("--quick", action="store_true", help="little work and small sizes; checks no target")
    add("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(run=_bench)


def _show_progress(done: int, total: int, doing: str) -> None:
    filled = 24 * done // total
    bar = f"[{'#' * filled}{'.' * (24 - filled)}] {done}/{total} {doing}"
    if sys.stderr.isatty():
        print(f"\r\x1b[K{bar if done < total else ''}", end="", file=sys.stderr, flush=True)
    elif done < total:
        print(bar, file=sys.stderr, flush=True)


def _bench(options: argparse.Namespace) -> int:
    if find_spec(options.loop) is None:
        sys.exit(f"aioze: --loop {options.loop} needs the package {options.loop}")
    if options.peers and options.loop == "trio":
        sys.exit("aioze: the peers run only under asyncio and uvloop")
    try:  # Each checks its variables, and neither starts a driver.
        Visibility()
        open_device()
    except ValueError as error:
        sys.exit(f"aioze: {error}")
    names = list(dict.fromkeys(options.only or DEFAULT))
    main = partial(
        run, options.device, names, options.loop, options.peers, options.quick, _show_progress
    )
    if options.loop == "trio":
        import trio

        results = trio.run(main)
    elif options.loop == "uvloop":
        import uvloop

        results = uvloop.run(main())
    else:
        results = asyncio.run(main())
    print(json.dumps(results, indent=1) if options.json else report.table(results))
    # A peer's failure is no fault of the device's or of aioze's.
    failed = [row for row in results["results"] if "error" in row]
    return int(any(row["role"] == "aioze" or "aioze" in row["contender"] for row in failed))
