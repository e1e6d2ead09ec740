"""The launches of a program for given shapes and strides: all but addresses and numbers."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .._memory.region import Region, Shape
from .generator import Bincount, ElementWise, Fusing, Reduction, Scan, Top
from .kernel import Access
from .nodes import Invocation, Node
from .planner import KernelSet
from .scalars import Dtype
from .serial import Serial
from .tiling import FEW_ELEMENTS, Tiling, tile
from .tracer import INT64


class Place(NamedTuple):
    slot: int
    """The slots are the inputs, then the results, then the temporaries."""
    region: Region
    """Its address counts from the slot's."""

    def shaped(self, shape: Shape, strides: Shape | None = None) -> Place:
        return Place(self.slot, Region(self.region.address, shape, strides, self.region.dtype))


class Launch(NamedTuple):
    """A kernel takes its pointers, then its numbers, and then its sizes."""

    name: str
    group: tuple[int, int]
    groups: int
    pointers: list[tuple[int, int] | None]
    """A slot, and an offset from its address."""
    numbers: list[Node]
    sizes: list[int]


class _Work(NamedTuple):
    """What a kernel walks through."""

    shape: Shape
    axes: tuple[int, ...]
    """Those along which it may walk."""
    reads: list[Place]

    def tiled(self, kernel: Fusing, in_parts: bool = True) -> Tiling:
        return tile(kernel, self.shape, self.axes, [x.region for x in self.reads], in_parts)

    def shape_with(self, tiling: Tiling, columns: int) -> Shape:
        return tuple(columns if a == tiling.order[0] else n for a, n in enumerate(self.shape))


class _RowsDoNotFitError(Exception):
    """A kernel that computes reductions on the way cannot take these shapes."""


def _broadcast(region: Region, shape: Shape) -> Region:
    own = [stride * (n > 1) for n, stride in zip(region.shape, region.steps(), strict=True)]
    return Region(region.address, shape, (*[0] * (len(shape) - len(own)), *own), region.dtype)


def _merged(shape: Shape, axes: tuple[int, ...], reads: list[Place]) -> _Work:
    """The same work with as few axes as the reads allow. What is written is in C order."""
    strides = [each.region.steps() for each in reads]
    if 0 in shape:  # The rows are empty, and one axis can say so.
        shape = tuple(int(axis != axes[0]) if axis in axes else n for axis, n in enumerate(shape))
    runs: list[tuple[int, bool, list[int]]] = []
    for axis, extent in enumerate(shape):
        steps = [each[axis] for each in strides]
        if extent != 1:
            continues = runs and runs[-1][1:] == (axis in axes, [extent * step for step in steps])
            runs.append((extent * (runs.pop()[0] if continues else 1), axis in axes, steps))
    if not any(is_column for _, is_column, _ in runs):
        runs.append((1, True, [0] * len(reads)))
    extents = tuple(run[0] for run in runs)
    reads = [x.shaped(extents, tuple(run[2][at] for run in runs)) for at, x in enumerate(reads)]
    return _Work(extents, tuple(axis for axis, run in enumerate(runs) if run[1]), reads)


class Schedule:
    def __init__(self, program: KernelSet, call: Invocation, inputs: list[Region]) -> None:
        """The inputs give their layouts. It raises what NumPy would for shapes that do not fit."""
        self.program, self._call, self.shapes = program, call, call.shapes
        self.results = [(call.shape(each), each.dtype) for each in program.trace.results]
        try:
            self._run(program.for_short_rows, inputs)
        except _RowsDoNotFitError:
            self._run(program.for_any_rows, inputs)
        self.numbers = [node for launch in self.launches for node in launch.numbers]
        del self._call, self._places

    def _run(self, plan: list[Fusing], inputs: list[Region]) -> None:
        self.launches: list[Launch] = []
        self.temporaries: list[int] = []
        """The bytes of each."""
        nodes = *self.program.trace.inputs, *self.program.results
        strides = [each.strides for each in inputs] + [None] * len(self.results)
        self._first_temporary = len(nodes)
        self._places = {
            node: Place(slot, Region(0, self._call.shape(node), strides[slot], node.dtype))
            for slot, node in enumerate(nodes)
        }
        for kernel in plan:
            node = kernel.target
            if not math.prod(self._call.shape(node)):
                continue
            work = self._work(kernel)
            if isinstance(kernel, ElementWise):
                self._element_wise(kernel, work, self._place(node))
            elif isinstance(kernel, Reduction):
                self._reduce(kernel, work, node)
            elif isinstance(kernel, Scan):
                self._scan(kernel, work, node)
            elif isinstance(kernel, Top):
                self._top(kernel, work, node, None)
            elif isinstance(kernel, Bincount):
                self._bincount(kernel, work, node)

    # Where things lie

    def _place(self, node: Node) -> Place:
        if node not in self._places:
            self._places[node] = self._temporary(self._call.shape(node), node.dtype)
        return self._places[node]

    def _temporary(self, shape: Shape, dtype: Dtype) -> Place:
        region = Region(0, shape, None, dtype)
        self.temporaries.append(region.nbytes)
        return Place(self._first_temporary + len(self.temporaries) - 1, region)

    def _work(self, kernel: Fusing) -> _Work:
        shape, axes = self._call.shape(kernel.operand), kernel.axes
        if not kernel.reductions:
            return _merged(shape, axes, [self._follow(each, shape) for each in kernel.reads])
        # All reductions must be over the same columns, and the result must have those or one.
        own = [shape[axis] for axis in axes]
        rows = [self._call.shape(each.operands[0]) for each in kernel.reductions]
        columns = {tuple(each[axis] for axis in axes) for each in rows}
        if not (isinstance(kernel, ElementWise) and set(own) == {1}):
            columns.add(tuple(own))
        shape = tuple(rows[0][axis] if axis in axes else n for axis, n in enumerate(shape))
        if len(columns) > 1 or 0 in shape:
            raise _RowsDoNotFitError
        work = _merged(shape, axes, [self._follow(each, shape) for each in kernel.reads])
        if len(work.axes) > 1 or not work.tiled(kernel).holds_rows:
            raise _RowsDoNotFitError
        return work

    def _follow(self, access: Access, shape: Shape) -> Place:
        """Where an access finds the elements of work with this shape."""
        call = self._call
        slot, region = self._place(access.node)
        for view in reversed(access.views):
            region = _broadcast(region, call.shape(view.operands[0]))
            try:
                region = call.view(view, region)
            except ValueError:  # The shapes were checked, so only the strides can be in the way.
                packed, ndim = self._temporary(region.shape, region.dtype), len(region.shape)
                work = _merged(region.shape, tuple(range(ndim)), [Place(slot, region)])
                self._element_wise(self.program.packings[region.dtype.itemsize, ndim], work, packed)
                slot, region = packed.slot, call.view(view, packed.region)
        return Place(slot, _broadcast(region, shape))

    # Each kind of kernel

    def _element_wise(self, kernel: Fusing, work: _Work, out: Place) -> None:
        tiling = work.tiled(kernel)
        is_reduced = math.prod(out.region.shape) < math.prod(work.shape)
        length = 1 if is_reduced else work.shape[tiling.order[0]]
        out = out.shaped(work.shape_with(tiling, length))
        self._launch(kernel, work, tiling, out=out, out_length=length)

    def _reduce(self, kernel: Fusing, work: _Work, node: Node) -> None:
        """One axis, or the parts of one, at a time."""
        tiling = work.tiled(kernel)
        shape = work.shape_with(tiling, tiling.parts)
        if all(shape[axis] == 1 for axis in work.axes):
            self._launch(kernel, work, tiling, out=self._place(node).shaped(shape))
        else:
            self._launch(kernel, work, tiling, out=(out := self._temporary(shape, node.dtype)))
            self._reduce(self.program.joiners[node], _merged(shape, work.axes, [out]), node)

    def _scan(self, kernel: Fusing, work: _Work, node: Node) -> None:
        tiling, carries = work.tiled(kernel), None
        if tiling.parts > 1:
            opener, joiner = self.program.openers[node], self.program.joiners[node]
            carries = self._temporary(work.shape_with(tiling, tiling.parts), node.dtype)
            self._launch(opener, work, tiling, out=carries)
            sums = _Work(carries.region.shape, work.axes, [carries])
            self._launch(joiner, sums, sums.tiled(joiner, in_parts=False), out=carries)
        self._launch(
            kernel, work, tiling, out=self._place(node).shaped(work.shape), carries=carries
        )

    def _top(self, kernel: Fusing, work: _Work, node: Node, labels: Place | None) -> None:
        # Each stage takes k rounds, so the second is the last unless it is very long.
        in_parts = labels is None or work.shape[work.axes[0]] > FEW_ELEMENTS
        tiling, program = work.tiled(kernel, in_parts), self.program
        shape = work.shape_with(tiling, tiling.parts * node.detail)
        is_last = tiling.parts == 1

        def result(wanted: Node | None, dtype: Dtype) -> Place:
            if is_last and wanted is not None:
                return self._place(wanted).shaped(shape)
            return self._temporary(shape, dtype)

        out = result(node, node.dtype) if node in program.used or not is_last else None
        places = result(program.places.get(node), INT64)
        flags = {
            "k": node.detail,
            "has_labels": labels is not None,
            "gives_values": out is not None,
        }
        self._launch(kernel, work, tiling, out=out, places=places, labels=labels, **flags)
        if out is not None and not is_last:
            self._top(program.joiners[node], _Work(shape, work.axes, [out]), node, places)

    def _bincount(self, kernel: Fusing, work: _Work, node: Node) -> None:
        counts = self._place(node)
        self._element_wise(self.program.openers[node], _Work((node.detail,), (0,), []), counts)
        if 0 not in work.shape:
            everywhere = counts.shaped(work.shape, (0,) * len(work.shape))
            self._launch(kernel, work, work.tiled(kernel), out=everywhere)

    def _launch(self, kernel: Fusing, work: _Work, tiling: Tiling, **named: Any) -> None:
        """`named` has the further arrays and sizes, by the names that the kernel gives them."""
        order, lanes, seats, across, parts, part_length, _ = tiling
        named |= zip(kernel.reads.values(), work.reads, strict=True)
        length, rows, *extents = [work.shape[axis] for axis in order] + [1] * kernel.ndim
        blocks = -(-rows // seats)
        sizes = dict.fromkeys(kernel.sizes, 0) | named
        sizes |= {"length": length, "rows": rows, "part_length": part_length, "seats": seats}
        sizes |= {"lane_bits": lanes.bit_length() - 1, "across": across}
        sizes["blocks_x"], sizes["blocks_y"] = (blocks, parts) if across else (parts, blocks)
        sizes |= {f"extent{axis}": extent for axis, extent in enumerate(extents, 2)}
        pointers: list[tuple[int, int] | None] = []
        for name in kernel.pointers:
            if (place := named.get(name)) is None or not place.region.nbytes:
                pointers.append(None)
                continue
            steps, size = place.region.steps(), place.region.dtype.itemsize
            sizes |= {f"{name}_{at}": steps[axis] // size for at, axis in enumerate(order)}
            pointers.append((place.slot, place.region.address))
        group = (
            (1, 1) if isinstance(kernel, Serial) else (seats, lanes) if across else (lanes, seats)
        )
        groups, values = blocks * parts * math.prod(extents), [int(sizes[n]) for n in kernel.sizes]
        name = self.program.names[kernel]
        self.launches.append(Launch(name, group, groups, pointers, kernel.numbers, values))
