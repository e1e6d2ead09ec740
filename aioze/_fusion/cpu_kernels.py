"""Writes each kind of fused kernel for a CPU, by overriding parts of the kernels for a GPU.

A group is one work-item, which takes its seats one after another. A tile is long, and each
operation on it is a plain loop over its turns, which the compiler turns into vector code.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from . import scalars
from .gpu_kernels import Bincount, ElementWise, FusedKernel, Reduction, Scan, Top
from .nodes import VIEWS, ArrayNode, nodes_under
from .plain import MOST_K
from .scalars import Dtype, stored_type, value_type

_MOST_LINES_TO_REPEAT = 24
"""A loop of up to this many lines is written a second time, for arrays that are contiguous."""

# These are functions so that each is compiled once. To make vector code, the compiler must see that
# the elements are neighbours or all the same one, and must know the distance of a pair.
_LOAD = """__attribute__((noinline))
void {name}(private {T} *restrict own, global {T} *at, long stride, int turns) {{
    if (stride == 1) for (int t = 0; t < turns; t++) own[t] = at[t];
    else if (stride == 0) for (int t = 0; t < turns; t++) own[t] = at[0];
    else for (int t = 0; t < turns; t++) own[t] = at[t * stride];
}}"""
_STORE = """__attribute__((noinline))
void {name}(private {T} *restrict own, global {T} *at, long stride, int turns) {{
    if (stride == 1) for (int t = 0; t < turns; t++) at[t] = own[t];
    else for (int t = 0; t < turns; t++) at[t * stride] = own[t];
}}"""
_REDUCE_PAIRWISE = """__attribute__((noinline))
{T} {name}(private {T} *terms, int turns) {{
    #pragma unroll
    for (int reach = {half_a_tile}; reach; reach /= 2)
        for (int t = 0, pairs = min(turns - reach, reach); t < pairs; t++) {{
            {T} a = terms[t], b = terms[t + reach];
            terms[t] = {combined};
        }}
    return terms[0];
}}"""


class CpuKernel(FusedKernel):
    """Comes before a kind of kernel among the bases, and replaces the parts that are a GPU's."""

    ATTRIBUTES = "__attribute__((reqd_work_group_size(1, 1, 1))) "
    FIND_SEAT = "const int me = 0, member = 0, team = 1, live = 1;"
    TURNS = 1024
    INLINING_TURNS = 4096
    MOST_WORK = 1 << 16
    """Each operation has a tile on the thread's stack, and this limit makes them all fit."""
    _is_tile_across = False
    _has_branched = False

    def _count_operations(self, computed_kinds: set[str]) -> int:
        """Count a node once for each view of it, since each has tiles of its own."""

        @cache
        def count(root: ArrayNode) -> int:
            nodes = nodes_under([root], through=computed_kinds)
            return len(nodes) + sum(count(x.operands[0]) for x in nodes if x.kind in VIEWS)

        return count(self.operand)

    @contextmanager
    def _each_seat(self) -> Iterator[None]:
        with self._block("for (int seat = 0; seat < seats && row + seat < rows; seat++)"):
            yield

    def _start_tile(self, count: str = "count") -> None:
        self._write(f"int turns = min({count} - done, {self.turns});")
        self._first_column = "done"
        self._is_one_element = False

    @contextmanager
    def _tile_across_seats(self) -> Iterator[None]:
        """In the code inside, a tile is the column `done` of all seats, and a turn is one seat."""
        self._write("const int seat = 0, turns = min((long)seats, rows - row);")
        self._first_column = "done"
        self._is_tile_across = True
        yield
        self._is_tile_across = False

    def _for_turns(self) -> str:
        return "for (int t = 0; t < turns; t++)"

    def _mapped(self, node: ArrayNode, operands: list[str]) -> str:
        """Start a new loop before a call that follows a branch, so that it reads from a tile.

        Intel's CPU compiler can crash on a loop in which a call to its math library takes an
        operand straight from where two branches meet.
        """
        dtypes = [each.dtype for each in (node, *node.operands)]
        if self._has_branched and scalars.may_call(node.detail, dtypes):
            self._write("}", f"{self._for_turns()} {{")
            self._has_branched = False
        value = super()._mapped(node, operands)
        self._has_branched |= scalars.may_branch(value)
        return value

    def _turn_stride(self, pointer: str) -> str:
        return f"{pointer}_1" if self._is_tile_across else f"{pointer}_0"

    def _move_tile(self, pointer: str, dtype: Dtype, values: str, is_load: bool) -> str:
        c_type = stored_type(dtype)
        name = f"load_{c_type}s" if is_load else f"store_{c_type}s"
        self.c_functions[name] = (_LOAD if is_load else _STORE).format(name=name, T=c_type)
        tile, first = values.removesuffix("[t]"), self._first_element(pointer, dtype)
        return f"{name}({tile}, &{first}, {self._turn_stride(pointer)}, turns);"

    def _write_store(self, pointer: str, dtype: Dtype, values: str) -> None:
        # The function that stores takes an array of the stored type.
        if scalars.is_narrow_float(dtype) or not values.endswith("[t]"):
            with self._each_turn():
                values = self._define_per_turn(stored_type(dtype), scalars.to_stored(dtype, values))
        self._write(self._move_tile(pointer, dtype, values, is_load=False))

    def _with_loads(self, loop: list[str]) -> list[str]:
        """Give a short loop a second version, which reads contiguous arrays where they lie."""
        general = super()._with_loads(loop)
        if not self._loads or self._is_one_element or len(loop) > _MOST_LINES_TO_REPEAT:
            return general
        direct = "\n".join(loop)
        for variable, pointer in self._loads.items():
            first = self._first_element(pointer, self.pointers[pointer])
            direct = direct.replace(variable, f"(&{first})[t]")
        contiguous = " && ".join(f"{self._turn_stride(p)} == 1" for p in self._loads.values())
        return [f"if ({contiguous}) {{", direct, "} else {", *general, "}"]

    def _reduce_turns(self, node: ArrayNode) -> str:
        c_type = value_type(node.dtype)
        with self._each_turn():
            terms = self._define_per_turn(c_type, self._value(node.operands[0]))
        name = f"{node.detail}_of_{node.dtype.name}s"
        self.c_functions[name] = _REDUCE_PAIRWISE.format(
            name=name,
            T=c_type,
            combined=scalars.combine(node.detail, node.dtype, "a", "b"),
            half_a_tile=self.INLINING_TURNS // 2,
        )
        return f"{name}({terms.removesuffix('[t]')}, turns)"

    def _write_team_combination(self, variables: dict[str, str], statement: str) -> None:
        """A team of one has nothing to combine."""


class CpuElementWise(CpuKernel, ElementWise):
    pass


class CpuBincount(CpuKernel, Bincount):
    COUNT_LOCALLY = "bins[bin]++"


class CpuReduction(CpuKernel, Reduction):
    """If memory runs `across` the rows, it keeps a total for each seat and adds whole columns."""

    def _write_group(self) -> None:
        node, c_type = self.target, value_type(self.target.dtype)
        with self._block("if (across)"), self._tile_across_seats():
            self._write(f"{c_type} totals[{self.turns}], lost[{self.turns}];")
            identity = scalars.identity(node.detail, node.dtype)
            self._write(f"{self._for_turns()} totals[t] = {identity}, lost[t] = 0;")
            with self._block("for (int done = 0; done < count; done++)"), self._each_turn():
                value = self._value(self.operand)
                self._write(f"{c_type} total = totals[t];")
                self._write_accumulation(value, "lost[t]")
                self._write("totals[t] = total;")
            self._first_column = "part - begin"  # The store adds `begin`, and `out` has the parts.
            self._write_store("out", node.dtype, "totals[t]")
        with self._block("else"):
            super()._write_group()


class CpuScan(CpuKernel, Scan):
    """If memory runs `across` the rows, it keeps a sum for each seat and adds whole columns."""

    def _write_group(self) -> None:
        dtype = self.target.dtype
        if self.inlines:
            super()._write_group()
            return
        with self._block("if (across)"), self._tile_across_seats():
            self._write(f"{value_type(dtype)} sums[{self.turns}];")
            earlier_parts = f"(&{self._element('carries', dtype, 'part - 1')})[t * carries_1]"
            self._write(f"{self._for_turns()} sums[t] = part ? {earlier_parts} : 0;")
            with self._block("for (int done = 0; done < count; done++)"):
                with self._each_turn():
                    self._write(f"sums[t] = {self._sum('sums[t]', self._value(self.operand))};")
                self._write_store("out", dtype, "sums[t]")
        with self._block("else"):
            super()._write_group()

    def _write_tile_scan(self, sums: str) -> None:
        self._write(f"{self._for_turns()} {sums} = carry = {self._sum('carry', sums)};")


class CpuTop(CpuKernel, Top):
    """Keeps the best keys so far in order, and skips a tile whose peak is no better than those."""

    def _write_row(self) -> None:
        c_type, lowest = scalars.sort_key_type(self.operand.dtype)
        wants_one = self.target.detail == 1
        k, room = ("1", 1) if wants_one else (self._size("k"), MOST_K)
        self._write(f"{c_type} best[{room}];", f"int best_at[{room}], kept = 0;")
        with self._each_tile():
            self._write(f"{c_type} peak = {lowest};")
            with self._each_turn():
                key = self._define_per_turn(c_type, self._key())
                self._write(f"peak = {key} > peak ? {key} : peak;")
            self._write(f"if (kept == {k} && peak <= best[{k} - 1]) continue;")
            if wants_one:
                self._write_search_for_peak(key)
            else:
                self._write_insertion(key)
        with self._block(f"for (int rank = 0; rank < {k}; rank++)"):
            self._write_result("best_at[rank]", f"part * {k} + rank", "live")

    def _write_search_for_peak(self, key: str) -> None:
        """Find the peak's first turn as a minimum, as a loop with no exit becomes vector code."""
        self._write("int first = turns;")
        with self._block(self._for_turns()):
            self._write(f"int at = {key} == peak ? t : INT_MAX;")
            self._write("first = at < first ? at : first;")
        self._write("best[0] = peak, best_at[0] = done + first, kept = 1;")

    def _write_insertion(self, key: str) -> None:
        """Sort each key of the tile that belongs among the best into its place."""
        with self._block(f"{self._for_turns()} if (kept < k || {key} > best[k - 1])"):
            self._write("int rank = kept < k ? kept++ : k - 1;")
            with self._block(f"for (; rank && {key} > best[rank - 1]; rank--)"):
                self._write("best[rank] = best[rank - 1], best_at[rank] = best_at[rank - 1];")
            self._write(f"best[rank] = {key}, best_at[rank] = done + t;")
