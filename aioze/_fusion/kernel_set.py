"""Decides which kernels compute a trace, and which arrays lie in memory between them.

Element-wise work and views are computed inside the kernel that uses them. Each result, and each
node of another kind, gets a kernel of its own and lies in memory.
"""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from . import scalars, writer
from .cpu_kernels import CpuBincount, CpuElementWise, CpuReduction, CpuScan, CpuTop
from .gpu_kernels import Bincount, ElementWise, FusedKernel, Reduction, Scan, Top, reductions_under
from .nodes import ArrayNode, nodes_under
from .scalars import INT64
from .tracer import FunctionTrace

_OWN_KERNELS: dict[str, tuple[type[FusedKernel], type[FusedKernel]]] = {
    "reduce": (Reduction, CpuReduction),
    "scan": (Scan, CpuScan),
    "top": (Top, CpuTop),
    "bincount": (Bincount, CpuBincount),
}
"""The kinds of node that are not element-wise, with their kernels for a GPU and for a CPU."""


def _copy_of(node: ArrayNode) -> ArrayNode:
    return ArrayNode("map", (node,), node.dtype, node.ndim, "{0}")


def _stored_results(trace: FunctionTrace) -> list[ArrayNode]:
    """For each result of the trace, a node of its own whose kernel writes it in C order."""
    stored: list[ArrayNode] = []
    for node in trace.results:
        while node.kind in ("reshape", "squeeze"):  # These keep the order of the elements.
            (node,) = node.operands
        has_own_memory = node.kind in (*_OWN_KERNELS, "indices") and node not in stored
        stored.append(node if has_own_memory else _copy_of(node))
    return stored


class KernelSet:
    """Every kernel that a trace may need for any shapes, in one source, so it is built only once.

    It has two plans, each a list of kernels in the order in which they run. The kernels
    `for_short_rows` inline reductions, and those `for_any_rows` read them from memory.
    """

    def __init__(self, trace: FunctionTrace, on_cpu: bool) -> None:
        self.trace = trace
        self._on_cpu = on_cpu
        self.results = _stored_results(trace)
        nodes = nodes_under(self.results)
        self.uses_doubles = any(node.dtype == np.float64 for node in nodes)
        self.indices_of = {node.operands[0]: node for node in nodes if node.kind == "indices"}
        """For each `top` whose indices are used, the node of those."""
        self.needed_values = {x for node in nodes if node.kind != "indices" for x in node.operands}
        """The nodes whose values are used. A `top` that gives only indices is not among them."""
        self.needed_values.update(self.results)

        self.for_short_rows = self._plan(may_inline=True)
        self.for_any_rows = self._plan(may_inline=False)
        kernels = [*self.for_short_rows, *self.for_any_rows]

        self.packers: dict[tuple[int, int], FusedKernel] = {}
        """By item size and rank: copies into C order, for a reshape that strides cannot express."""
        self.preparers: dict[ArrayNode, FusedKernel] = {}
        """By node: what first sums each part of a scan, or clears the counts of a bincount."""
        self.joiners: dict[ArrayNode, FusedKernel] = {}
        """By node: the node's kernel for an operand in memory, which joins the parts' results."""
        for kernel in kernels:
            self._add_packers(kernel)
        for kernel in self.for_any_rows:
            self._add_preparer_and_joiner(kernel.target)
        kernels += (*self.packers.values(), *self.preparers.values(), *self.joiners.values())

        self.names: dict[FusedKernel, str] = {}
        self.source = self._name_and_write(kernels)

    def _kernel_for(self, node: ArrayNode, may_inline: bool = False) -> FusedKernel:
        # A function that calls `len` is traced again for each length, and only its constants
        # differ. If those are parameters, all of its traces have one source and one build.
        passes_constants = bool(self.trace.lengths)
        # A reduction that is inlined leaves only its result to store, which is element-wise work.
        if node.kind in _OWN_KERNELS and not (may_inline and node.kind == "reduce"):
            for_gpu, for_cpu = _OWN_KERNELS[node.kind]
            operand, axes = node.operands[0], node.axes
            may_inline &= node.kind != "bincount"
        else:
            for_gpu, for_cpu = ElementWise, CpuElementWise
            reductions = reductions_under(node) if may_inline else []
            operand, axes = node, reductions[0].axes if reductions else tuple(range(node.ndim))
        kind = for_cpu if self._on_cpu else for_gpu
        return kind(node, operand, axes, may_inline, passes_constants)

    def _plan(self, may_inline: bool) -> list[FusedKernel]:
        """The kernels of the results, each after the kernels of the nodes that it reads."""
        kernels: dict[ArrayNode, FusedKernel] = {}

        def add(node: ArrayNode) -> None:
            if node.kind == "indices":  # The kernel of their `top` writes them.
                (node,) = node.operands
            if node.kind != "input" and node not in kernels:
                kernel = self._kernel_for(node, may_inline)
                for access in kernel.reads:
                    add(access.node)
                kernels[node] = kernel

        for node in self.results:
            add(node)
        return list(kernels.values())

    def _add_packers(self, kernel: FusedKernel) -> None:
        for node, views in kernel.reads:
            for view in views:
                itemsize, ndim = node.dtype.itemsize, view.operands[0].ndim
                if view.kind == "reshape" and ndim > 1 and (itemsize, ndim) not in self.packers:
                    bits = ArrayNode("input", (), np.dtype(f"u{itemsize}"), ndim)
                    self.packers[itemsize, ndim] = self._kernel_for(_copy_of(bits))

    def _add_preparer_and_joiner(self, node: ArrayNode) -> None:
        if node.kind == "bincount":
            self.preparers[node] = self._kernel_for(ArrayNode("map", (), INT64, 1, "0"))
        elif node.kind in _OWN_KERNELS:
            in_memory = ArrayNode("input", (), node.dtype, node.ndim)
            self.joiners[node] = self._kernel_for(replace(node, operands=(in_memory,)))
        if node.kind == "scan":
            self.preparers[node] = self._kernel_for(replace(node, kind="reduce", detail="sum"))

    def _name_and_write(self, kernels: list[FusedKernel]) -> str:
        """Fill `names`, and return the source. Kernels with the same code share one definition."""
        names_by_code: dict[str, str] = {}
        definitions: list[str] = []
        functions = scalars.C_FUNCTIONS | writer.C_FUNCTIONS
        for kernel in kernels:
            if (nameless := kernel.source("")) not in names_by_code:
                name = names_by_code[nameless] = f"fused{len(definitions)}"
                definitions.append(kernel.source(name))
            self.names[kernel] = names_by_code[nameless]
            functions |= kernel.c_functions
        code = "\n".join(definitions)
        called = [text for name, text in functions.items() if re.search(rf"\b{name}\(", code)]
        # NumPy rounds a product before it adds to it.
        return "\n\n".join(("#pragma OPENCL FP_CONTRACT OFF", *called, code))
