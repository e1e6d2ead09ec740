"""Writes one kernel in OpenCL C. It takes every extent and stride as an argument.

A kernel divides the axes of its arrays in two. The `axes` make a ROW, and the others number the
rows. A few work-items, the LANES, share a row, or a PART of a long one. A LOOP takes them along it.
Views never reach the code: they are in the strides of each ACCESS to memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from . import scalars
from .nodes import VIEWS, Node
from .numbers import Number
from .refusals import refusal
from .scalars import value_type

GROUP = 256
"""The most work-items in a group."""
ELEMENTS_EACH = 4
"""How many elements a work-item of an element-wise kernel computes."""
_LOCAL_BINS = 4096
_MOST_PARAMETERS = 240  # Intel's GPUs take 2 KiB of arguments.

HELPERS = {
    "take_index": """/* Takes the index of the innermost axis off a position. */
long take_index(long *position, long extent) {
    if (extent == 1) return 0;
    long whole = *position;
    *position = (whole | extent) >> 32 ? whole / extent : (long)((uint)whole / (uint)extent);
    return whole - *position * extent;
}""",
    "count_up": """/* Not every device has atomics of 64 bits. */
void count_up(volatile global uint *halves, uint more) {
    if (atomic_add(halves, more) + more < more) atomic_inc(halves + 1);
}""",
}

_PLACE = """uint me = get_local_id(0), lanes = 1u << lane_bits;
uint seats = get_local_size(0) >> lane_bits;
uint gap = across ? seats : 1, lane = across ? me / seats : me & (lanes - 1);
long block = get_group_id(0), part = take_index(&block, parts);
long row = block * seats + (across ? me & (seats - 1) : me >> lane_bits);
bool live = row < rows;"""
_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"


class Access(NamedTuple):
    node: Node
    """An array in memory, or a `position`, whose offsets are its values."""
    views: tuple[Node, ...]
    """From the outermost in."""
    loop: int


class Kernel:
    """One of the `write_` methods gives it its code."""

    def __init__(self, target: Node, ndim: int, axes: tuple[int, ...], inlines: bool) -> None:
        """If it `inlines`, it computes the reductions along its axes itself. Else it reads them."""
        self.target, self.ndim, self.axes, self._inlines = target, ndim, axes, inlines
        self.loops: list[Node] = []
        """For each, a node that has its extents along the axes. The first also has the rows'."""
        self.accesses: list[Access] = []
        self.numbers: list[Node] = []
        self.written: list[Node] = []
        self.parameters = {"rows": "long "}
        """Each name, with its type. All are eight bytes long."""
        self.is_element_wise = False
        self.parted: Node | None = None
        """The node that decides into how many parts a row is cut."""
        self.passes_constants = False
        self._locals: list[str] = []
        self._lines: list[str] = []
        self._values: dict[tuple[Node, tuple[Node, ...]], str] = {}
        self._reductions: dict[Node, str] = {}
        self._is_dense = False
        self._names = self._depth = self._loop = 0

    def source(self) -> str:
        """All that follows the kernel's name."""
        parameters = ", ".join(kind + name for name, kind in self.parameters.items())
        body = "".join(f"    {line}\n" for line in (*self._locals, *self._lines))
        return f"({parameters}) {{\n{body}}}\n"

    # Pieces of code

    def _add(self, code: str) -> None:
        self._lines += ("    " * self._depth + line for line in code.split("\n"))

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._add(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._add("}")

    def _define(self, kind: str, value: str) -> str:
        self._names += 1
        self._add(f"{kind} v{self._names} = {value};")
        return f"v{self._names}"

    def _parameter(self, name: str, kind: str = "long ") -> str:
        self.parameters[name] = kind
        if len(self.parameters) > _MOST_PARAMETERS:
            raise refusal("so many arrays, views and numbers in one kernel", "split the function")
        return name

    def _unravel(self, position: str, index: str, extent: str, count: int) -> None:
        if count:
            self._add(f"long {index}0 = {position};")
        for axis in range(count - 1, 0, -1):
            self._add(
                f"long {index}{axis} = take_index(&{index}0, {self._parameter(f'{extent}{axis}')});"
            )

    def _start_rows(self, shaped: Node) -> None:
        self.loops.append(shaped)
        self.parameters |= dict.fromkeys(("lane_bits", "across", "parts", "part_length"), "long ")
        self._locals.append(f"local ulong cells[{GROUP}];")
        self._add(_PLACE)
        self._unravel("row", "r", "row_extent", self.ndim - len(self.axes))

    def _cut_into_parts(self, node: Node) -> None:
        self.parted = node
        last = f"part == parts - 1 ? {self._length(self.loops[0])}"
        self._add(f"long begin = part * part_length, end = {last} : begin + part_length;")

    def _length(self, shaped: Node) -> str:
        if shaped not in self.loops:
            self.loops.append(shaped)
        return self._parameter(f"length{self.loops.index(shaped)}")

    def _enter(self, shaped: Node, column: str = "column") -> None:
        """The code that follows is for one element of the row."""
        self._length(shaped)
        self._loop, self._values = self.loops.index(shaped), {}
        self._unravel(column, "c", f"loop{self._loop}_extent", len(self.axes))

    @contextmanager
    def _along(self, shaped: Node, begin: str = "0", end: str = "") -> Iterator[None]:
        last = end or self._length(shaped)
        with self._block(
            f"for (long column = {begin} + lane; live && column < {last}; column += lanes)"
        ):
            self._enter(shaped)
            yield

    def _element(self, node: Node, views: tuple[Node, ...] = ()) -> str:
        access = Access(node, views, self._loop)
        if access not in self.accesses:
            self.accesses.append(access)
        name = f"a{self.accesses.index(access)}"
        indices = [f"r{axis}" for axis in range(self.ndim - len(self.axes))]
        indices += (f"c{axis}" for axis in range(len(self.axes)))
        if node.kind != "position":
            self._parameter(name, f"global {scalars.stored_type(node.dtype)} *")
        offset = " + ".join(f"{at} * {self._parameter(f'{name}_{at}')}" for at in indices) or "0"
        offset = "row" if self._is_dense else offset
        return offset if node.kind == "position" else f"{name}[{offset}]"

    def _store(self, node: Node, value: str) -> None:
        self.written.append(node)
        self._add(f"{self._element(node)} = {scalars.to_store(node.dtype, value)};")

    def _value(self, node: Node, views: tuple[Node, ...] = ()) -> str:
        if node.kind in VIEWS:
            return self._value(node.operands[0], (*views, node))
        if not views and node in self._reductions:
            return self._reductions[node]
        if (node, views) not in self._values:
            if node.kind == "map":
                operands = [self._value(each, views) for each in node.operands]
                value = scalars.rounded(node.dtype, node.detail.format(*operands))
            elif node.kind == "number":
                value = scalars.from_bits(node.dtype, self._bits(node))
            else:
                value = scalars.loaded(node.dtype, self._element(node, views))
            self._values[node, views] = self._define(value_type(node.dtype), value)
        return self._values[node, views]

    def _bits(self, node: Node) -> str:
        if not (isinstance(node.detail, Number) or self.passes_constants):
            return f"{scalars.bits_of(node.detail, node.dtype):#x}ul"
        if node not in self.numbers:
            self.numbers.append(node)
        return self._parameter(f"number{self.numbers.index(node)}", "ulong ")

    def _reduce(self, reduction: str, operand: Node, begin: str = "0", end: str = "") -> str:
        """Every lane gets the result. The order of the additions depends on the shape alone."""
        dtype, kind = operand.dtype, value_type(operand.dtype)
        combine = scalars.combination(reduction, dtype).format
        total = self._define(kind, scalars.identity(reduction, dtype))
        lost = self._define(kind, "0") if reduction == "sum" and scalars.is_float(dtype) else None
        with self._along(operand, begin, end):
            value = self._value(operand)
            if lost is None:
                self._add(f"{total} = {combine(total, value)};")
            else:  # Kahan's summation
                self._add(f"{kind} term = {value} - {lost}, next = {total} + term;")
                self._add(
                    f"{lost} = isfinite(next) ? (next - {total}) - term : 0;\n{total} = next;"
                )
        cells = self._define(f"local {kind} *", f"(local {kind} *)cells")
        with self._block("for (uint reach = lanes >> 1; reach; reach >>= 1)"):
            self._add(f"{cells}[me] = {total};\n{_BARRIER}")
            self._add(f"{kind} other = {cells}[me ^ (reach * gap)];\n{_BARRIER}")
            # Both lanes combine in the same order, so that they agree on the sign of a zero.
            upper, lower = combine("other", total), combine(total, "other")
            self._add(f"{total} = lane & reach ? ({upper}) : ({lower});")
        return total

    def _compute_reductions(self, root: Node) -> None:
        for node in reductions_under(root) if self._inlines else ():
            if (node.ndim, node.axes) == (self.ndim, self.axes) and node not in self._reductions:
                self._compute_reductions(node.operands[0])
                self._reductions[node] = self._reduce(node.detail, node.operands[0])

    # Whole kernels

    def write_element_wise(self, root: Node) -> None:
        self.is_element_wise = True
        self.loops.append(self.target)
        first = f"get_group_id(0) * get_local_size(0) * {ELEMENTS_EACH} + get_local_id(0)"
        more, step = f"turn < {ELEMENTS_EACH}", "turn++, row += get_local_size(0)"
        turns = f"for (long turn = 0, row = {first}; {more}; {step})"
        # Where all arrays lie side by side, a compiler that knows so reads many elements at once.
        for is_dense, head in (True, f"if ({self._parameter('dense')})"), (False, "else"):
            with self._block(head), self._block(turns), self._block("if (row < rows)"):
                self._values, self._is_dense = {}, is_dense
                self._unravel("row", "r", "row_extent", 0 if self._is_dense else self.ndim)
                self._store(self.target, self._value(root))

    def write_rows(self, root: Node) -> None:
        """Reductions of a row, and then element-wise work that uses them."""
        self._start_rows(self.target)
        self._compute_reductions(root)
        with self._along(self.target):
            self._store(self.target, self._value(root))

    def write_reduction(self, operand: Node) -> None:
        """A result for each part of a row."""
        self._start_rows(operand)
        self._cut_into_parts(self.target)
        total = self._reduce(self.target.detail, operand, "begin", "end")
        with self._block("if (live && lane == 0)"):
            self._enter(self.target, "part")
            self._store(self.target, total)

    def write_scan(self, sums: Node | None) -> None:
        """`sums` has the sum of each part, if rows are cut."""
        operand, kind = self.target.operands[0], value_type(self.target.dtype)
        add = scalars.combination("sum", self.target.dtype).format
        self._start_rows(operand)
        self._compute_reductions(operand)
        self._cut_into_parts(sums or self.target)
        carry = self._define(kind, "0") if sums is None else self._reduce("sum", sums, "0", "part")
        self._add(f"local {kind} *sums = (local {kind} *)cells;")
        with self._block("for (long column = begin + lane; column - lane < end; column += lanes)"):
            self._add(f"{kind} sum = 0;\nbool inside = live && column < end;")
            self._enter(operand)
            with self._block("if (inside)"):
                self._add(f"sum = {self._value(operand)};")
            with self._block("for (uint reach = 1; reach < lanes; reach <<= 1)"):
                self._add(f"sums[me] = sum;\n{_BARRIER}")
                self._add(f"if (lane >= reach) sum = {add('sums[me - reach * gap]', 'sum')};")
                self._add(_BARRIER)
            self._add(f"sum = {add(carry, 'sum')};")
            with self._block("if (inside)"):
                self._store(self.target, "sum")
            self._add(f"sums[me] = sum;\n{_BARRIER}")
            self._add(f"{carry} = sums[me + (lanes - 1 - lane) * gap];\n{_BARRIER}")

    def write_top(self, operand: Node, places: Node, labels: Node | None) -> None:
        """Each lane offers its best value, and the lane that wins looks for its next best.

        `labels` has the indices to give, where those are not the columns themselves.
        """
        kind, k = value_type(operand.dtype), self.target.detail

        def precedes(x: str, x_at: str, y: str, y_at: str) -> str:
            above = f"{x} > {y} || ({x} != {x} && {y} == {y})"
            return f"({above} || (({x} == {y} || {x} != {x}) && {x_at} < {y_at}))"

        self._start_rows(operand)
        self._locals.append(f"local long columns[{GROUP}];")
        self._compute_reductions(operand)
        self._cut_into_parts(self.target)
        self._add(f"local {kind} *offers = (local {kind} *)cells;")
        self._add(f"{kind} mine = 0, best = 0;\nlong mine_at = -1, best_at = -1;")
        with self._block(f"for (long rank = 0; rank < {k}; rank++)"):
            with self._block("if (mine_at == best_at)"):
                self._add("mine_at = -1;")
                with self._along(operand, "begin", "end"):
                    value = self._value(operand)
                    is_left = f"(rank == 0 || {precedes('best', 'best_at', value, 'column')})"
                    is_better = f"(mine_at < 0 || {precedes(value, 'column', 'mine', 'mine_at')})"
                    self._add(f"if ({is_better} && {is_left}) mine = {value}, mine_at = column;")
            self._add("best = mine, best_at = mine_at;")
            with self._block("for (uint reach = lanes >> 1; reach; reach >>= 1)"):
                self._add(f"offers[me] = best, columns[me] = best_at;\n{_BARRIER}")
                self._add(f"{kind} other = offers[me ^ (reach * gap)];")
                self._add(f"long other_at = columns[me ^ (reach * gap)];\n{_BARRIER}")
                wins = f"best_at < 0 || {precedes('other', 'other_at', 'best', 'best_at')}"
                self._add(f"if (other_at >= 0 && ({wins})) best = other, best_at = other_at;")
            with self._block("if (live && lane == 0)"):
                self._add("long label = best_at;")
                if labels is not None:
                    with self._block("if (label >= 0)"):
                        self._enter(operand, "best_at")
                        self._add(f"label = {self._value(labels)};")
                self._enter(self.target, f"part * {k} + rank")
                self._store(self.target, "best")
                self._store(places, "label")

    def write_bincount(self, parted: Node) -> None:
        """It adds to counts that are zero. A group counts in local memory first, if that fits."""
        operand, length = self.target.operands[0], self.target.detail
        counts = self._parameter("counts", "global uint *")
        each_bin = f"for (uint bin = me; bin < {length}; bin += lanes)"
        self.written.append(self.target)
        self._start_rows(operand)
        self._cut_into_parts(parted)
        if is_local := 0 < length <= _LOCAL_BINS:
            self._locals.append(f"local uint bins[{length}];")
            self._add(f"{each_bin} bins[bin] = 0;\n{_BARRIER}")
        with self._along(operand, "begin", "end"):
            self._add(f"ulong bin = (ulong)(long){self._value(operand)};")
            count = "atomic_inc(bins + bin)" if is_local else f"count_up({counts} + 2 * bin, 1)"
            self._add(f"if (bin < {length}ul) {count};")
        if is_local:
            self._add(
                f"{_BARRIER}\n{each_bin} if (bins[bin]) count_up({counts} + 2 * bin, bins[bin]);"
            )


def reductions_under(root: Node) -> list[Node]:
    """Those that only element-wise work separates from the root."""
    found, seen, ahead = [], {root}, [root]
    while ahead:
        node = ahead.pop()
        if node.kind == "reduce":
            found.append(node)
        elif node.kind == "map":
            fresh = [each for each in dict.fromkeys(node.operands) if each not in seen]
            seen.update(fresh)
            ahead += fresh
    return found
