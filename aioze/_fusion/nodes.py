"""The graph of what a traced function computes, and the shapes that its nodes have in one call."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._memory.region import Region, Shape
from .refusals import leftover_refusal

VIEWS = frozenset(("transpose", "index", "reshape", "squeeze"))
"""The kinds of node that only change where the elements of their operand lie."""


@dataclass(frozen=True, eq=False, repr=False)
class ArrayNode:
    """An array whose rank and dtype are known, and whose shape is not.

    kind        `detail`              what the array is
    input       -                     an argument, or a constant array
    number      `Number` or 0-d array a number that the host computes in each call, or a constant
    map         a C expression        the expression, applied to each element of the operands
    transpose   the order of the axes
    index       a basic index
    reshape     ints and `Number`s    the operand with these extents
    squeeze     -                     the operand without its `axes`
    reduce      sum, prod, min or max that reduction along `axes`, whose extents become one
    scan        -                     the running sum along the one axis in `axes`
    top         k                     the k largest values along the one axis in `axes`
    indices     -                     where the values of its operand, a `top`, were found
    bincount    the number of bins    how often each value occurs
    """

    kind: str
    operands: tuple[ArrayNode, ...]
    dtype: np.dtype[Any]
    ndim: int
    detail: Any = None
    axes: tuple[int, ...] = ()


def nodes_under(roots: list[ArrayNode], through: Container[str] | None = None) -> list[ArrayNode]:
    """The roots and all the nodes that they are computed from, nearest first.

    If `through` is given, the search goes on only below nodes of those kinds.
    """
    nodes = list(dict.fromkeys(roots))
    seen = set(nodes)
    for node in nodes:
        if through is None or node.kind in through:
            unseen = [operand for operand in dict.fromkeys(node.operands) if operand not in seen]
            seen.update(unseen)
            nodes += unseen
    return nodes


class Invocation:
    """The arguments of one call of a fused function, and the shapes that follow from them."""

    def __init__(
        self, trace_key: object, arguments: Sequence[Any], shapes: dict[ArrayNode, Shape]
    ) -> None:
        """`shapes` holds at least the shapes of the inputs. Others are added as they are found."""
        self._trace_key = trace_key
        self._arguments = arguments
        self.shapes = shapes

    def argument(self, trace_key: object, position: int) -> Any:
        """Return an argument for a stand-in of the trace with that key, or refuse another trace."""
        if trace_key is not self._trace_key:
            raise leftover_refusal()
        return self._arguments[position]

    def shape(self, node: ArrayNode) -> Shape:
        """Return a node's shape, or raise what NumPy would if the operands' shapes do not fit."""
        if node not in self.shapes:
            self.shapes[node] = self._infer(node, [self.shape(each) for each in node.operands])
        return self.shapes[node]

    def view(self, node: ArrayNode, region: Region) -> Region:
        """Apply a view to a region that has the shape of the view's operand."""
        if node.kind == "transpose":
            return region.transpose(node.detail)
        if node.kind == "index":
            return region.index(node.detail)
        if node.kind == "reshape":
            return region.reshape(self._extents(node))
        axes = range(len(region.shape))
        return region.index(tuple(0 if axis in node.axes else slice(None) for axis in axes))

    def _extents(self, node: ArrayNode) -> Shape:
        return tuple(n if isinstance(n, int) else int(n.evaluate(self)) for n in node.detail)

    def _infer(self, node: ArrayNode, operand_shapes: list[Shape]) -> Shape:
        if node.kind == "input":  # This function's own inputs are in `shapes` from the start.
            raise leftover_refusal()
        if node.kind in ("map", "number"):
            return np.broadcast_shapes(*operand_shapes)
        (shape,) = operand_shapes
        if node.kind == "squeeze" and any(shape[axis] != 1 for axis in node.axes):
            raise ValueError(
                f"squeeze drops only axes of extent 1, not the axes {node.axes} of shape {shape}"
            )
        if node.kind == "reshape":  # NumPy's error speaks of an array, and a region's of a buffer.
            return np.broadcast_to(False, shape).reshape(self._extents(node)).shape
        if node.kind in VIEWS:
            return self.view(node, Region(0, shape, None, node.dtype)).shape
        if node.kind in ("reduce", "top"):
            return _reduced_shape(node, shape)
        return (node.detail,) if node.kind == "bincount" else shape


def _reduced_shape(node: ArrayNode, shape: Shape) -> Shape:
    kept = node.detail if node.kind == "top" else 1
    if node.kind == "top" and kept > 1 and kept > shape[-1]:
        raise ValueError(f"k is {kept}, and the last axis has {shape[-1]} values")
    needs_a_value = kept == 1 and node.detail not in ("sum", "prod")
    if needs_a_value and any(shape[axis] == 0 for axis in node.axes):
        raise ValueError(f"an empty axis has no smallest or largest value: shape {shape}")
    return tuple(kept if axis in node.axes else extent for axis, extent in enumerate(shape))
