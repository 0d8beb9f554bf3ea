"""Which factors are worth offering a mesh axis, and in how many runs."""

from __future__ import annotations

from collections.abc import Mapping

from shardprop.choices import Catalogue, Choice, Choices
from shardprop.classes import Dim, DimClasses
from shardprop.graph.ir import Graph, Op, Value

Offer = tuple[tuple[int, int], ...]  # (factor, runs)

_SMALL_CONSTANT = 1 << 14  # elements
_MOST_STRIDES = 2  # for one class of dimensions


def offers(graph: Graph, catalogue: Catalogue, propagated: Mapping[Op, Choice]) -> dict[Op, Offer]:
    """A node with an empty offer keeps its pinned or replicated layout."""
    partial, settled = _may_be_partial(graph, catalogue), _small_constants(graph, catalogue)
    strides = _strides(graph, catalogue, propagated)
    found: dict[Op, Offer] = {}
    plain: dict[tuple[Choices, bool], Offer] = {}
    for op in graph.nodes:
        choices = catalogue.of[op]
        key = choices, not partial.isdisjoint(op.inputs)
        if key not in plain:
            plain[key] = tuple((i, 1) for i, f in enumerate(choices.factors) if f.places or key[1])
        offer = () if op in settled or not choices.axes else plain[key]
        found[op] = offer + strides.get(op, ()) if offer else ()
    return found


def _may_be_partial(graph: Graph, catalogue: Catalogue) -> set[Value]:
    """The values that descend, through linear operations only, from a sharded sum."""
    found: set[Value] = set()
    pending = list(graph.nodes)
    while pending:
        op = pending.pop()
        choices, count = catalogue.of[op], len(op.inputs)
        sums = any(layout.partial for layout in choices.base) or any(
            factor.places or any(op.inputs[t] in found for t in factor.partial if t < count)
            for factor in choices.factors
            if factor.partial
        )
        for value in op.outputs if sums else ():
            if value not in found:
                found.add(value)
                pending += [use.op for use in graph.uses.get(value, ())]
                pending += [graph.holders[value]] if value in graph.holders else []
    return found


def _small_constants(graph: Graph, catalogue: Catalogue) -> set[Op]:
    """Operations that make small values from constants alone: every device can, at no cost."""
    found: set[Op] = set()
    for op in graph.nodes:
        steady = op.name != "port" or op.params["role"] in ("constant", "kept", "barrier")
        if (
            steady
            and not op.pins
            and all(v.producer is None or v.producer.op in found for v in op.inputs)
            and all(value.size <= _SMALL_CONSTANT for value in op.tensors)
            and not catalogue.of[op].rule.flops
        ):
            found.add(op)
    return found


def _strides(
    graph: Graph, catalogue: Catalogue, propagated: Mapping[Op, Choice]
) -> dict[Op, Offer]:
    """Cuts in several runs, on every dimension tied to one that a split or a flattening cuts so."""
    seeds: dict[tuple[Dim, int], None] = {}
    for op in graph.nodes:
        choices = catalogue.of[op]
        if op.name in ("join", "reshape"):
            claimed = {claim.factor for claim in propagated[op].claims}
            for index, factor in enumerate(choices.factors):
                if index in claimed or op.name == "join":
                    seeds |= {
                        ((op.tensors[t], d), runs): None for t, d, runs in factor.places if runs > 1
                    }
    if not seeds:
        return {}
    classes, wanted = DimClasses(graph, catalogue), dict[Dim, dict[int, None]]()
    for dim, runs in seeds:
        wanted.setdefault(classes.find(dim), {})[runs] = None
    sizes = {value.shape[dim] for value, dim in wanted}
    found: dict[Op, Offer] = {}
    for op in graph.nodes:
        choices = catalogue.of[op]
        for index, factor in enumerate(choices.factors):
            if factor.places and not (factor.ordered or factor.exchanges or factor.divides):
                tensor, last, _ = factor.places[-1]
                if choices.shapes[tensor][last] in sizes:
                    counts = list(wanted.get(classes.find((op.tensors[tensor], last)), ()))
                    found[op] = found.get(op, ()) + tuple(
                        (index, n) for n in counts[:_MOST_STRIDES]
                    )
    return found
