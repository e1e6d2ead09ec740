"""Writes the programs of steps. `_native/host/dispatcher.h` has their format."""

import struct
from itertools import chain
from typing import NamedTuple

from .._memory.layout import Tiling
from .._native._binding import lib

pack_head = struct.Struct("=IIQQQQQQ").pack
"""Packs a `struct aioze_phase`: kind, flags, next, route, dst, src, width and other."""
_HEAD_SIZE = 56
_ROUTE_OFFSET = 16


class Phase(NamedTuple):
    """One stage of a step: the fields of a `struct aioze_phase`, and the bytes that follow it."""

    kind: int
    flags: int
    route: int
    dst: int
    src: int
    width: int
    other: int = 0
    tail: bytes = b""


def tiled(phase: Phase, tiling: Tiling) -> Phase:
    """Return the phase, cut into the tiling's pieces."""
    box, cut, extent, axes = tiling
    if tiling.box_count() == 1 and box.height == box.depth == 1:
        return phase._replace(width=box.width)
    words = [*box[1:], cut, extent, len(axes), *chain(*axes)]
    tail = struct.pack(f"={len(words)}q", *words) + phase.tail
    return phase._replace(flags=phase.flags | lib.AIOZE_TILED, width=box.width, tail=tail)


_pack_tiling = struct.Struct("=9Q").pack


def linear_tiling(nbytes: int) -> bytes:
    """Return the tiling that cuts one run of bytes into pieces of the phase's width."""
    return _pack_tiling(1, 1, 0, 0, 0, 0, 0, nbytes, 0)


def rerouted(program: bytes, route: int) -> bytes:
    """Return a program of one phase, moved to the route with this address."""
    return program[:_ROUTE_OFFSET] + struct.pack("=Q", route) + program[_ROUTE_OFFSET + 8 :]


def program_of(*phases: Phase) -> bytes:
    """Pack phases into one program, in which each begins at a multiple of eight bytes."""
    parts: list[bytes] = []
    for at, (kind, flags, *words, tail) in enumerate(phases, 1):
        padded = tail + bytes(-len(tail) % 8)
        following = _HEAD_SIZE + len(padded) if at < len(phases) else 0
        parts += pack_head(kind, flags, following, *words), padded
    return b"".join(parts)
