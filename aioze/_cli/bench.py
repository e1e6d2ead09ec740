"""`aioze bench`: its options, its progress bar and its exit status. `_bench` does the measuring."""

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

_BAR_WIDTH = 24


def add_to(commands: Any) -> None:
    summary = "measure aioze on a device, beside the same work in C and beside other libraries"
    parser = commands.add_parser("bench", help=summary, description=summary)
    add = parser.add_argument
    add("--device", help="a selector; default: AIOZE_DEVICE, or the best device")
    add(
        "--peers",
        action="store_true",
        help="also measure CuPy or PyOpenCL and, with --only, other libraries that are installed",
    )
    add("--loop", choices=["asyncio", "uvloop", "trio"], default="asyncio")
    usual = ", ".join(DEFAULT)
    optional = ", ".join(name for name in WORKLOADS if name not in DEFAULT)
    only_help = f"some of: {usual}; and of these, which run only if named: {optional}"
    add("--only", nargs="+", choices=WORKLOADS, metavar="NAME", help=only_help)
    add("--quick", action="store_true", help="little work and small sizes; checks no target")
    add("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(run=_bench)


def _show_progress(done: int, total: int, activity: str) -> None:
    filled = _BAR_WIDTH * done // total
    bar = f"[{'#' * filled}{'.' * (_BAR_WIDTH - filled)}] {done}/{total} {activity}"
    if sys.stderr.isatty():
        print(f"\r\x1b[K{bar if done < total else ''}", end="", file=sys.stderr, flush=True)
    elif done < total:
        print(bar, file=sys.stderr, flush=True)


def _bench(options: argparse.Namespace) -> int:
    if find_spec(options.loop) is None:
        sys.exit(f"aioze: --loop {options.loop} needs that package; install {options.loop}")
    if options.peers and options.loop == "trio":
        sys.exit("aioze: the peers run only under asyncio and uvloop; drop --peers or --loop trio")
    try:
        # Both only check their environment variables. No device opens without an await.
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
