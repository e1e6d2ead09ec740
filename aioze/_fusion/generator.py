"""Writes each kind of kernel in OpenCL C. `kernel.py` explains the words."""

from __future__ import annotations

from . import scalars
from .kernel import BARRIER, GROUP, Kernel
from .nodes import VIEWS, Node, nodes_under
from .scalars import value_type
from .tracer import INT64

_LOCAL_BINS = 4096


def reductions_under(root: Node) -> list[Node]:
    """Those of its own rank that only element-wise work separates from the root."""
    nodes = nodes_under([root], through={"map"})
    return [each for each in nodes if each.kind == "reduce" and each.ndim == root.ndim]


class Fusing(Kernel):
    """It computes the elements of `operand` where it needs them, and walks along `axes`."""

    TURNS, ROW_TURNS = 8, 16
    """The second is for a kernel that computes reductions on the way."""
    MOST_WORK = 400
    """Operations times turns. Beyond that, builds get slow and a GPU runs out of registers."""

    def __init__(
        self,
        target: Node,
        operand: Node,
        axes: tuple[int, ...],
        inlines: bool,
        passes_constants: bool,
    ) -> None:
        """If it `inlines`, it computes the reductions along its axes too. Else it reads them."""
        self.target, self.operand, self.axes = target, operand, axes
        self.inlines = inlines and any(each.axes == axes for each in reductions_under(operand))
        work = self._operations({"map", *["reduce"] * self.inlines})
        turns = self.ROW_TURNS if self.inlines else self.TURNS
        while turns > 1 and turns * work > self.MOST_WORK:
            turns //= 2
        super().__init__(operand.ndim, turns, passes_constants)
        self._write_group()

    def _operations(self, computed: set[str]) -> int:
        """How many a turn has, if it computes the nodes of these kinds and reads the others."""
        return len(nodes_under([self.operand], through=computed | VIEWS))

    def _write_group(self) -> None:
        with self._seats():
            if self.inlines:
                self._add("const int done = 0;")
                self._start_tile()
                self._compute_reductions(self.operand)
            self._write()

    def _write(self) -> None:
        raise NotImplementedError

    def _compute_reductions(self, root: Node) -> None:
        for node in reductions_under(root):
            if node.axes == self.axes and node not in self.reductions:
                self._compute_reductions(node.operands[0])
                total = self._define(value_type(node.dtype), self._tile_total(node))
                self._join_lanes(node, total)
                self.reductions[node] = total

    def _tile_total(self, node: Node) -> str:
        """A lane's own reduction of its turns, in pairs."""
        kind, identity = value_type(node.dtype), scalars.identity(node.detail, node.dtype)
        with self._turns():
            value = self._value(node.operands[0])
            term = self._for_each_turn(kind, f"t < turns ? {value} : {identity}")
        combine = scalars.combination(node.detail, node.dtype).format
        terms = [term.replace("[t]", f"[{turn}]") for turn in range(self.turns)]
        while len(terms) > 1:
            terms = [self._define(kind, both) for both in map(combine, terms[::2], terms[1::2])]
        return terms[0]

    def _accumulate(self, node: Node, total: str, value: str, lost: str) -> None:
        """A sum of floats keeps what rounding has `lost` for the next term, as Kahan's does."""
        if node.detail == "sum" and scalars.is_float(node.dtype):
            self._add(f"{value_type(node.dtype)} term = {value} - {lost}, next = {total} + term;")
            self._add(f"{lost} = next - next == 0 ? (next - {total}) - term : 0;\n{total} = next;")
        else:
            combine = scalars.combination(node.detail, node.dtype).format
            self._add(f"{total} = {combine(total, value)};")

    def _join_lanes(self, node: Node, total: str) -> None:
        combined = scalars.combination(node.detail, node.dtype).format(total, "{0}")
        self._agree({total: value_type(node.dtype)}, f"{total} = {combined};")


class ElementWise(Fusing):
    """After reductions, the result may have one column, or all of them."""

    def _write(self) -> None:
        with self._block("") if self.reductions else self._tiles():
            with self._turns():
                value = self._value(self.operand)
            with self._block(""):
                if self.reductions:
                    self._start_tile(self._size("out_length"))
                self._store("out", self.target.dtype, value)


class Reduction(Fusing):
    """A result for each part of a row. The order of the additions depends on the layout alone."""

    TURNS = 16

    def _write(self) -> None:
        node, kind = self.target, value_type(self.target.dtype)
        self._add(f"{kind} total = {scalars.identity(node.detail, node.dtype)}, lost = 0;")
        with self._tiles():
            self._accumulate(node, "total", self._tile_total(node), "lost")
        self._join_lanes(node, "total")
        out = self._element("out", node.dtype, "part")
        self._add(f"if (live && lane == 0) {out} = {scalars.to_store(node.dtype, 'total')};")


class Scan(Fusing):
    """`carries` has the running sums of the parts, if there are several."""

    ROW_TURNS = 8  # A tile lies in local memory.

    def _write(self) -> None:
        dtype = self.target.dtype
        kind = value_type(dtype)
        carried = self._element("carries", dtype, "part - 1")
        self._add(f"{kind} carry = live && part ? {carried} : 0;")
        with self._tiles():
            with self._turns():
                sums = self._for_each_turn(kind, f"t < turns ? {self._value(self.operand)} : 0")
            self._scan_tile(sums)
            self._store("out", dtype, sums)

    def _sum(self, earlier: str, later: str) -> str:
        return scalars.combination("sum", self.target.dtype).format(earlier, later)

    def _scan_tile(self, sums: str) -> None:
        """Through local memory, each lane trades its turns for a run of neighbouring columns."""
        kind, turns, add = value_type(self.target.dtype), self.turns, self._sum
        # One spare cell after each run keeps the lanes on different banks.
        cells = self._local(kind, "cells", GROUP * (turns + 1))
        totals = self._local(kind, "totals", 2 * GROUP)
        self._add(f"int first = across ? seat : seat * lanes * {turns + 1}, side = 0;")
        column = "(uint)(lane + t * lanes)"
        by_turn = f"{cells}[first + ({column} + {column} / {turns}) * gap]"
        by_run = f"{cells}[first + (lane * {turns + 1} + t) * gap]"
        self._add(f"{self._each(f'{by_turn} = {sums};')}\n{BARRIER}\n{kind} sum = 0;")
        self._add(self._each(f"{sums} = sum = {add('sum', by_run)};"))
        self._add(f"{totals}[me] = sum;\n{BARRIER}")
        with self._block("for (int reach = 1; reach < lanes; reach <<= 1)"):
            earlier = f"{totals}[side + me - reach * gap]"
            self._add(f"if (lane >= reach) sum = {add(earlier, 'sum')};")
            self._add(f"side ^= {GROUP};\n{totals}[side + me] = sum;\n{BARRIER}")
        self._add(f"sum = lane ? {add('carry', f'{totals}[side + me - gap]')} : carry;")
        self._add(f"carry = {add('carry', f'{totals}[side + me + (lanes - 1 - lane) * gap]')};")
        self._add(self._each(f"{by_run} = {add('sum', sums)};\n{BARRIER}"))
        self._add(self._each(f"{sums} = {by_turn};"))


class Top(Fusing):
    """The best of each part. Each lane offers the best of its columns, and when one has won, all
    lanes search its columns for the next best.

    If it `has_labels`, those are the indices to give. Else the columns are.
    """

    def _write(self) -> None:
        kind, lowest = scalars.key_type(self.operand.dtype)
        self._add(f"{kind} mine = {lowest};\nint mine_at = lane < count ? lane : INT_MAX;")
        with self._tiles(), self._turns():
            self._add(f"{kind} key = {self._key()};")
            self._add("if (t < turns && key > mine) mine = key, mine_at = done + lane + t * lanes;")
        if self.target.detail == 1:
            self._choose("mine", kind)
            with self._block(""):
                self._give("mine_at", "part", "live && lane == 0")
            return
        self._add("int won_at = 0;")
        with self._block(f"for (int rank = 0; rank < {self._size('k')}; rank++)"):
            self._add(f"{kind} best = mine, next = {lowest};")
            self._add("int best_at = mine_at, next_at = INT_MAX, keeper = rank & (lanes - 1);")
            self._choose("best", kind)
            self._add("int winner = best_at & (lanes - 1);\nif (lane == keeper) won_at = best_at;")
            with self._block("if (keeper == lanes - 1 || rank == k - 1)"):
                self._give("won_at", "part * k + rank - keeper + lane", "live && lane <= keeper")
            with self._block("for (int c = winner + lane * lanes; c < count; c += lanes * lanes)"):
                self._start_element("c")
                with self._turns():
                    self._add(f"{kind} key = {self._key()};")
                    is_left = "(key < best || (key == best && c > best_at))"
                    is_better = "(key > next || next_at == INT_MAX)"
                    self._add(f"if ({is_left} && {is_better}) next = key, next_at = c;")
            self._choose("next", kind)
            self._add("if (lane == winner) mine = next, mine_at = next_at;")

    def _key(self) -> str:
        return scalars.key(self.operand.dtype, self._value(self.operand))

    def _choose(self, key: str, kind: str) -> None:
        at = f"{key}_at"
        wins = f"{{0}} > {key} || ({{0}} == {key} && {{1}} < {at})"
        self._agree({key: kind, at: "int"}, f"if ({wins}) {key} = {{0}}, {at} = {{1}};")

    def _give(self, column: str, rank: str, condition: str) -> None:
        dtype, label = self.target.dtype, self._element("labels", INT64, f"begin + {column}")
        place = f"{self._size('has_labels')} ? {label} : begin + {column}"
        self._add(f"if ({condition}) {self._element('places', INT64, rank)} = {place};")
        self._start_element(column, f"{condition} && {self._size('gives_values')}")
        with self._turns():
            value = scalars.to_store(dtype, self._value(self.operand))
            self._add(f"if (turns) {self._element('out', dtype, rank)} = {value};")


class Bincount(Fusing):
    """It adds to counts that are zero. A group counts in local memory first, if that fits."""

    TURNS = 16
    COUNT = "atomic_inc({} + bin)"

    def _write_group(self) -> None:
        length = self.target.detail
        counts = f"(global uint *)({self._array('out', INT64)} + bin)"
        items = "get_local_size(0) * get_local_size(1)"
        each_bin = f"for (int bin = me; bin < {length}; bin += {items})"
        count = f"count_up({counts}, 1)"
        if is_local := 0 < length <= _LOCAL_BINS:
            count = self.COUNT.format(bins := self._local("uint", "bins", length))
            self._add(f"{each_bin} {bins}[bin] = 0;\n{BARRIER}")
        with self._seats(), self._tiles(), self._turns():
            self._add(f"ulong bin = (long){self._value(self.operand)};")
            self._add(f"if (t < turns && bin < {length}ul) {count};")
        if is_local:
            self._add(f"{BARRIER}\n{each_bin} if ({bins}[bin]) count_up({counts}, {bins}[bin]);")
