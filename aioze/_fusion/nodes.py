"""What a traced function computes, and the shapes that this has in one call."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._memory.region import Region, Shape

VIEWS = frozenset(("transpose", "index", "reshape", "squeeze"))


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
    reduce      "sum", "prod", "min" or "max" along `axes`, which stay, with an extent of one
    scan        none; the running sum along the one axis in `axes`
    top         `k`; the largest values along the one axis in `axes`
    places      none; the indices of its operand, which is a `top`
    bincount    the length
    """

    kind: str
    operands: tuple[Node, ...]
    dtype: np.dtype[Any]
    ndim: int
    detail: Any = None
    axes: tuple[int, ...] = ()


def nodes_under(roots: list[Node], through: Container[str] | None = None) -> list[Node]:
    """The roots and all that they need, nearest first. It looks only `through` those kinds."""
    nodes = list(dict.fromkeys(roots))
    seen = set(nodes)
    for node in nodes:
        if through is None or node.kind in through:
            fresh = [each for each in dict.fromkeys(node.operands) if each not in seen]
            seen.update(fresh)
            nodes += fresh
    return nodes


class Invocation:
    """One call's numbers, and the shapes that follow from its arrays."""

    def __init__(self, arguments: Sequence[Any], shapes: dict[Node, Shape]) -> None:
        """`shapes` has at least the inputs', and gains the others."""
        self.arguments, self.shapes = arguments, shapes

    def shape(self, node: Node) -> Shape:
        """It raises what NumPy would for shapes that do not fit."""
        if node not in self.shapes:
            self.shapes[node] = self._infer(node, [self.shape(each) for each in node.operands])
        return self.shapes[node]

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
        if node.kind == "top" and node.detail > (length := shape[axes[0]]) and node.detail != 1:
            raise ValueError(f"k is {node.detail}, and the last axis has {length} values")
        if node.kind in ("reduce", "top"):
            if node.detail in ("min", "max", 1) and not all(shape[axis] for axis in axes):
                raise ValueError(f"an empty axis has no smallest or largest value: shape {shape}")
            kept = node.detail if node.kind == "top" else 1
            return tuple(kept if axis in axes else extent for axis, extent in enumerate(shape))
        return (node.detail,) if node.kind == "bincount" else shape
