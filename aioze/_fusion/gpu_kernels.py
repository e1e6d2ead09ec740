"""Writes each kind of fused kernel for a GPU. `writer.py` explains the words and the variables.

A kernel that reduces or scans long rows handles each part alone. The schedule adds the launches
that join the parts.
"""

from __future__ import annotations

from . import scalars
from .nodes import VIEWS, ArrayNode, nodes_under
from .scalars import INT64, value_type
from .writer import BARRIER, GROUP, KernelWriter

_MOST_LOCAL_BINS = 4096


def reductions_under(root: ArrayNode) -> list[ArrayNode]:
    """The reductions of the root's rank from which only element-wise work leads to the root."""
    nodes = nodes_under([root], through={"map"})
    return [node for node in nodes if node.kind == "reduce" and node.ndim == root.ndim]


class FusedKernel(KernelWriter):
    """A kernel that computes `target` from the elements of `operand`, and walks along `axes`.

    The operand never lies in memory if it is element-wise work or a view. The kernel computes each
    of its elements where it needs one, and that is the fusion.

    A kernel that `inlines` also computes the reductions along `axes` that the operand needs, such
    as the maximum and the sum in a softmax. It can take only rows that fit in one tile.
    """

    TURNS = 8
    INLINING_TURNS = 16
    MOST_WORK = 400
    """Operations times turns. Beyond that, builds get slow and a GPU runs out of registers."""

    def __init__(
        self,
        target: ArrayNode,
        operand: ArrayNode,
        axes: tuple[int, ...],
        may_inline: bool,
        passes_constants: bool,
    ) -> None:
        self.target, self.operand, self.axes = target, operand, axes
        self.inlines = may_inline and any(node.axes == axes for node in reductions_under(operand))
        operations = self._count_operations({"map", "reduce"} if self.inlines else {"map"})
        turns = self.INLINING_TURNS if self.inlines else self.TURNS
        while turns > 1 and turns * operations > self.MOST_WORK:
            turns //= 2
        super().__init__(operand.ndim, turns, passes_constants)
        self._write_group()

    def _count_operations(self, computed_kinds: set[str]) -> int:
        """The operations of one turn, if nodes of these kinds are computed and others loaded."""
        return len(nodes_under([self.operand], through=computed_kinds | VIEWS))

    def _write_group(self) -> None:
        with self._each_seat():
            if self.inlines:
                self._write("const int done = 0;")
                self._start_tile()
                self._write_inlined_reductions(self.operand)
            self._write_row()

    def _write_row(self) -> None:
        """Write what this kind of kernel does with the group's part of one row."""
        raise NotImplementedError

    def _write_inlined_reductions(self, root: ArrayNode) -> None:
        for node in reductions_under(root):
            if node.axes == self.axes and node not in self.inlined:
                self._write_inlined_reductions(node.operands[0])
                total = self._define(value_type(node.dtype), self._reduce_turns(node))
                self._write_team_reduction(node, total)
                self.inlined[node] = total

    def _reduce_turns(self, node: ArrayNode) -> str:
        """Write a pairwise reduction of this member's turns, and return the C for its result."""
        c_type, identity = value_type(node.dtype), scalars.identity(node.detail, node.dtype)
        with self._each_turn():
            value = self._value(node.operands[0])
            term = self._define_per_turn(c_type, f"t < turns ? {value} : {identity}")
        terms = [term.replace("[t]", f"[{turn}]") for turn in range(self.turns)]
        while len(terms) > 1:
            terms = [
                self._define(c_type, scalars.combine(node.detail, node.dtype, left, right))
                for left, right in zip(terms[::2], terms[1::2], strict=True)
            ]
        return terms[0]

    def _write_team_reduction(self, node: ArrayNode, total: str) -> None:
        combined = scalars.combine(node.detail, node.dtype, total, "{0}")
        self._write_team_combination({total: value_type(node.dtype)}, f"{total} = {combined};")


class ElementWise(FusedKernel):
    """Stores the operand's elements.

    If it inlines, the result may have all of the columns, as a softmax does, or one, as a mean
    does. `out_length` says how many.
    """

    def _write_row(self) -> None:
        with self._block() if self.inlines else self._each_tile():
            with self._each_turn():
                value = self._value(self.operand)
            with self._block():
                if self.inlines:
                    self._start_tile(self._size("out_length"))
                self._write_store("out", self.target.dtype, value)


class Reduction(FusedKernel):
    """Gives one result for each part of a row. The layout alone fixes the order of a sum."""

    TURNS = 16

    def _write_row(self) -> None:
        node = self.target
        identity = scalars.identity(node.detail, node.dtype)
        self._write(f"{value_type(node.dtype)} total = {identity}, lost = 0;")
        with self._each_tile():
            self._write_accumulation(self._reduce_turns(node), "lost")
        self._write_team_reduction(node, "total")
        out = self._element("out", node.dtype, "part")
        self._write(f"if (live && member == 0) {out} = {scalars.to_stored(node.dtype, 'total')};")

    def _write_accumulation(self, value: str, lost: str) -> None:
        """Reduce the value into the variable `total`.

        A sum of floats is Kahan's: `lost` keeps the error of its rounding for the next term.
        """
        node = self.target
        if node.detail == "sum" and scalars.is_float(node.dtype):
            self._write(f"{value_type(node.dtype)} term = {value} - {lost}, next = total + term;")
            # An infinite total has no error to keep, and the formula would make it NaN.
            self._write(f"{lost} = next - next == 0 ? (next - total) - term : 0;", "total = next;")
        else:
            self._write(f"total = {scalars.combine(node.detail, node.dtype, 'total', value)};")


class Scan(FusedKernel):
    """Gives the running sum of a row. If that has several parts, `carries` has theirs."""

    INLINING_TURNS = 8  # A whole tile has to fit in local memory.

    def _write_row(self) -> None:
        dtype = self.target.dtype
        c_type = value_type(dtype)
        earlier_parts = self._element("carries", dtype, "part - 1")
        self._write(f"{c_type} carry = live && part ? {earlier_parts} : 0;")
        with self._each_tile():
            with self._each_turn():
                value = self._value(self.operand)
                sums = self._define_per_turn(c_type, f"t < turns ? {value} : 0")
            self._write_tile_scan(sums)
            self._write_store("out", dtype, sums)

    def _sum(self, earlier: str, later: str) -> str:
        return scalars.combine("sum", self.target.dtype, earlier, later)

    def _write_tile_scan(self, sums: str) -> None:
        """Replace the tile's values in `sums` by their running sums, and add them to `carry`."""
        c_type, turns, for_turns = value_type(self.target.dtype), self.turns, self._for_turns()
        # Through local memory, each member trades its turns for a span of neighbouring columns.
        # One spare cell after each span keeps the members on different banks.
        self._local_array(c_type, "cells", GROUP * (turns + 1))
        self._write(f"int first = across ? seat : seat * team * {turns + 1}, side = 0;")
        column = "(uint)(member + t * team)"
        cell_by_turn = f"cells[first + ({column} + {column} / {turns}) * gap]"
        cell_by_span = f"cells[first + (member * {turns + 1} + t) * gap]"
        self._write(f"{for_turns} {cell_by_turn} = {sums};", BARRIER)

        # Each member scans its own span.
        self._write(f"{c_type} sum = 0;")
        self._write(f"{for_turns} {sums} = sum = {self._sum('sum', cell_by_span)};")

        # The team scans the spans' totals. Each round reads one half of the array, and writes the
        # other.
        self._local_array(c_type, "totals", 2 * GROUP)
        self._write("totals[me] = sum;", BARRIER)
        with self._block("for (int reach = 1; reach < team; reach <<= 1)"):
            with_earlier = self._sum("totals[side + me - reach * gap]", "sum")
            self._write(f"if (member >= reach) sum = {with_earlier};")
            self._write(f"side ^= {GROUP};", "totals[side + me] = sum;", BARRIER)

        # Each member adds all that comes before its span, and trades the span back.
        before_span = self._sum("carry", "totals[side + me - gap]")
        after_tile = self._sum("carry", "totals[side + me + (team - 1 - member) * gap]")
        self._write(f"sum = member ? {before_span} : carry;", f"carry = {after_tile};")
        self._write(f"{for_turns} {cell_by_span} = {self._sum('sum', sums)};", BARRIER)
        self._write(f"{for_turns} {sums} = {cell_by_turn};")


class Top(FusedKernel):
    """Gives the k largest values of each part of a row, and their indices. Ties go to the first.

    Each member offers the best of its own columns. The best offer takes the next rank, and then the
    whole team searches the winner's columns for its next offer.

    The indices are the columns, unless the launch joins the results of an earlier one. It then
    `has_labels`, which are the indices that the earlier launch gave.
    """

    def _write_row(self) -> None:
        c_type, lowest = scalars.sort_key_type(self.operand.dtype)
        self._write(
            f"{c_type} mine = {lowest};", "int mine_at = member < count ? member : INT_MAX;"
        )
        with self._each_tile(), self._each_turn():
            self._write(f"{c_type} key = {self._key()};")
            column = "done + member + t * team"
            self._write(f"if (t < turns && key > mine) mine = key, mine_at = {column};")
        if self.target.detail == 1:
            self._write_team_best("mine", c_type)
            with self._block():
                self._write_result("mine_at", "part", "live && member == 0")
            return
        self._write("int won_at = 0;")
        with self._block(f"for (int rank = 0; rank < {self._size('k')}; rank++)"):
            self._write(f"{c_type} best = mine, next = {lowest};")
            self._write("int best_at = mine_at, next_at = INT_MAX, keeper = rank & (team - 1);")
            self._write_team_best("best", c_type)
            self._write("int winner = best_at & (team - 1);")
            # Each member in turn keeps one rank's column, so that all can store theirs at once.
            self._write("if (member == keeper) won_at = best_at;")
            with self._block("if (keeper == team - 1 || rank == k - 1)"):
                position = "part * k + rank - keeper + member"
                self._write_result("won_at", position, "live && member <= keeper")
            self._write_next_offer(c_type)

    def _write_next_offer(self, c_type: str) -> None:
        """Give the winner the best of its columns that rank below the one that has just won."""
        with self._block("for (int c = winner + member * team; c < count; c += team * team)"):
            self._start_element("c")
            with self._each_turn():
                self._write(f"{c_type} key = {self._key()};")
                is_unranked = "(key < best || (key == best && c > best_at))"
                is_better = "(key > next || next_at == INT_MAX)"
                self._write(f"if ({is_unranked} && {is_better}) next = key, next_at = c;")
        self._write_team_best("next", c_type)
        self._write("if (member == winner) mine = next, mine_at = next_at;")

    def _key(self) -> str:
        return scalars.sort_key(self.operand.dtype, self._value(self.operand))

    def _write_team_best(self, key: str, c_type: str) -> None:
        """Give every member the team's best value of a variable `x`, and its column in `x_at`."""
        at = f"{key}_at"
        other_wins = f"{{0}} > {key} || ({{0}} == {key} && {{1}} < {at})"
        statement = f"if ({other_wins}) {key} = {{0}}, {at} = {{1}};"
        self._write_team_combination({key: c_type, at: "int"}, statement)

    def _write_result(self, column: str, position: str, condition: str) -> None:
        """Store a column's index at this position of the results, and its value if that is wanted.

        The value is computed again, as only its key was kept.
        """
        dtype = self.target.dtype
        label = self._element("labels", INT64, f"begin + {column}")
        index = f"{self._size('has_labels')} ? {label} : begin + {column}"
        self._write(f"if ({condition}) {self._element('indices', INT64, position)} = {index};")
        self._start_element(column, f"{condition} && {self._size('gives_values')}")
        with self._each_turn():
            value = scalars.to_stored(dtype, self._value(self.operand))
            self._write(f"if (turns) {self._element('out', dtype, position)} = {value};")


class Bincount(FusedKernel):
    """Adds to counts that have been cleared. A group first counts in local memory, if that fits."""

    TURNS = 16
    COUNT_LOCALLY = "atomic_inc(bins + bin)"

    def _write_group(self) -> None:
        length = self.target.detail
        is_local = 0 < length <= _MOST_LOCAL_BINS
        halves = f"(global uint *)({self._pointer('out', INT64)} + bin)"
        group_size = "get_local_size(0) * get_local_size(1)"
        for_bins = f"for (int bin = me; bin < {length}; bin += {group_size})"
        if is_local:
            self._local_array("uint", "bins", length)
            self._write(f"{for_bins} bins[bin] = 0;", BARRIER)
        with self._each_seat(), self._each_tile(), self._each_turn():
            # A negative value becomes too large a bin.
            self._write(f"ulong bin = (long){self._value(self.operand)};")
            count = self.COUNT_LOCALLY if is_local else f"count_up({halves}, 1)"
            self._write(f"if (t < turns && bin < {length}ul) {count};")
        if is_local:
            self._write(BARRIER, f"{for_bins} if (bins[bin]) count_up({halves}, bins[bin]);")
