"""Writes the parts that all fused kernels are made of. Every extent and stride is an argument.

A kernel walks along one axis of its arrays, the COLUMNS, and the other axes number the ROWS. A
work-group has a few rows, one in each of its SEATS. If the rows are long, it has only one PART of
them, and other groups have the rest.

On a GPU, a TEAM of work-items shares each seat. It takes the row a TILE at a time, in which each
MEMBER has a few TURNS. A member first loads the elements of all its turns, so that many loads are
under way at once, and then computes. This is a team of four, with two turns each:

    column   0 1 2 3 4 5 6 7 | 8 9 ...
    member   0 1 2 3 0 1 2 3 | 0 1
    turn     0 0 0 0 1 1 1 1 | 0 0
             first tile      | second tile

The generated code has these variables throughout:

    row, seat       the group's first row, and the offset of this work-item's row from that
    live            whether that row exists
    team, member    the size of the team, a power of two, and this work-item's index in it
    begin, count    the first column of the group's part, and its number of columns
    done            the columns of the part that come before this tile
    t, turns        the turn, and the number of this work-item's turns that are within the part
    across          whether neighbouring rows lie closer in memory than neighbouring columns
    me, gap         the work-item's index in its group, and how far off the next member's is
    a0, a0_0, a0_1  an array, and its strides in elements: of the columns, the seats, and so on

Views never reach the code. The schedule folds them into the strides.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from . import scalars
from .nodes import VIEWS, ArrayNode
from .numbers import Number
from .refusals import refusal
from .scalars import Dtype, stored_type, value_type

GROUP = 256
"""The most work-items in a group."""
BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
_MOST_PARAMETERS = 240  # Intel's GPUs take 2 KiB of arguments.

C_FUNCTIONS = {
    "take_index": """/* Returns position % extent, and leaves position / extent. */
uint take_index(uint *position, uint extent) {
    uint whole = *position;
    if (extent == 1) return 0;
    *position = 0;
    if (whole >= extent) *position = whole / extent;
    return whole - *position * extent;
}""",
    "count_up": """/* Adds to a 64-bit count by halves, as not every device has such atomics. */
void count_up(volatile global uint *halves, uint more) {
    if (atomic_add(halves, more) + more < more) atomic_inc(halves + 1);
}""",
}

# The groups are numbered in one dimension, and those that follow each other are neighbours in
# memory. The last part takes all the columns that are left.
_FIND_ROWS_AND_PART = """uint block = get_group_id(0);
uint block_x = take_index(&block, blocks_x), block_y = take_index(&block, blocks_y);
long part = across ? block_y : block_x, row = (long)(across ? block_x : block_y) * seats;
long begin = part * part_length;
int count = part == (across ? blocks_y : blocks_x) - 1 ? length - begin : part_length;"""
_COMMON_SIZES = {
    **dict.fromkeys(("length", "rows"), "long"),
    **dict.fromkeys(("part_length", "team_bits", "seats", "across"), "int"),
    **dict.fromkeys(("blocks_x", "blocks_y"), "uint"),
}


class Access(NamedTuple):
    """A node, as seen through views."""

    node: ArrayNode
    views: tuple[ArrayNode, ...]
    """The last view is the first that is applied to the node."""


class KernelWriter:
    """Collects the parameters and the code of one kernel, which a subclass writes when it is made.

    The methods write for a GPU, and `CpuKernel` overrides those that differ. A `_write_` method
    adds lines, a context manager wraps the lines that are added inside it, and a method that
    returns a string gives C for its caller to place.
    """

    # The CPU driver runs these kernels too, in its GPU shapes. Where Intel's CPU compiler makes one
    # vector of a long kernel's work-items, it may count turns past the end. This keeps them apart.
    ATTRIBUTES = "#ifdef cl_intel_vec_len_hint\n__attribute__((vec_type_hint(float16)))\n#endif\n"
    # The first dimension of a group follows memory: along a row, or else `across` the rows.
    FIND_SEAT = """int x = get_local_id(0), y = get_local_id(1), me = y * get_local_size(0) + x;
int team = 1 << team_bits, member = across ? y : x, seat = across ? x : y, gap = across ? seats : 1;
bool live = row + seat < rows;"""

    def __init__(self, ndim: int, turns: int, passes_constants: bool) -> None:
        """With `passes_constants`, constant numbers are parameters too, and not literals."""
        self.ndim = max(ndim, 1)
        self.turns = turns
        self._passes_constants = passes_constants
        # The parameters are the pointers, then the numbers, and then the sizes.
        self.pointers: dict[str, Dtype] = {}
        self.numbers: list[ArrayNode] = []
        self.sizes = _COMMON_SIZES.copy()
        """The C type of each, by its name."""
        self.reads: dict[Access, str] = {}
        """What the kernel loads from memory, with the name of each pointer."""
        self.inlined: dict[ArrayNode, str] = {}
        """The reductions that it computes on the way, with the variable that holds each."""
        self.c_functions: dict[str, str] = {}
        """The functions that were written for this kernel, by name."""

        self._head = [_FIND_ROWS_AND_PART, self.FIND_SEAT]
        self._body: list[str] = []
        self._variable_count = 0
        self._cell_set = 0
        """Which of two sets of local memory `_write_team_combination` used last."""
        # The tile that is being written.
        self._first_column = "member"
        self._is_one_element = False
        self._values: dict[Access, str] = {}
        """What has been computed for it, so that nothing is computed twice."""
        # What must go before the loop over turns that is being written.
        self._declarations: list[str] = []
        self._loads: dict[str, str] = {}
        """The variables to load, with the pointer of each."""
        for axis in range(2, ndim):
            extent = self._size(f"extent{axis}", "uint")
            self._head.append(f"long index{axis} = take_index(&block, {extent});")

    def source(self, name: str) -> str:
        parameters = [f"global {stored_type(dtype)} *{p}" for p, dtype in self.pointers.items()]
        parameters += (f"ulong number{at}" for at in range(len(self.numbers)))
        parameters += (f"{c_type} {size}" for size, c_type in self.sizes.items())
        lines = [f"{self.ATTRIBUTES}kernel void {name}({', '.join(parameters)}) {{"]
        depth = 1
        for line in "\n".join((*self._head, *self._body, "}\n")).split("\n"):
            depth -= line.startswith("}")
            lines.append("    " * depth + line)
            depth += line.endswith("{")
        return "\n".join(lines)

    # Lines and variables

    def _write(self, *lines: str) -> None:
        self._body.append("\n".join(lines))

    @contextmanager
    def _block(self, head: str = "") -> Iterator[None]:
        self._write(f"{head} {{".lstrip())
        yield
        self._write("}")

    def _new_name(self) -> str:
        self._variable_count += 1
        return f"v{self._variable_count}"

    def _define(self, c_type: str, value: str) -> str:
        """Write a new variable with this value, and return its name."""
        name = self._new_name()
        self._write(f"{c_type} {name} = {value};")
        return name

    def _local_array(self, c_type: str, name: str, length: int) -> str:
        """Declare an array in local memory, unless that has been done, and return its name."""
        if (declaration := f"local {c_type} {name}[{length}];") not in self._head:
            self._head.append(declaration)
        return name

    # Parameters. Each of these adds one if it is new, and returns the C that stands for it.

    def _size(self, name: str, c_type: str = "int") -> str:
        self.sizes[name] = c_type
        self._check_parameter_count()
        return name

    def _pointer(self, name: str, dtype: Dtype) -> str:
        """The kernel begins by moving the pointer on to its group's first row."""
        if name not in self.pointers:
            self.pointers[name] = dtype
            strides = [self._size(f"{name}_{axis}", "long") for axis in range(max(self.ndim, 2))]
            indices = "row", *(f"index{axis}" for axis in range(2, self.ndim))
            terms = map("{} * {}".format, indices, strides[1:])
            self._head.append(f"{name} += {' + '.join(terms)};")
        return name

    def _number_bits(self, node: ArrayNode) -> str:
        if not (isinstance(node.detail, Number) or self._passes_constants):
            return f"{scalars.bits_of(node.detail, node.dtype):#x}ul"
        if node not in self.numbers:
            self.numbers.append(node)
            self._check_parameter_count()
        return f"number{self.numbers.index(node)}"

    def _check_parameter_count(self) -> None:
        if len(self.pointers) + len(self.numbers) + len(self.sizes) > _MOST_PARAMETERS:
            raise refusal(
                "so many arrays, views and numbers in one kernel",
                f"it has room for {_MOST_PARAMETERS} pointers, strides and numbers, "
                "so split the function",
            )

    # Memory

    def _element(self, pointer: str, dtype: Dtype, column: str) -> str:
        """An array's element in this work-item's row."""
        return f"{self._pointer(pointer, dtype)}[seat * {pointer}_1 + ({column}) * {pointer}_0]"

    def _first_element(self, pointer: str, dtype: Dtype) -> str:
        """The element of an array that this work-item's first turn takes."""
        return self._element(pointer, dtype, f"begin + {self._first_column}")

    def _move_tile(self, pointer: str, dtype: Dtype, values: str, is_load: bool) -> str:
        """Code that loads the elements of all turns into `values`, or stores them from there."""
        start = f"global {stored_type(dtype)} *at = &{self._first_element(pointer, dtype)};"
        move = f"{values} = t < turns ? *at : 0" if is_load else f"if (t < turns) *at = {values}"
        loop = f"{self._for_turns()} {{ {move}; at += team * {pointer}_0; }}"
        return f"{{\n{start}\n{loop}\n}}"

    def _write_store(self, pointer: str, dtype: Dtype, values: str) -> None:
        self._write(
            self._move_tile(pointer, dtype, scalars.to_stored(dtype, values), is_load=False)
        )

    # Seats, tiles and turns

    @contextmanager
    def _each_seat(self) -> Iterator[None]:
        """The code inside is for one row. On a GPU, that is all that a work-item has."""
        yield

    @contextmanager
    def _each_tile(self) -> Iterator[None]:
        with self._block(f"for (int done = 0; done < count; done += {self.turns} * team)"):
            self._start_tile()
            self._values = {}
            yield

    def _start_tile(self, count: str = "count") -> None:
        """Define `turns` for a part of `count` columns. It may be more than a tile has."""
        self._write(f"int turns = live ? ({count} - done - member + team - 1) >> team_bits : 0;")
        self._first_column = "done + member"
        self._is_one_element = False

    def _start_element(self, column: str, condition: str = "live") -> None:
        """In place of a tile, start a single turn at this column of the part."""
        self._write(f"int turns = {condition};")
        self._first_column = column
        self._is_one_element = True
        self._values = {}

    def _turn_count(self) -> int:
        return 1 if self._is_one_element else self.turns

    def _for_turns(self) -> str:
        """The head of a loop over the turns. The code in it must leave out those past `turns`."""
        return f"#pragma unroll\nfor (int t = 0; t < {self._turn_count()}; t++)"

    @contextmanager
    def _each_turn(self) -> Iterator[None]:
        """A loop over the turns, in which `_value` may be used.

        Only at its end is it known what the loop loads, so the loads are put before it then.
        """
        start = len(self._body)
        self._declarations, self._loads = [], {}
        with self._block(self._for_turns()):
            yield
        self._body[start:] = *self._declarations, *self._with_loads(self._body[start:])

    def _with_loads(self, loop: list[str]) -> list[str]:
        loads = [
            self._move_tile(pointer, self.pointers[pointer], variable, is_load=True)
            for variable, pointer in self._loads.items()
        ]
        return loads + loop

    # Values. A variable "per turn" is an array, and stands in the code as `v1[t]`.

    def _declare_per_turn(self, c_type: str) -> str:
        name = self._new_name()
        self._declarations.append(f"{c_type} {name}[{self._turn_count()}];")
        return f"{name}[t]"

    def _define_per_turn(self, c_type: str, value: str) -> str:
        variable = self._declare_per_turn(c_type)
        self._write(f"{variable} = {value};")
        return variable

    def _value(self, node: ArrayNode, views: tuple[ArrayNode, ...] = ()) -> str:
        """Write what computes this turn's element of a node, and return the C for that element.

        Views are handed down through element-wise work, until they reach what lies in memory.
        """
        if node.kind in VIEWS:
            return self._value(node.operands[0], (*views, node))
        if not views and node in self.inlined:
            return self.inlined[node]
        if node.kind == "number":
            return f"({scalars.from_bits(node.dtype, self._number_bits(node))})"
        if (access := Access(node, views)) not in self._values:
            if node.kind == "map":
                operands = [self._value(operand, views) for operand in node.operands]
                value = self._mapped(node, operands)
            else:
                value = scalars.from_stored(node.dtype, self._load(access))
            self._values[access] = self._define_per_turn(value_type(node.dtype), value)
        return self._values[access]

    def _mapped(self, node: ArrayNode, operands: list[str]) -> str:
        """The C for an element-wise node. On a CPU, this may first start a new loop over turns."""
        return scalars.rounded(node.dtype, node.detail.format(*operands))

    def _load(self, access: Access) -> str:
        dtype = access.node.dtype
        pointer = self._pointer(self.reads.setdefault(access, f"a{len(self.reads)}"), dtype)
        variable = self._declare_per_turn(stored_type(dtype))
        self._loads[variable] = pointer
        return variable

    # Within a team

    def _write_team_combination(self, variables: dict[str, str], statement: str) -> None:
        """Combine the members' variables in a tree, and give every member the results.

        `variables` maps their names to their C types. `statement` merges into them the values of
        another member, which stand in it as {0}, {1} and so on.
        """
        # Some members may still be reading the cells of the previous tree.
        self._cell_set ^= 1
        cells = {
            name: self._local_array(c_type, f"{c_type}_cells{self._cell_set}{at}", GROUP)
            for at, (name, c_type) in enumerate(variables.items())
        }
        publish = " ".join(f"{cell}[me] = {name};" for name, cell in cells.items())
        self._write(publish)
        with self._block("for (int reach = team >> 1; reach; reach >>= 1)"):
            self._write(BARRIER)
            with self._block("if (member < reach)"):
                others = [
                    self._define(variables[name], f"{cell}[me + reach * gap]")
                    for name, cell in cells.items()
                ]
                self._write(statement.format(*others), publish)
        self._write(BARRIER)
        self._write(
            " ".join(f"{name} = {cell}[me - member * gap];" for name, cell in cells.items())
        )
