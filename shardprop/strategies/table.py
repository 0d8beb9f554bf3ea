"""The strategy table: each node's strategies, worked out once for all nodes that are alike."""

from __future__ import annotations

from collections.abc import Mapping

from shardprop.hardware.backend import Backend
from shardprop.ir.constants import scalar_bits, scale_of
from shardprop.ir.graph import Graph, Op, Role
from shardprop.rules.registry import rule_for
from shardprop.rules.sorts import carries_places
from shardprop.rules.tall import has_free_signs
from shardprop.sharding.layout import Sizes
from shardprop.strategies.strategy import StrategySpace, strategy_space

StrategyTable = Mapping[Op, StrategySpace]


def strategy_table(
    graph: Graph,
    sizes: Sizes,
    backend: Backend,
    finer: bool = True,
    spaces: dict[object, StrategySpace] | None = None,
) -> StrategyTable:
    """A model's layers repeat the same few hundred operations, so their costs are shared too, and
    through `spaces`, with other graphs' tables. Arguments and results may lie on sub-axes only if
    they may be on a `finer` mesh."""
    spaces = {} if spaces is None else spaces
    table = {}
    for op in graph.nodes:
        barred = graph.barred.get(op, ())
        key = signature(op), barred
        space = spaces.get(key)
        if space is None:
            whole = op.role is Role.BOUNDARY and not finer
            space = spaces[key] = strategy_space(op, rule_for(op), sizes, backend, barred, whole)
        table[op] = space
    return table


def signature(op: Op) -> tuple[object, ...]:
    """Everything that a rule may look at."""
    types = [(value.shape, value.dtype) for value in op.tensors]
    facts: object = op.origin.eqn and op.origin.eqn.ctx
    if op.name in ("mul", "div"):
        facts = tuple(scale_of(value, op.name == "div") for value in op.inputs)
    elif op.name == "sort":
        facts = carries_places(op)
    elif op.name == "svd":
        facts = has_free_signs(op)
    elif op.name == "reduce_window":
        facts = scalar_bits(op.inputs[-1])
    return op.name, op.role, *op.params.items(), len(op.inputs), *types, *op.pins, op.outside, facts
