"""The kernels for a CPU. A group is one work-item, and its seats take turns.

A tile is long, and each step on it is a plain loop, which the compiler turns into vector code.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from . import scalars
from .generator import Bincount, ElementWise, Fusing, Reduction, Scan, Top
from .nodes import VIEWS, Node, nodes_under
from .plain import MOST_K
from .scalars import Dtype, value_type

_SHORT_LOOP = 24
# These are functions so that each is compiled once. To make vector code, the compiler must see that
# the elements are neighbours or all the same one, and must know the distance of a pair.
_MOVES = {
    "load": """__attribute__((noinline))
void load_{0}s(private {0} *restrict own, global {0} *at, long stride, int turns) {{
    if (stride == 1) for (int t = 0; t < turns; t++) own[t] = at[t];
    else if (stride == 0) for (int t = 0; t < turns; t++) own[t] = at[0];
    else for (int t = 0; t < turns; t++) own[t] = at[t * stride];
}}""",
    "store": """__attribute__((noinline))
void store_{0}s(private {0} *restrict own, global {0} *at, long stride, int turns) {{
    if (stride == 1) for (int t = 0; t < turns; t++) at[t] = own[t];
    else for (int t = 0; t < turns; t++) at[t * stride] = own[t];
}}""",
}
_FOLD = """__attribute__((noinline))
{0} {1}(private {0} *terms, int turns) {{
    #pragma unroll
    for (int reach = {3}; reach; reach /= 2)
        for (int t = 0, pairs = min(turns - reach, reach); t < pairs; t++) {{
            {0} a = terms[t], b = terms[t + reach];
            terms[t] = {2};
        }}
    return terms[0];
}}"""


class Serial(Fusing):
    """Takes the place of a GPU's parts in each kind of kernel."""

    ATTRIBUTES = "__attribute__((reqd_work_group_size(1, 1, 1))) "
    LANES = "const int me = 0, lane = 0, lanes = 1, live = 1;"
    TURNS, ROW_TURNS, MOST_WORK = 1024, 4096, 1 << 16
    _is_sideways = False
    """Whether a tile lies across the rows."""

    def _operations(self, computed: set[str]) -> int:
        """Each has a tile on the thread's stack, and each view computes its operand anew."""

        @cache
        def count(root: Node) -> int:
            nodes = nodes_under([root], through=computed)
            return len(nodes) + sum(count(x.operands[0]) for x in nodes if x.kind in VIEWS)

        return count(self.operand)

    @contextmanager
    def _seats(self) -> Iterator[None]:
        with self._block("for (int seat = 0; seat < seats && row + seat < rows; seat++)"):
            yield

    def _start_tile(self, count: str = "count") -> None:
        self._add(f"int turns = min({count} - done, {self.turns});")
        self._first, self._is_tile = "done", True

    @contextmanager
    def _columns(self) -> Iterator[None]:
        """In place of seats and tiles: each column in turn, with a tile of all the seats."""
        self._add("const int seat = 0, turns = min((long)seats, rows - row);")
        self._first, self._is_tile, self._is_sideways, self._values = "done", True, True, {}
        yield
        self._is_sideways = False

    def _each(self, statement: str) -> str:
        return f"for (int t = 0; t < turns; t++) {statement}"

    def _stride(self, name: str) -> str:
        return f"{name}_{int(self._is_sideways)}"

    def _move(self, name: str, dtype: Dtype, own: str, is_load: bool) -> str:
        kind, direction = scalars.stored_type(dtype), "load" if is_load else "store"
        self.helpers[function := f"{direction}_{kind}s"] = _MOVES[direction].format(kind)
        start = self._element(name, dtype, f"begin + {self._first}")
        return f"{function}({own.removesuffix('[t]')}, &{start}, {self._stride(name)}, turns);"

    def _store(self, name: str, dtype: Dtype, values: str) -> None:
        if scalars.is_narrow_float(dtype) or not values.endswith("[t]"):
            with self._turns():
                kind = scalars.stored_type(dtype)
                values = self._for_each_turn(kind, scalars.to_store(dtype, values))
        self._add(self._move(name, dtype, values, False))

    def _with_loads(self, loop: list[str]) -> list[str]:
        """Where all elements are neighbours, a short loop reads them where they lie."""
        if not self._loads or not self._is_tile or len(loop) > _SHORT_LOOP:
            return super()._with_loads(loop)
        direct = "\n".join(loop)
        for own, name in self._loads.items():
            start = self._element(name, self.pointers[name], f"begin + {self._first}")
            direct = direct.replace(own, f"(&{start})[t]")
        dense = " && ".join(f"{self._stride(name)} == 1" for name in self._loads.values())
        return [f"if ({dense}) {{", direct, "} else {", *super()._with_loads(loop), "}"]

    def _tile_total(self, node: Node) -> str:
        kind = value_type(node.dtype)
        with self._turns():
            terms = self._for_each_turn(kind, self._value(node.operands[0])).removesuffix("[t]")
        combined = scalars.combination(node.detail, node.dtype).format("a", "b")
        function = f"{node.detail}_of_{node.dtype.name}s"
        self.helpers[function] = _FOLD.format(kind, function, combined, self.ROW_TURNS // 2)
        return f"{function}({terms}, turns)"

    def _agree(self, variables: dict[str, str], combine: str) -> None:
        """There is no other lane."""


class SerialElementWise(Serial, ElementWise):
    pass


class SerialBincount(Serial, Bincount):
    COUNT = "{}[bin]++"


class SerialReduction(Serial, Reduction):
    def _write_group(self) -> None:
        node, kind = self.target, value_type(self.target.dtype)
        with self._block("if (across)"), self._columns():
            self._add(f"{kind} totals[{self.turns}], lost[{self.turns}];")
            identity = scalars.identity(node.detail, node.dtype)
            self._add(self._each(f"totals[t] = {identity}, lost[t] = 0;"))
            with self._block("for (int done = 0; done < count; done++)"), self._turns():
                self._add(f"{kind} total = totals[t];")
                self._accumulate(node, "total", self._value(self.operand), "lost[t]")
                self._add("totals[t] = total;")
            self._first = "part - begin"
            self._store("out", node.dtype, "totals[t]")
        with self._block("else"):
            super()._write_group()


class SerialScan(Serial, Scan):
    def _write_group(self) -> None:
        dtype = self.target.dtype
        if self.inlines:
            super()._write_group()
            return
        with self._block("if (across)"), self._columns():
            self._add(f"{value_type(dtype)} sums[{self.turns}];")
            carried = f"(&{self._element('carries', dtype, 'part - 1')})[t * carries_1]"
            self._add(self._each(f"sums[t] = part ? {carried} : 0;"))
            with self._block("for (int done = 0; done < count; done++)"):
                with self._turns():
                    self._add(f"sums[t] = {self._sum('sums[t]', self._value(self.operand))};")
                self._store("out", dtype, "sums[t]")
        with self._block("else"):
            super()._write_group()

    def _scan_tile(self, sums: str) -> None:
        self._add(self._each(f"{sums} = carry = {self._sum('carry', sums)};"))


class SerialTop(Serial, Top):
    """It keeps the best so far in order, and passes over a tile that has nothing better."""

    def _write(self) -> None:
        kind, lowest = scalars.key_type(self.operand.dtype)
        k, room = ("1", 1) if self.target.detail == 1 else (self._size("k"), MOST_K)
        self._add(f"{kind} best[{room}];\nint best_at[{room}], kept = 0;")
        with self._tiles():
            self._add(f"{kind} peak = {lowest};")
            with self._turns():
                key = self._for_each_turn(kind, self._key())
                self._add(f"peak = {key} > peak ? {key} : peak;")
            self._add(f"if (kept == {k} && peak <= best[{k} - 1]) continue;")
            if room == 1:
                self._add("int first = turns;")
                with self._block(self._each("").rstrip()):
                    self._add(f"int at = {key} == peak ? t : INT_MAX;")
                    self._add("first = at < first ? at : first;")
                self._add("best[0] = peak, best_at[0] = done + first, kept = 1;")
            else:
                with self._block(self._each(f"if (kept < k || {key} > best[k - 1])")):
                    self._add("int rank = kept < k ? kept++ : k - 1;")
                    with self._block(f"for (; rank && {key} > best[rank - 1]; rank--)"):
                        self._add("best[rank] = best[rank - 1], best_at[rank] = best_at[rank - 1];")
                    self._add(f"best[rank] = {key}, best_at[rank] = done + t;")
        with self._block(f"for (int rank = 0; rank < {k}; rank++)"):
            self._give("best_at[rank]", f"part * {k} + rank", "live")
