"""Serve nearest-neighbour search, by cosine similarity, over the rows of a .npy matrix."""

import argparse
import math
import sys
from pathlib import Path

from device_index import DeviceIndex
from embeddings import UnusableEmbeddingsError
from routes import Limits
from server import listen, run, serve
from workers import Settings, Supervisor

import aioze

LIMIT_HELP = {
    "max_batch": "queries in a batch",
    "max_wait": "seconds for a batch to fill while another is on the device",
    "max_in_flight": "batches on the device at once",
    "max_pending": "waiting queries, past which a search gets 503",
    "max_body": "bytes of a request, past which it gets 413",
    "timeout": "seconds for a request",
}


async def start(args: argparse.Namespace, limits: Limits) -> None:
    async with aioze.open_device(args.device) as device:
        index = await DeviceIndex.load(device, args.embeddings, limits.max_batch)
        await serve(index, limits, args.host, args.port)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("embeddings", type=Path, help="a matrix with one embedding in each row")
    parser.add_argument("--device", help="a selector, such as gpu or cuda:1")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    parser.add_argument("--port", type=int, default=8000, help="0 lets the system pick")
    parser.add_argument("--workers", type=int, default=1, help="processes that share the matrix")
    for name, meaning in LIMIT_HELP.items():
        default = getattr(Limits, name)
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=type(default), default=default, help=meaning)
    args = parser.parse_args()
    for name in LIMIT_HELP:
        value = getattr(args, name)
        may_be_zero = name == "max_wait"
        if not (0 < value < math.inf or (may_be_zero and value == 0)):
            rule = "0, or positive and finite" if may_be_zero else "positive and finite"
            parser.error(f"--{name.replace('_', '-')} must be {rule}, not {value}")
    if not 0 <= args.port < 2**16:
        parser.error(f"--port must be from 0 to 65535, not {args.port}")
    if args.workers < 1:
        parser.error(f"--workers must be at least 1, not {args.workers}")
    limits = Limits(**{name: getattr(args, name) for name in LIMIT_HELP})
    try:
        if args.workers == 1:
            run(start(args, limits))
        else:
            settings = Settings(args.embeddings, args.device, limits)
            Supervisor(settings, listen(args.host, args.port)).run(args.workers)
    except (UnusableEmbeddingsError, aioze.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
