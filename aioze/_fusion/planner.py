"""Decides which kernels compute a trace, and which arrays lie in memory between them."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from . import generator, scalars
from .generator import Kernel, reductions_under
from .nodes import Node
from .scalars import Dtype
from .tracer import INT64, Trace

_OWN_KERNEL = frozenset(("reduce", "scan", "top", "places", "bincount"))


class Plan:
    """Kernels in the order in which they run.

    With `whole_rows`, a group of work-items takes whole rows, so that a reduction and its further
    use are one kernel. Without, long rows are cut into parts, to keep a device busy with few rows.
    """

    def __init__(self, trace: Trace, whole_rows: bool) -> None:
        self.kernels: list[Kernel] = []
        self.results: list[Node] = []
        """For each of the trace's, the array that has its elements in C order."""
        self._whole_rows, self._passes_constants = whole_rows, bool(trace.lengths)
        self._computed: set[Node] = set(trace.inputs)
        self._places = {
            top: each
            for each in _nodes_under(trace.results)
            if each.kind == "places"
            for top in each.operands
        }
        for node in trace.results:
            while node.kind in ("reshape", "squeeze"):
                (node,) = node.operands
            if node.kind not in _OWN_KERNEL or node in self.results:
                node = Node("map", (node,), node.dtype, node.ndim, "{0}")
            self.results.append(node)
            self._compute(node)

    def _kernel(self, target: Node, ndim: int, axes: tuple[int, ...]) -> Kernel:
        kernel = Kernel(target, ndim, axes, self._whole_rows)
        kernel.passes_constants = self._passes_constants
        return kernel

    def _add(self, kernel: Kernel) -> None:
        self._computed.update(kernel.written)
        for access in kernel.accesses:
            self._compute(access.node)
        self.kernels.append(kernel)

    def _compute(self, node: Node) -> None:
        if node in self._computed or node.kind == "position":
            return
        if node.kind == "places":
            self._compute(node.operands[0])
        elif node.kind == "top":
            self._top(node)
        elif node.kind == "scan":
            kernel = self._kernel(node, node.ndim, node.axes)
            kernel.write_scan(None if self._whole_rows else _sums_of_parts(node))
            self._add(kernel)
        elif node.kind == "bincount":
            self._bincount(node)
        elif node.kind == "reduce" and not self._whole_rows:
            kernel = self._kernel(node, node.ndim, node.axes)
            is_last = node.in_parts or not node.axes
            kernel.write_reduction(node.operands[0] if is_last else replace(node, in_parts=True))
            self._add(kernel)
        else:
            self._element_wise(node)

    def _element_wise(self, node: Node) -> None:
        reductions = reductions_under(node) if self._whole_rows else []
        first = next((each for each in reductions if each.ndim == node.ndim), None)
        kernel = self._kernel(node, node.ndim, () if first is None else first.axes)
        (kernel.write_element_wise if first is None else kernel.write_rows)(node)
        self._add(kernel)

    def _top(self, node: Node) -> None:
        operand, labels = node.operands[0], None
        if not (self._whole_rows or node.in_parts):
            operand = replace(node, in_parts=True)
            labels = self._places_of(operand)
        kernel = self._kernel(node, node.ndim, node.axes)
        kernel.write_top(operand, self._places_of(node), labels)
        self._add(kernel)

    def _places_of(self, top: Node) -> Node:
        return self._places.setdefault(top, Node("places", (top,), INT64, top.ndim))

    def _bincount(self, node: Node) -> None:
        zeros = self._kernel(node, 1, ())
        zeros.write_element_wise(Node("number", (), INT64, 0, np.zeros((), INT64)))
        self._add(zeros)
        kernel = self._kernel(node, node.operands[0].ndim, node.axes)
        kernel.write_bincount(_sums_of_parts(node))
        self._add(kernel)


def _sums_of_parts(node: Node) -> Node:
    operand = node.operands[0]
    return Node("reduce", (operand,), operand.dtype, operand.ndim, "sum", node.axes, in_parts=True)


def _nodes_under(roots: list[Node]) -> list[Node]:
    nodes = list(dict.fromkeys(roots))
    seen = set(nodes)
    for node in nodes:
        fresh = [each for each in dict.fromkeys(node.operands) if each not in seen]
        seen.update(fresh)
        nodes += fresh
    return nodes


def _packing(dtype: Dtype, ndim: int) -> Kernel:
    source = Node("input", (), np.dtype(f"u{dtype.itemsize}"), ndim)
    kernel = Kernel(Node("map", (source,), source.dtype, ndim, "{0}"), ndim, (), False)
    kernel.write_element_wise(source)
    return kernel


class Program:
    """Both plans of a trace in one source, so that no new shape needs a build."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.for_short_rows = self.for_long_rows = Plan(trace, whole_rows=True)
        nodes = _nodes_under(trace.results)
        if any(each.kind in ("reduce", "scan", "top") for each in nodes):
            self.for_long_rows = Plan(trace, whole_rows=False)
        self.uses_doubles = any(each.dtype == np.float64 for each in nodes)
        kernels = [*self.for_short_rows.kernels, *self.for_long_rows.kernels]
        self.packings = {
            (access.node.dtype.itemsize, ndim): _packing(access.node.dtype, ndim)
            for kernel in kernels
            for access in kernel.accesses
            for ndim in (view.operands[0].ndim for view in access.views if view.kind == "reshape")
        }
        """By item size and rank: copies into C order, for a reshape that strides cannot express."""
        by_source: dict[str, str] = {}
        self.names = {
            kernel: by_source.setdefault(kernel.source(), f"fused{len(by_source)}")
            for kernel in (*kernels, *self.packings.values())
        }
        code = "\n".join(f"kernel void {name}{source}" for source, name in by_source.items())
        helpers = scalars.HELPERS | generator.HELPERS
        used = [text for name, text in helpers.items() if re.search(rf"\b{name}\(", code)]
        # NumPy rounds a product before it adds to it.
        self.source = "\n\n".join(("#pragma OPENCL FP_CONTRACT OFF", *used, code))
