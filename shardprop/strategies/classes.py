"""Classes of dimensions: those that factors shard together, across a whole graph."""

from __future__ import annotations

from shardprop.ir.graph import Graph, Op, Value
from shardprop.rules.vocabulary import Factor
from shardprop.strategies.table import StrategyTable

Dim = tuple[Value, int]


class DimClasses:
    """Joins the dimensions that an operation shards together without communicating."""

    def __init__(self) -> None:
        self._parents: dict[Dim, Dim] = {}

    def join(self, one: Dim, other: Dim) -> None:
        self._parents[self.find(other)] = self.find(one)

    def find(self, dim: Dim) -> Dim:
        root, parents = dim, self._parents
        while (parent := parents.get(root, root)) != root:
            root = parent
        while dim != root:
            parents[dim], dim = root, parents[dim]
        return root

    def of(self, op: Op, factor: Factor) -> list[Dim]:
        tensors = op.tensors
        return [self.find((tensors[place.tensor], place.dim)) for place in factor.places]


def dim_classes(graph: Graph, table: StrategyTable) -> DimClasses:
    classes = DimClasses()
    for op in graph.nodes:
        tensors = op.tensors
        for factor in table[op].rule.factors.values():
            if len(factor.places) > 1 and not factor.exchanges:
                dims = [
                    (tensors[t], d)
                    for t, d, runs in factor.places
                    if runs == 1 and tensors[t].producer
                ]
                for value, dim in dims[1:]:
                    if value.shape[dim] == dims[0][0].shape[dims[0][1]]:
                        classes.join(dims[0], (value, dim))
    return classes
