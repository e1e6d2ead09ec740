"""What a traced function computes, and the shapes that this has in one call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._memory.region import Region, Shape

VIEWS = frozenset(("transpose", "index", "reshape", "squeeze"))
_MOST_PARTS = 1024
_SHORTEST_PART = 4096
_ENOUGH_PIECES = 1 << 16


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An array whose rank and dtype are known, and whose shape is not.

    kind        its `detail`, and what it is
    input       the index of an array among the call's operands
    number      a `Number` that the host computes, or a NumPy scalar that never changes
    map         a C expression, applied to each element of the operands
    transpose   the order of the axes
    index       a basic index
    reshape     the extents, which are ints or `Number`s
    squeeze     none; `axes` are dropped
    position    none; it counts in C order along `axes` of its operand
    reduce      "sum", "prod", "min" or "max" along `axes`, which stay, with an extent of one
    scan        none; the running sum along the one axis in `axes`
    top         `k`; the largest values along the last axis
    places      none; the indices of its operand, which is a `top`
    bincount    the length
    """

    kind: str
    operands: tuple[Node, ...]
    dtype: np.dtype[Any]
    ndim: int
    detail: Any = None
    axes: tuple[int, ...] = ()
    in_parts: bool = False
    """A `reduce` or a `top` may give a result for each part of a row, side by side."""


def rows_and_length(shape: Shape, axes: tuple[int, ...]) -> tuple[int, int]:
    """A row is the elements that differ only along the axes."""
    rows = math.prod(extent for axis, extent in enumerate(shape) if axis not in axes)
    return rows, math.prod(shape[axis] for axis in axes)


def count_parts(shape: Shape, axes: tuple[int, ...], least: int = 1) -> int:
    """Into how many parts a row is cut. None is shorter than `least`, unless the row is."""
    rows, length = rows_and_length(shape, axes)
    most = min(_MOST_PARTS, _ENOUGH_PIECES // max(rows, 1))
    return max(1, min(most, length // max(_SHORTEST_PART, 4 * least)))


class Call:
    """One call's numbers, and the shapes that follow from its arrays."""

    def __init__(self, arguments: Sequence[Any], shapes: dict[Node, Shape]) -> None:
        """`shapes` has at least the inputs', and gains the others."""
        self.arguments, self.shapes = arguments, shapes

    def shape(self, node: Node) -> Shape:
        """It raises what NumPy would for shapes that do not fit."""
        if node not in self.shapes:
            self.shapes[node] = self._infer(node, [self.shape(each) for each in node.operands])
        return self.shapes[node]

    def parts(self, node: Node) -> int:
        least = node.detail if node.kind == "top" else 1
        return count_parts(self.shape(node.operands[0]), node.axes, least) if node.in_parts else 1

    def view(self, node: Node, region: Region) -> Region:
        """Apply a view to a region that has the shape of the view's operand."""
        if node.kind == "transpose":
            axes = [(region.shape[axis], region.steps()[axis]) for axis in node.detail]
            shape, strides = tuple(n for n, _ in axes), tuple(stride for _, stride in axes)
            return region.derive(region.address, shape, strides, region.dtype)
        if node.kind == "index":
            return region.index(node.detail)
        if node.kind == "reshape":
            return region.reshape(self._extents(node))
        return region.index(
            tuple(0 if a in node.axes else slice(None) for a in range(len(region.shape)))
        )

    def _extents(self, node: Node) -> Shape:
        return tuple(n if isinstance(n, int) else int(n.evaluate(self)) for n in node.detail)

    def _infer(self, node: Node, operands: list[Shape]) -> Shape:
        if node.kind in ("map", "number"):
            return np.broadcast_shapes(*operands)
        shape, axes = operands[0], node.axes
        if node.kind == "squeeze" and any(shape[axis] != 1 for axis in axes):
            raise ValueError(f"cannot squeeze the axes {axes} of an array of shape {shape}")
        if node.kind == "reshape":  # NumPy's own message speaks of arrays.
            return np.broadcast_to(False, shape).reshape(self._extents(node)).shape
        if node.kind in VIEWS:
            return self.view(node, Region(0, shape, None, node.dtype)).shape
        if node.kind == "position":
            return tuple(extent if axis in axes else 1 for axis, extent in enumerate(shape))
        if node.kind == "reduce":
            if node.detail in ("min", "max") and not rows_and_length(shape, axes)[1]:
                raise ValueError(f"an empty axis has no smallest or largest value: shape {shape}")
            kept = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
            if node.in_parts:
                kept[axes[0]] = self.parts(node)
            return tuple(kept)
        if node.kind == "top":
            if node.detail > shape[-1]:
                raise ValueError(f"k is {node.detail}, and the last axis has {shape[-1]} values")
            return (*shape[:-1], node.detail * self.parts(node))
        return (node.detail,) if node.kind == "bincount" else shape
