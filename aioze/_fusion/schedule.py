"""Lists the launches of a kernel set for given shapes and strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._memory.region import Region, Shape
from .cpu_kernels import CpuKernel
from .gpu_kernels import Bincount, ElementWise, FusedKernel, Reduction, Scan, Top
from .kernel_set import KernelSet
from .nodes import ArrayNode, Invocation
from .numbers import evaluated
from .partition import FEW_ELEMENTS, Partition, partition
from .scalars import INT64, Dtype, bits_of
from .writer import Access


class Pointer(NamedTuple):
    array: int
    """Which of the schedule's arrays it points into."""
    offset: int


class ScheduledLaunch(NamedTuple):
    """One launch of a kernel, which takes its pointers, then its numbers, and then its sizes."""

    name: str
    group: tuple[int, int]
    groups: int
    pointers: list[Pointer | None]
    numbers: list[ArrayNode]
    sizes: list[int]


class _Location(NamedTuple):
    """Where the elements of a node lie in one of the schedule's arrays."""

    array: int
    region: Region
    """Its address counts from the start of the array."""

    def shaped(self, shape: Shape, strides: Shape | None = None) -> _Location:
        return _Location(self.array, Region(self.region.address, shape, strides, self.region.dtype))


class _Work(NamedTuple):
    """The elements that one launch walks through."""

    shape: Shape
    axes: tuple[int, ...]
    """The axes that may become the columns."""
    reads: list[_Location]
    """One for each of the kernel's reads, with this same shape."""

    def partition(self, kernel: FusedKernel, may_cut: bool = True) -> Partition:
        regions = [location.region for location in self.reads]
        return partition(kernel, self.shape, self.axes, regions, may_cut)

    def shape_with_columns(self, split: Partition, columns: int) -> Shape:
        return tuple(columns if axis == split.axes[0] else n for axis, n in enumerate(self.shape))


class _CannotInlineError(Exception):
    """A kernel that inlines reductions cannot take these shapes."""


def _broadcast(region: Region, shape: Shape) -> Region:
    own = [
        stride if n > 1 else 0
        for n, stride in zip(region.shape, region.full_strides(), strict=True)
    ]
    new_axes = [0] * (len(shape) - len(own))
    return Region(region.address, shape, (*new_axes, *own), region.dtype)


class _MergedAxis(NamedTuple):
    extent: int
    is_column: bool
    strides: list[int]
    """One for each read."""


def _merged_work(shape: Shape, axes: tuple[int, ...], reads: list[_Location]) -> _Work:
    """The work, without axes of extent one, and with neighbouring axes merged where possible.

    Only the reads can stand in the way of a merge, since whatever is written is in C order.
    """
    if 0 in shape:  # The rows are empty, and one axis of extent zero is enough to say so.
        shape = tuple(int(axis != axes[0]) if axis in axes else n for axis, n in enumerate(shape))
    strides_by_read = [location.region.full_strides() for location in reads]
    merged: list[_MergedAxis] = []
    for axis, extent in enumerate(shape):
        if extent == 1:
            continue
        is_column, strides = axis in axes, [each[axis] for each in strides_by_read]
        spans = [extent * stride for stride in strides]
        if merged and merged[-1].is_column == is_column and merged[-1].strides == spans:
            extent *= merged.pop().extent
        merged.append(_MergedAxis(extent, is_column, strides))
    if not any(axis.is_column for axis in merged):
        merged.append(_MergedAxis(1, True, [0] * len(reads)))
    shape = tuple(axis.extent for axis in merged)
    return _Work(
        shape,
        tuple(at for at, axis in enumerate(merged) if axis.is_column),
        [x.shaped(shape, tuple(axis.strides[at] for axis in merged)) for at, x in enumerate(reads)],
    )


class Schedule:
    """The launches of a fused function, complete but for the addresses and the numbers' values.

    So it serves every call with the same shapes and strides. Its arrays are numbered: first the
    trace's inputs, then the results, and then the temporaries.
    """

    def __init__(self, kernel_set: KernelSet, arguments: Sequence[Any]) -> None:
        """It raises what NumPy would for arguments whose shapes do not fit."""
        self.kernel_set, trace = kernel_set, kernel_set.trace
        self._invocation = trace.invocation(arguments)
        self._shapes = self._invocation.shapes
        self.results = [(self._invocation.shape(node), node.dtype) for node in trace.results]
        """The shape and the dtype of each."""
        strides = [region.strides for region in trace.input_regions(arguments)]
        try:
            self._add_plan(kernel_set.for_short_rows, strides)
        except _CannotInlineError:
            self._add_plan(kernel_set.for_any_rows, strides)
        self._numbers = [node for launch in self.launches for node in launch.numbers]
        del self._invocation, self._locations  # A cached schedule must not hold the arguments.

    def number_bits(self, arguments: Sequence[Any]) -> list[int]:
        """The bits of all launches' numbers, in order, in a call with these arguments."""
        if not self._numbers:
            return []
        invocation = Invocation(self.kernel_set.trace.key, arguments, self._shapes)
        return [bits_of(evaluated(node.detail, invocation), node.dtype) for node in self._numbers]

    def _add_plan(self, plan: list[FusedKernel], input_strides: list[Shape | None]) -> None:
        """Start afresh, and add the launches of these kernels."""
        self.launches: list[ScheduledLaunch] = []
        self.temporaries: list[int] = []
        """The bytes of each."""
        nodes = *self.kernel_set.trace.inputs, *self.kernel_set.results
        strides = input_strides + [None] * len(self.results)
        self._first_temporary = len(nodes)
        self._locations = {
            node: _Location(at, Region(0, self._invocation.shape(node), strides[at], node.dtype))
            for at, node in enumerate(nodes)
        }
        for kernel in plan:
            node = kernel.target
            if 0 in self._invocation.shape(node):
                continue
            work = self._inlining_work(kernel) if kernel.inlines else self._work(kernel)
            if isinstance(kernel, ElementWise):
                self._add_element_wise(kernel, work, self._location(node))
            elif isinstance(kernel, Reduction):
                self._add_reduction(kernel, work, node)
            elif isinstance(kernel, Scan):
                self._add_scan(kernel, work, node)
            elif isinstance(kernel, Top):
                self._add_top(kernel, work, node, labels=None)
            elif isinstance(kernel, Bincount):
                self._add_bincount(kernel, work, node)

    # Where things lie

    def _location(self, node: ArrayNode) -> _Location:
        """Where a node lies. One that is neither an input nor a result gets a temporary."""
        if node not in self._locations:
            self._locations[node] = self._new_temporary(self._invocation.shape(node), node.dtype)
        return self._locations[node]

    def _new_temporary(self, shape: Shape, dtype: Dtype) -> _Location:
        region = Region(0, shape, None, dtype)
        self.temporaries.append(region.nbytes)
        return _Location(self._first_temporary + len(self.temporaries) - 1, region)

    def _work(self, kernel: FusedKernel, shape: Shape | None = None) -> _Work:
        if shape is None:
            shape = self._invocation.shape(kernel.operand)
        reads = [self._locate(access, shape) for access in kernel.reads]
        return _merged_work(shape, kernel.axes, reads)

    def _inlining_work(self, kernel: FusedKernel) -> _Work:
        """The work of a kernel that inlines. Its columns are those that the reductions take in."""
        shape, axes = self._invocation.shape(kernel.operand), kernel.axes
        reduced_shapes = [self._invocation.shape(node.operands[0]) for node in kernel.inlined]
        # All must have the same columns, except that an element-wise result may have only one.
        columns = {tuple(each[axis] for axis in axes) for each in reduced_shapes}
        own_columns = tuple(shape[axis] for axis in axes)
        if not (isinstance(kernel, ElementWise) and set(own_columns) == {1}):
            columns.add(own_columns)
        shape = tuple(reduced_shapes[0][a] if a in axes else n for a, n in enumerate(shape))
        if len(columns) > 1 or 0 in shape:
            raise _CannotInlineError
        work = self._work(kernel, shape)
        if len(work.axes) > 1 or not work.partition(kernel).suits_inlining:
            raise _CannotInlineError
        return work

    def _locate(self, access: Access, shape: Shape) -> _Location:
        """Apply the views of an access to where its node lies, and broadcast that to the shape."""
        invocation = self._invocation
        array, region = self._location(access.node)
        for view in reversed(access.views):
            region = _broadcast(region, invocation.shape(view.operands[0]))
            try:
                region = invocation.view(view, region)
            except ValueError:  # The shapes were checked, so this is a reshape that needs a copy.
                array, packed = self._add_packing(_Location(array, region))
                region = invocation.view(view, packed)
        return _Location(array, _broadcast(region, shape))

    # The launches for each kind of kernel

    def _add_packing(self, source: _Location) -> _Location:
        """Copy the elements into a temporary in C order, and return that."""
        shape, dtype = source.region.shape, source.region.dtype
        packed = self._new_temporary(shape, dtype)
        work = _merged_work(shape, tuple(range(len(shape))), [source])
        self._add_element_wise(self.kernel_set.packers[dtype.itemsize, len(shape)], work, packed)
        return packed

    def _add_element_wise(self, kernel: FusedKernel, work: _Work, out: _Location) -> None:
        split = work.partition(kernel)
        is_reduced = math.prod(out.region.shape) < math.prod(work.shape)
        length = 1 if is_reduced else work.shape[split.axes[0]]
        out = out.shaped(work.shape_with_columns(split, length))
        self._add_launch(kernel, work, split, out=out, out_length=length)

    def _add_reduction(self, kernel: FusedKernel, work: _Work, node: ArrayNode) -> None:
        """Reduce the parts of one axis, and leave the parts and any other axes to the joiner."""
        split = work.partition(kernel)
        shape = work.shape_with_columns(split, split.parts)
        if all(shape[axis] == 1 for axis in work.axes):
            self._add_launch(kernel, work, split, out=self._location(node).shaped(shape))
            return
        totals = self._new_temporary(shape, node.dtype)
        self._add_launch(kernel, work, split, out=totals)
        rest = _merged_work(shape, work.axes, [totals])
        self._add_reduction(self.kernel_set.joiners[node], rest, node)

    def _add_scan(self, kernel: FusedKernel, work: _Work, node: ArrayNode) -> None:
        """If the rows have several parts, first sum each part and scan those sums in place."""
        split = work.partition(kernel)
        carries = None
        if split.parts > 1:
            shape = work.shape_with_columns(split, split.parts)
            carries = self._new_temporary(shape, node.dtype)
            self._add_launch(self.kernel_set.preparers[node], work, split, out=carries)
            joiner, sums = self.kernel_set.joiners[node], _Work(shape, work.axes, [carries])
            self._add_launch(joiner, sums, sums.partition(joiner, may_cut=False), out=carries)
        out = self._location(node).shaped(work.shape)
        self._add_launch(kernel, work, split, out=out, carries=carries)

    def _add_top(
        self, kernel: FusedKernel, work: _Work, node: ArrayNode, labels: _Location | None
    ) -> None:
        """Find the top k of each part, and then the top k of those, until there is one part.

        `labels` has the indices that the previous launch gave, if there was one.
        """
        k, kernel_set = node.detail, self.kernel_set
        # Each launch takes k rounds, so the second is the last unless its rows are very long.
        may_cut = labels is None or work.shape[work.axes[0]] > FEW_ELEMENTS
        split = work.partition(kernel, may_cut)
        shape = work.shape_with_columns(split, split.parts * k)
        is_last = split.parts == 1

        def destination(final: ArrayNode | None, dtype: Dtype) -> _Location:
            if is_last and final is not None:
                return self._location(final).shaped(shape)
            return self._new_temporary(shape, dtype)

        gives_values = node in kernel_set.needed_values or not is_last
        out = destination(node, node.dtype) if gives_values else None
        indices = destination(kernel_set.indices_of.get(node), INT64)
        sizes = {"k": k, "has_labels": labels is not None, "gives_values": gives_values}
        self._add_launch(kernel, work, split, out=out, indices=indices, labels=labels, **sizes)
        if out is not None and not is_last:
            self._add_top(kernel_set.joiners[node], _Work(shape, work.axes, [out]), node, indices)

    def _add_bincount(self, kernel: FusedKernel, work: _Work, node: ArrayNode) -> None:
        counts = self._location(node)
        clearing = _Work(counts.region.shape, (0,), [])
        self._add_element_wise(self.kernel_set.preparers[node], clearing, counts)
        if 0 not in work.shape:
            same_for_all_rows = counts.shaped(work.shape, (0,) * len(work.shape))
            self._add_launch(kernel, work, work.partition(kernel), out=same_for_all_rows)

    def _add_launch(self, kernel: FusedKernel, work: _Work, split: Partition, **named: Any) -> None:
        """`named` has the arguments that only this kind of kernel takes, by its names for them."""
        named |= zip(kernel.reads.values(), work.reads, strict=True)
        # The kernel has axes for its operand's whole rank. Those that were merged away have extent
        # one and stride zero.
        length, rows, *extents = [work.shape[axis] for axis in split.axes] + [1] * kernel.ndim
        blocks = math.ceil(rows / split.seats)
        sizes = named | {
            "length": length,
            "rows": rows,
            "part_length": split.part_length,
            "team_bits": split.team.bit_length() - 1,
            "seats": split.seats,
            "across": split.across,
            "blocks_x": blocks if split.across else split.parts,
            "blocks_y": split.parts if split.across else blocks,
            **{f"extent{axis}": extent for axis, extent in enumerate(extents, 2)},
        }
        pointers: list[Pointer | None] = []
        for name in kernel.pointers:
            location = named.get(name)
            if location is None or not location.region.nbytes:
                pointers.append(None)
                continue
            strides, itemsize = location.region.full_strides(), location.region.dtype.itemsize
            sizes |= {
                f"{name}_{at}": strides[axis] // itemsize for at, axis in enumerate(split.axes)
            }
            pointers.append(Pointer(location.array, location.region.address))
        if isinstance(kernel, CpuKernel):
            group = 1, 1
        else:
            group = (split.seats, split.team) if split.across else (split.team, split.seats)
        groups = blocks * split.parts * math.prod(extents)
        values = [int(sizes.get(size, 0)) for size in kernel.sizes]
        name = self.kernel_set.names[kernel]
        self.launches.append(ScheduledLaunch(name, group, groups, pointers, kernel.numbers, values))
