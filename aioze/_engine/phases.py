"""Writes the programs of steps. `_native/host/dispatcher.h` has their format."""

import struct
from itertools import chain
from typing import NamedTuple

from .._memory.layout import Tiling
from .._native._binding import lib

pack_head = struct.Struct("=IIQQQQQQ").pack
"""Kind, flags, the offset of the next phase, route, destination, source, width and `other`."""
_HEAD_SIZE = 56


class Phase(NamedTuple):
    kind: int
    flags: int
    route: int
    dst: int
    src: int
    width: int
    other: int = 0
    tail: bytes = b""


def tiled(phase: Phase, tiling: Tiling) -> Phase:
    """The phase, cut into the tiling's pieces."""
    box, cut, extent, axes = tiling
    if tiling.box_count() == 1 and box.height == box.depth == 1:
        return phase._replace(width=box.width)
    words = [*box[1:], cut, extent, len(axes), *chain(*axes)]
    tail = struct.pack(f"={len(words)}q", *words) + phase.tail
    return phase._replace(flags=phase.flags | lib.AIOZE_TILED, width=box.width, tail=tail)


_pack_tiling = struct.Struct("=9Q").pack


def linear_tiling(nbytes: int) -> bytes:
    """The tail of a phase that cuts one run of bytes into pieces of its width."""
    return _pack_tiling(1, 1, 0, 0, 0, 0, 0, nbytes, 0)


def rerouted(program: bytes, route: int) -> bytes:
    """A program of one phase, on the route with this address."""
    return program[:16] + struct.pack("=Q", route) + program[24:]


def program_of(*phases: Phase) -> bytes:
    parts: list[bytes] = []
    for at, (kind, flags, *words, tail) in enumerate(phases, 1):
        padded = tail + bytes(-len(tail) % 8)
        following = _HEAD_SIZE + len(padded) if at < len(phases) else 0
        parts += pack_head(kind, flags, following, *words), padded
    return b"".join(parts)
