"""The parts that all generated kernels are made of. Every extent and stride is an argument.

A kernel walks along one axis of its arrays, the COLUMNS, and the other axes number the ROWS. A
group has a few rows in its SEATS, or the same PART of each. The work-items that share a row are
its LANES. They take it a TILE at a time, in which each lane has a few TURNS: it first asks for the
elements of all of them, so that many loads are under way at once, and then computes.

Views never reach the code. They are in the strides of each ACCESS to memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from . import scalars
from .nodes import VIEWS, Node
from .numbers import Number
from .refusals import refusal
from .scalars import Dtype, value_type

GROUP = 256
"""The most work-items in a group."""
BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
_MOST_PARAMETERS = 240  # Intel's GPUs take 2 KiB of arguments.

HELPERS = {
    "take_index": """/* Takes the index of the innermost axis off a position. */
uint take_index(uint *position, uint extent) {
    uint whole = *position;
    if (extent == 1) return 0;
    *position = 0;
    if (whole >= extent) *position = whole / extent;
    return whole - *position * extent;
}""",
    "count_up": """/* Not every device has atomics of 64 bits. */
void count_up(volatile global uint *halves, uint more) {
    if (atomic_add(halves, more) + more < more) atomic_inc(halves + 1);
}""",
}

_PLACE = """uint block = get_group_id(0);
uint block_x = take_index(&block, blocks_x), block_y = take_index(&block, blocks_y);
long part = across ? block_y : block_x, row = (long)(across ? block_x : block_y) * seats;
long begin = part * part_length;
int count = part == (across ? blocks_y : blocks_x) - 1 ? length - begin : part_length;"""
_PLACE_PARAMETERS = {
    **dict.fromkeys(("length", "rows"), "long "),
    **dict.fromkeys(("part_length", "lane_bits", "seats", "across"), "int "),
    **dict.fromkeys(("blocks_x", "blocks_y"), "uint "),
}


class Access(NamedTuple):
    node: Node
    views: tuple[Node, ...]
    """From the outermost in."""


class Kernel:
    """A subclass writes the code, in its constructor. These parts are for a GPU."""

    # The CPU driver runs these kernels too, in its GPU shapes. Where Intel's CPU compiler makes one
    # vector of a long kernel's work-items, it may count turns past the end. This keeps them apart.
    ATTRIBUTES = "#ifdef cl_intel_vec_len_hint\n__attribute__((vec_type_hint(float16)))\n#endif\n"
    # The first dimension of a group follows memory: along a row, or else `across` the rows.
    LANES = """int x = get_local_id(0), y = get_local_id(1), me = y * get_local_size(0) + x;
int lanes = 1 << lane_bits, lane = across ? y : x, seat = across ? x : y, gap = across ? seats : 1;
bool live = row + seat < rows;"""

    def __init__(self, ndim: int, turns: int, passes_constants: bool) -> None:
        """If it `passes_constants`, those are arguments, as they may differ in the next trace."""
        self.ndim, self.turns, self._passes_constants = max(ndim, 1), turns, passes_constants
        self.reads: dict[Access, str] = {}
        """With the name of each."""
        self.pointers: dict[str, Dtype] = {}
        self.numbers: list[Node] = []
        self.sizes = _PLACE_PARAMETERS.copy()
        """The parameters that follow the pointers and the numbers, with their types."""
        self.reductions: dict[Node, str] = {}
        """Those that it computes on the way, from rows that are one tile long."""
        self.helpers: dict[str, str] = {}
        """Functions that were written for it, by name."""
        self._head = [_PLACE, self.LANES]
        self._lines: list[str] = []
        self._declarations: list[str] = []
        self._loads: dict[str, str] = {}
        """What the present loop reads: each turn's variable, and its array."""
        self._values: dict[Access, str] = {}
        self._names = self._side = 0
        self._first, self._is_tile = "lane", True
        """The column of the first turn, and whether more turns follow."""
        for axis in range(2, ndim):
            extent = self._size(f"extent{axis}", "uint ")
            self._head.append(f"long index{axis} = take_index(&block, {extent});")

    def source(self, name: str) -> str:
        parameters = [f"global {scalars.stored_type(t)} *{n}" for n, t in self.pointers.items()]
        parameters += (f"ulong number{at}" for at in range(len(self.numbers)))
        parameters += (kind + size for size, kind in self.sizes.items())
        lines, depth = [f"{self.ATTRIBUTES}kernel void {name}({', '.join(parameters)}) {{"], 1
        for line in "\n".join((*self._head, *self._lines, "}\n")).split("\n"):
            depth -= line.startswith("}")
            lines.append("    " * depth + line)
            depth += line.endswith("{")
        return "\n".join(lines)

    # Names

    def _add(self, code: str) -> None:
        self._lines.append(code)

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._add(f"{head} {{".lstrip())
        yield
        self._add("}")

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def _define(self, kind: str, value: str) -> str:
        self._add(f"{kind} {(name := self._name())} = {value};")
        return name

    def _local(self, kind: str, name: str, count: int) -> str:
        if (declaration := f"local {kind} {name}[{count}];") not in self._head:
            self._head.append(declaration)
        return name

    def _size(self, name: str, kind: str = "int ") -> str:
        self.sizes[name] = kind
        self._check_parameters()
        return name

    def _check_parameters(self) -> None:
        if len(self.pointers) + len(self.numbers) + len(self.sizes) > _MOST_PARAMETERS:
            raise refusal("so many arrays, views and numbers in one kernel", "split the function")

    # Memory. An array's stride 0 is that of the columns, and its stride 1 that of the seats.

    def _array(self, name: str, dtype: Dtype) -> str:
        """Makes it a parameter, and moves it to the group's first row."""
        if name not in self.pointers:
            self.pointers[name] = dtype
            strides = [self._size(f"{name}_{axis}", "long ") for axis in range(max(self.ndim, 2))]
            indices = "row", *(f"index{axis}" for axis in range(2, self.ndim))
            terms = map("{} * {}".format, indices, strides[1:])
            self._head.append(f"{name} += {' + '.join(terms)};")
        return name

    def _element(self, name: str, dtype: Dtype, column: str) -> str:
        return f"{self._array(name, dtype)}[seat * {name}_1 + ({column}) * {name}_0]"

    def _each(self, statement: str) -> str:
        return f"#pragma unroll\nfor (int t = 0; t < {self._turns_now()}; t++) {statement}"

    def _turns_now(self) -> int:
        return self.turns if self._is_tile else 1

    def _move(self, name: str, dtype: Dtype, own: str, is_load: bool) -> str:
        """Code that loads the elements of all turns into `own`, or stores them from there."""
        start = self._element(name, dtype, f"begin + {self._first}")
        step = f"{own} = t < turns ? *at : 0" if is_load else f"if (t < turns) *at = {own}"
        pointer = f"global {scalars.stored_type(dtype)} *at = &{start};"
        return "\n".join(("{", pointer, self._each(f"{{ {step}; at += lanes * {name}_0; }}"), "}"))

    def _store(self, name: str, dtype: Dtype, values: str) -> None:
        self._add(self._move(name, dtype, scalars.to_store(dtype, values), False))

    # Tiles

    @contextmanager
    def _seats(self) -> Iterator[None]:
        """The code inside is for one row."""
        yield

    def _start_tile(self, count: str = "count") -> None:
        """Turn t has the column done + lane + t * lanes, and counts if t is below `turns`."""
        self._add(f"int turns = live ? ({count} - done - lane + lanes - 1) >> lane_bits : 0;")
        self._first, self._is_tile = "done + lane", True

    @contextmanager
    def _tiles(self) -> Iterator[None]:
        with self._block(f"for (int done = 0; done < count; done += {self.turns} * lanes)"):
            self._start_tile()
            self._values = {}
            yield

    def _start_element(self, column: str, condition: str = "live") -> None:
        """In place of a tile, one turn at this column of the part."""
        self._add(f"int turns = {condition};")
        self._first, self._is_tile, self._values = column, False, {}

    @contextmanager
    def _turns(self) -> Iterator[None]:
        """The loop in which `_value` can be used. Its loads go before it."""
        at, self._declarations, self._loads = len(self._lines), [], {}
        with self._block(self._each("").rstrip()):
            yield
        self._lines[at:] = *self._declarations, *self._with_loads(self._lines[at:])

    def _with_loads(self, loop: list[str]) -> list[str]:
        loads = self._loads.items()
        return [*(self._move(name, self.pointers[name], own, True) for own, name in loads), *loop]

    def _declare(self, kind: str) -> str:
        self._declarations.append(f"{kind} {(name := self._name())}[{self._turns_now()}];")
        return f"{name}[t]"

    def _for_each_turn(self, kind: str, value: str) -> str:
        self._add(f"{(own := self._declare(kind))} = {value};")
        return own

    def _value(self, node: Node, views: tuple[Node, ...] = ()) -> str:
        if node.kind in VIEWS:
            return self._value(node.operands[0], (*views, node))
        if not views and node in self.reductions:
            return self.reductions[node]
        if node.kind == "number":
            return f"({scalars.from_bits(node.dtype, self._bits(node))})"
        if (access := Access(node, views)) not in self._values:
            if node.kind == "map":
                operands = [self._value(each, views) for each in node.operands]
                value = scalars.rounded(node.dtype, node.detail.format(*operands))
            else:
                value = scalars.loaded(node.dtype, self._load(access))
            self._values[access] = self._for_each_turn(value_type(node.dtype), value)
        return self._values[access]

    def _load(self, access: Access) -> str:
        dtype, name = access.node.dtype, self.reads.setdefault(access, f"a{len(self.reads)}")
        self._loads[own := self._declare(scalars.stored_type(dtype))] = self._array(name, dtype)
        return own

    def _bits(self, node: Node) -> str:
        if not (isinstance(node.detail, Number) or self._passes_constants):
            return f"{scalars.bits_of(node.detail, node.dtype):#x}ul"
        if node not in self.numbers:
            self.numbers.append(node)
            self._check_parameters()
        return f"number{self.numbers.index(node)}"

    # Between the lanes of a row

    def _agree(self, variables: dict[str, str], combine: str) -> None:
        """Combines all lanes' variables in a tree, and gives each lane the results.

        `variables` has their types. In `combine`, another lane's are {0}, {1} and so on.
        """
        self._side ^= 1  # Some lanes may still be reading the cells of the tree before.
        cells = {
            name: self._local(kind, f"{kind}_cells{self._side}{at}", GROUP)
            for at, (name, kind) in enumerate(variables.items())
        }
        publish = " ".join(f"{cell}[me] = {name};" for name, cell in cells.items())
        self._add(publish)
        with self._block("for (int reach = lanes >> 1; reach; reach >>= 1)"):
            self._add(BARRIER)
            with self._block("if (lane < reach)"):
                others = [
                    self._define(variables[name], f"{cell}[me + reach * gap]")
                    for name, cell in cells.items()
                ]
                self._add(f"{combine.format(*others)}\n{publish}")
        self._add(BARRIER)
        self._add(" ".join(f"{name} = {cell}[me - lane * gap];" for name, cell in cells.items()))
