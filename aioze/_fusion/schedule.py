"""The launches of a program for given shapes and strides: all but addresses and numbers."""

from __future__ import annotations

import struct
from typing import NamedTuple

from .._memory.region import Region, Shape
from .._native._binding import lib
from .generator import ELEMENTS_EACH, GROUP, Access, Kernel
from .nodes import Call, Node, rows_and_length
from .planner import Plan, Program

_LONG_ROW, _MANY_ROWS = 16384, 4096
_COLUMNS_EACH = 4
_ROWS_SIDE_BY_SIDE = 32
_CPU_GROUP = 16


class Place(NamedTuple):
    slot: int
    """The slots are the inputs, then the results, then the temporaries."""
    region: Region
    """Its address counts from the slot's."""


class Launch(NamedTuple):
    name: str
    group: int
    groups: int
    words: list[int]
    """The kernel's arguments."""
    layout: bytes
    """Their kinds and sizes, as the dispatcher reads those."""
    pointers: list[tuple[int, int]]
    """The index of a word, and the slot whose address is added to it."""
    numbers: list[tuple[int, Node]]
    """The index of a word, and the number whose bits go there."""


def _broadcast(region: Region, shape: Shape) -> Region:
    own = [
        stride if extent > 1 else 0
        for extent, stride in zip(region.shape, region.steps(), strict=True)
    ]
    return region.derive(
        region.address, shape, (*[0] * (len(shape) - len(own)), *own), region.dtype
    )


def _merged(extents: list[int], strides: list[list[int]]) -> tuple[list[int], list[list[int]]]:
    """As few axes as all accesses allow, since each costs a division; then axes of one element."""
    axes: list[tuple[int, list[int]]] = []
    for axis, extent in enumerate(extents):
        steps = [each[axis] for each in strides]
        if extent > 1 and axes and axes[-1][1] == [extent * step for step in steps]:
            axes[-1] = axes[-1][0] * extent, steps
        elif extent > 1:
            axes.append((extent, steps))
    axes += [(1, [0] * len(strides))] * (len(extents) - len(axes))
    return [n for n, _ in axes], [[steps[at] for _, steps in axes] for at in range(len(strides))]


def _power_of_two(at_least: int, most: int) -> int:
    return min(most, 1 << max(at_least - 1, 0).bit_length())


class Schedule:
    def __init__(self, program: Program, call: Call, inputs: list[Region], on_cpu: bool) -> None:
        """The inputs give their layouts. It raises what NumPy would for shapes that do not fit."""
        self._program, self._call, self._on_cpu = program, call, on_cpu
        trace = program.trace
        self.shapes = call.shapes
        self.results = [(call.shape(each), each.dtype) for each in trace.results]
        self.launches: list[Launch] = []
        self.temporaries: list[int] = []
        """The bytes of each."""
        self._places = {
            node: Place(slot, Region(0, region.shape, region.strides, node.dtype))
            for slot, (node, region) in enumerate(zip(trace.inputs, inputs, strict=True))
        }
        plan = program.for_long_rows if self._has_long_rows() else program.for_short_rows
        for slot, node in enumerate(plan.results, len(inputs)):
            self._places[node] = Place(slot, Region(0, call.shape(node), None, node.dtype))
        self._first_temporary = len(inputs) + len(plan.results)
        self._run(plan)
        del self._call, self._places

    def _has_long_rows(self) -> bool:
        for kernel in self._program.for_short_rows.kernels:
            rows = rows_and_length(self._call.shape(kernel.loops[0]), kernel.axes)[0]
            if (
                rows < _MANY_ROWS
                and kernel.target.kind != "bincount"
                and self._longest(kernel) > _LONG_ROW
            ):
                return True
        return False

    def _longest(self, kernel: Kernel) -> int:
        return max(rows_and_length(self._call.shape(each), kernel.axes)[1] for each in kernel.loops)

    def _run(self, plan: Plan) -> None:
        for kernel in plan.kernels:
            for node in kernel.written:
                if node not in self._places:
                    self._places[node] = self._temporary(
                        Region(0, self._call.shape(node), None, node.dtype)
                    )
            if self._places[kernel.target].region.nbytes:
                shapes = [self._loop_shape(kernel, each) for each in kernel.loops]
                places = [self._follow(each, shapes[each.loop]) for each in kernel.accesses]
                self._launch(kernel, shapes, places)

    def _temporary(self, like: Region) -> Place:
        self.temporaries.append(like.nbytes)
        slot = self._first_temporary + len(self.temporaries) - 1
        return Place(slot, Region(0, like.shape, None, like.dtype))

    def _loop_shape(self, kernel: Kernel, shaped: Node) -> Shape:
        rows, own = self._call.shape(kernel.loops[0]), self._call.shape(shaped)
        return tuple((own if axis in kernel.axes else rows)[axis] for axis in range(kernel.ndim))

    def _follow(self, access: Access, shape: Shape) -> Place:
        """Where an access finds the elements of a loop with this shape."""
        call, node = self._call, access.node
        if node.kind == "position":
            return Place(-1, _broadcast(Region(0, call.shape(node), None, node.dtype), shape))
        slot, region = self._places[node]
        for view in reversed(access.views):
            region = _broadcast(region, call.shape(view.operands[0]))
            try:
                region = call.view(view, region)
            except ValueError:  # The shapes were checked, so only the strides can be in the way.
                packed = self._temporary(region)
                kernel = self._program.packings[region.dtype.itemsize, len(region.shape)]
                self._launch(kernel, [region.shape], [Place(slot, region), packed])
                slot, region = packed.slot, call.view(view, packed.region)
        return Place(slot, _broadcast(region, shape))

    def _launch(self, kernel: Kernel, shapes: list[Shape], places: list[Place]) -> None:
        rows, length = rows_and_length(shapes[0], kernel.axes)
        values = {"rows": rows} | _indexing(kernel, shapes, places)
        slots = {f"a{at}": each.slot for at, each in enumerate(places) if each.region.nbytes}
        values |= {
            f"a{at}": each.region.address if each.region.nbytes else 0
            for at, each in enumerate(places)
        }
        if "counts" in kernel.parameters:
            slots["counts"], values["counts"] = self._places[kernel.target].slot, 0
        if kernel.is_element_wise:
            values["dense"] = all(each.region.contiguous for each in places)
            group = _power_of_two(-(-rows // ELEMENTS_EACH), GROUP)
            groups = -(-rows // (group * ELEMENTS_EACH))
        else:
            parts = 1 if kernel.parted is None else self._call.parts(kernel.parted)
            lanes, seats, across = self._share_rows(kernel, rows, parts, places)
            values |= {"lane_bits": lanes.bit_length() - 1, "across": across}
            values |= {"parts": parts, "part_length": length // parts}
            group, groups = lanes * seats, -(-rows // seats) * parts
        names = {name: at for at, name in enumerate(kernel.parameters)}
        pointers = [(names[name], slot) for name, slot in slots.items() if name in names]
        numbers = [(names[f"number{at}"], node) for at, node in enumerate(kernel.numbers)]
        values |= {f"number{at}": 0 for at in range(len(numbers))}
        words = [values[name] % (1 << 64) for name in names]  # Some are negative.
        self.launches.append(
            Launch(
                self._program.names[kernel],
                group,
                groups,
                words,
                _layout(kernel),
                pointers,
                numbers,
            )
        )

    def _share_rows(
        self, kernel: Kernel, rows: int, parts: int, places: list[Place]
    ) -> tuple[int, int, bool]:
        """The lanes of a row, the rows of a group, and whether neighbours take different rows."""
        if self._on_cpu:  # A core is fastest when it walks along a row alone.
            return 1, _power_of_two(rows, _CPU_GROUP), False
        # Neighbouring work-items should read neighbouring elements.
        region = next(
            (each.region for each in places if each.slot >= 0), places[0].region if places else None
        )
        steps = [] if region is None else list(zip(region.shape, region.steps(), strict=True))
        moving = [
            (abs(step), axis) for axis, (extent, step) in enumerate(steps) if extent > 1 and step
        ]
        across = bool(moving) and min(moving)[1] not in kernel.axes
        most = GROUP // _power_of_two(rows, _ROWS_SIDE_BY_SIDE) if across else GROUP
        lanes = _power_of_two(self._longest(kernel) // (parts * _COLUMNS_EACH), most)
        return lanes, _power_of_two(rows, GROUP // lanes), across


def _indexing(kernel: Kernel, shapes: list[Shape], places: list[Place]) -> dict[str, int]:
    """The extents, and the strides in elements, by the names that the kernel gives them."""
    values: dict[str, int] = {}

    def merge(shape: Shape, axes: list[int], accesses: list[int], extent: str, index: str) -> None:
        regions = [places[at].region for at in accesses]
        strides = [[each.steps()[axis] // each.dtype.itemsize for axis in axes] for each in regions]
        extents, strides = _merged([shape[axis] for axis in axes], strides)
        values.update({f"{extent}{axis}": n for axis, n in enumerate(extents)})
        for at, steps in zip(accesses, strides, strict=True):
            values.update({f"a{at}_{index}{axis}": step for axis, step in enumerate(steps)})

    others = [axis for axis in range(kernel.ndim) if axis not in kernel.axes]
    merge(shapes[0], others, list(range(len(places))), "row_extent", "r")
    for loop, shape in enumerate(shapes):
        inside = [at for at, access in enumerate(kernel.accesses) if access.loop == loop]
        merge(shape, list(kernel.axes), inside, f"loop{loop}_extent", "c")
        values[f"length{loop}"] = rows_and_length(shape, kernel.axes)[1]
    return values


def _layout(kernel: Kernel) -> bytes:
    words = [False, len(kernel.parameters)]  # It does not print.
    for kind in kernel.parameters.values():
        words += lib.AIOZE_ARGUMENT_POINTER if "*" in kind else lib.AIOZE_ARGUMENT_VALUE, 8
    return struct.pack(f"={len(words)}I", *words)
