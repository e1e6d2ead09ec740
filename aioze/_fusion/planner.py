"""Decides which kernels compute a trace, and which arrays lie in memory between them."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from . import generator, scalars, serial
from .generator import Fusing, reductions_under
from .kernel import HELPERS
from .nodes import Node, nodes_under
from .tracer import INT64, Trace

_KERNELS: dict[str, tuple[type[Fusing], type[Fusing]]] = {
    "reduce": (generator.Reduction, serial.SerialReduction),
    "scan": (generator.Scan, serial.SerialScan),
    "top": (generator.Top, serial.SerialTop),
    "bincount": (generator.Bincount, serial.SerialBincount),
}
"""What a node of each kind needs on a GPU, and on a CPU. All others are element-wise."""


def _copy_of(node: Node) -> Node:
    return Node("map", (node,), node.dtype, node.ndim, "{0}")


class KernelSet:
    """Two plans of a trace, and all that helps them, in one source. So no shape needs a build.

    A plan is kernels in the order in which they run. In that `for_short_rows`, a reduction and its
    further use are one kernel.
    """

    def __init__(self, trace: Trace, on_cpu: bool) -> None:
        self.trace, self._on_cpu = trace, on_cpu
        self.results: list[Node] = []
        """For each of the trace's, the array that has its elements in C order."""
        for node in trace.results:
            while node.kind in ("reshape", "squeeze"):
                (node,) = node.operands
            is_own = node.kind in (*_KERNELS, "places") and node not in self.results
            self.results.append(node if is_own else _copy_of(node))
        nodes = nodes_under(self.results)
        self.uses_doubles = any(each.dtype == np.float64 for each in nodes)
        self.places = {each.operands[0]: each for each in nodes if each.kind == "places"}
        """By their `top`, if they are used."""
        self.used = {*self.results, *(x for n in nodes if n.kind != "places" for x in n.operands)}
        """The nodes whose values are needed."""
        self.for_short_rows, self.for_any_rows = self._plan(True), self._plan(False)
        kernels = [*self.for_short_rows, *self.for_any_rows]
        self.packings = {
            (access.node.dtype.itemsize, ndim): self._packing(access.node.dtype.itemsize, ndim)
            for kernel in kernels
            for access in kernel.reads
            for ndim in (view.operands[0].ndim for view in access.views if view.kind == "reshape")
            if ndim > 1
        }
        """By item size and rank: copies into C order, for a reshape that strides cannot express."""
        self.openers: dict[Node, Fusing] = {}
        """By node: what sums a scan's parts, or clears a bincount's counts."""
        self.joiners: dict[Node, Fusing] = {}
        """By node: the same work on an array in memory, which joins the results of the parts."""
        for kernel in self.for_any_rows:
            self._add_helpers(kernel.target)
        kernels += (*self.packings.values(), *self.openers.values(), *self.joiners.values())
        by_source: dict[str, tuple[str, Fusing]] = {}
        self.names = {
            kernel: by_source.setdefault(kernel.source(""), (f"fused{len(by_source)}", kernel))[0]
            for kernel in kernels
        }
        code = "\n".join(kernel.source(name) for name, kernel in by_source.values())
        helpers = scalars.HELPERS | HELPERS
        for kernel in kernels:
            helpers |= kernel.helpers
        used = [text for name, text in helpers.items() if re.search(rf"\b{name}\(", code)]
        # NumPy rounds a product before it adds to it.
        self.source = "\n\n".join(("#pragma OPENCL FP_CONTRACT OFF", *used, code))

    def _kernel(self, node: Node, inlines: bool = False) -> Fusing:
        passes_constants = bool(self.trace.lengths)
        if node.kind in _KERNELS and not (inlines and node.kind == "reduce"):
            inlines &= node.kind != "bincount"
            kind = _KERNELS[node.kind][self._on_cpu]
            return kind(node, node.operands[0], node.axes, inlines, passes_constants)
        reductions = reductions_under(node) if inlines else []
        axes = reductions[0].axes if reductions else tuple(range(node.ndim))
        kind = serial.SerialElementWise if self._on_cpu else generator.ElementWise
        return kind(node, node, axes, inlines, passes_constants)

    def _plan(self, inlines: bool) -> list[Fusing]:
        kernels: dict[Node, Fusing] = {}

        def compute(node: Node) -> None:
            node = node.operands[0] if node.kind == "places" else node
            if node.kind != "input" and node not in kernels:
                kernel = self._kernel(node, inlines)
                for access in kernel.reads:
                    compute(access.node)
                kernels[node] = kernel

        for node in self.results:
            compute(node)
        return list(kernels.values())

    def _packing(self, itemsize: int, ndim: int) -> Fusing:
        return self._kernel(_copy_of(Node("input", (), np.dtype(f"u{itemsize}"), ndim)))

    def _add_helpers(self, node: Node) -> None:
        if node.kind == "bincount":
            self.openers[node] = self._kernel(Node("map", (), INT64, 1, "0"))
        elif node.kind in _KERNELS:
            in_memory = Node("input", (), node.dtype, node.ndim)
            self.joiners[node] = self._kernel(replace(node, operands=(in_memory,)))
        if node.kind == "scan":
            self.openers[node] = self._kernel(replace(node, kind="reduce", detail="sum"))
