"""Spread known layouts through a graph, forward and backward, with no cost model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

from shardprop.ir.constants import is_zero
from shardprop.ir.graph import Graph, Op, Value
from shardprop.rules.vocabulary import Work
from shardprop.sharding.layout import Cuts, Layout
from shardprop.strategies.strategy import Claim, Strategy, StrategySpace, in_order
from shardprop.strategies.table import StrategyTable

# A bound on time. Each sweep carries a layout along any path that does not turn round.
_MOST_SWEEPS = 16

# Whether an operation may run with this strategy.
Allowed = Callable[[Op, Strategy], bool]


def propagate(
    graph: Graph,
    table: StrategyTable,
    given: Mapping[Value, Layout],
    allowed: Allowed = lambda op, strategy: True,
    backward: bool = False,
    by_size: bool = False,
) -> dict[Op, Strategy]:
    """A strategy for every node, from the `given` layouts and the graph's pins.

    Where an operation's tensors disagree, the first wins, in the direction of the sweep. `by_size`,
    it goes as under `jax.jit`: layouts first spread through the operations that can keep any, and
    then the largest tensor wins. A table's gradient thus takes the table's layout, not its rows'.
    """
    layouts = dict(given)
    merges = [_Merge(op, table[op], allowed, by_size) for op in graph.nodes]
    if by_size:
        _sweep([each for each in merges if each.keeps_any_layout], layouts, backward)
    _sweep(merges, layouts, backward)
    return {merge.op: merge.strategy for merge in merges}


def _sweep(merges: list[_Merge], layouts: dict[Value, Layout], backward: bool) -> None:
    for sweep in range(_MOST_SWEEPS):
        changed = False
        for merge in reversed(merges) if backward else merges:
            changed |= merge.visit(layouts, backward)
        if not changed and sweep:
            break
        backward = not backward


class _Merge:
    """One operation's claims so far. An axis, once claimed, is never offered again."""

    __slots__ = ("allowed", "by_size", "op", "owners", "seen", "space", "spent", "strategy")

    def __init__(self, op: Op, space: StrategySpace, allowed: Allowed, by_size: bool) -> None:
        self.by_size = by_size
        self.op = op
        self.space = space
        self.allowed = allowed
        self.strategy = space.unsharded
        self.spent: set[str] = set()
        self.owners: dict[object, int] = {}  # the tensor that first claimed each factor
        self.seen: list[Layout | None] | None = None

    @property
    def keeps_any_layout(self) -> bool:
        return self.space.rule.work in (Work.VIEW, Work.FUSED) and self.op.name != "gather"

    def visit(self, layouts: dict[Value, Layout], backward: bool) -> bool:
        """Merge the tensors' layouts, and refine them in turn. Returns whether any changed."""
        op, tensors = self.op, self.op.tensors
        known = [layouts.get(value) for value in tensors]
        if known == self.seen or not (op.pins or any(known)):
            return False
        order = list(range(len(tensors)))
        if backward:
            order = order[len(op.inputs) :] + order[: len(op.inputs)]
        if self.by_size and not self.keeps_any_layout:
            order.sort(key=lambda tensor: -tensors[tensor].size)
        for tensor in order:
            if layout := known[tensor]:
                for dim, cuts in enumerate(layout.dims):
                    if cuts and not self.spent.issuperset([cut.axis for cut in cuts]):
                        self._claim_dim(tensor, dim, cuts)
        self._claim_partials(known, backward)
        changed = False
        for tensor, (value, mine) in enumerate(zip(tensors, self.strategy.layouts)):
            if value.producer and mine != known[tensor] and (any(mine.dims) or mine.partial):
                refined = _refine(known[tensor], mine, made_here=tensor >= len(op.inputs))
                changed |= refined != known[tensor]
                layouts[value] = known[tensor] = refined
        self.seen = known
        return changed

    def _try(self, claims: Iterable[Claim]) -> bool:
        strategy = self.space.get(in_order((*self.strategy.claims, *claims)))
        if strategy is None or not self.allowed(self.op, strategy):
            return False
        self.strategy = strategy
        return True

    def _claim_dim(self, tensor: int, dim: int, cuts: Cuts) -> None:
        factors = self.space.at(tensor, dim)
        owner = factors[0][0] if factors else (tensor, dim)
        if self.owners.get(owner, tensor) != tensor:
            return
        parts = segment = 1
        for index, (axis, runs) in enumerate(cuts):
            if axis in self.spent and not self._holds(tensor, dim, cuts[: index + 1]):
                return  # the later axes would cut other ranges than they do now
            segment = segment if index and runs == cuts[index - 1].runs else runs * parts
            self.owners[owner] = tensor
            if axis not in self.spent:
                self.spent.add(axis)
                self._claim_cut(tensor, dim, cuts[: index + 1], factors, (segment, runs * parts))
            parts *= self.space.sizes[axis]

    def _claim_cut(
        self,
        tensor: int,
        dim: int,
        cuts: Cuts,
        factors: list[tuple[int, int]],
        runs: tuple[int, int],
    ) -> None:
        """Give the last cut's axis to a factor, if one then cuts the dimension just so."""
        before = self.strategy
        for count in dict.fromkeys(runs):
            for factor, outer in sorted(factors, key=lambda found: -found[1]):
                if count % outer == 0 and self._try([Claim(factor, count // outer, cuts[-1].axis)]):
                    if self._holds(tensor, dim, cuts):
                        return
                    self.strategy = before

    def _holds(self, tensor: int, dim: int, cuts: Cuts) -> bool:
        return self.strategy.layouts[tensor].dims[dim][: len(cuts)] == cuts

    def _claim_partials(self, known: list[Layout | None], backward: bool) -> None:
        """Keep a sum partial where the operation is linear in it; otherwise it is reduced first."""
        inputs = self.op.inputs
        for tensor, layout in enumerate(known):
            if not layout or not layout.partial or (tensor >= len(inputs)) != backward:
                continue
            for axis in layout.partial:
                for index, factor in enumerate(self.space.factors):
                    operands = [t for t in factor.partial if t < len(inputs)]
                    ready = backward or all(
                        is_zero(inputs[t])
                        or (axis in each.partial if (each := known[t]) else False)
                        for t in operands
                    )
                    takes = tensor in factor.partial and (backward or not factor.places)
                    if (
                        takes
                        and ready
                        and axis not in self.spent
                        and self._try([Claim(index, 1, axis)])
                    ):
                        self.spent.add(axis)


@lru_cache(maxsize=4096)
def _refine(known: Layout | None, offered: Layout, made_here: bool) -> Layout:
    """Replicated yields to sharded. Only its producer can make a value partial."""
    known = known or Layout.replicated(len(offered.dims))
    used = {*known.cut_axes, *known.partial}
    dims = tuple(
        new if new[: len(old)] == old and used.isdisjoint(c.axis for c in new[len(old) :]) else old
        for old, new in zip(known.dims, offered.dims)
    )
    added = [axis for axis in offered.partial if axis not in used] if made_here else []
    return Layout(dims, tuple(sorted([*known.partial, *added])))
