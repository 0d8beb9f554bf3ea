"""After the search: how the terms of each partial sum are held until it is reduced."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp

from shardprop.hardware.backend import Backend
from shardprop.ir.graph import Graph, Op, Value, is_float
from shardprop.strategies.strategy import Strategy
from shardprop.sums.count import Count


class Holding(NamedTuple):
    """Attributes:
    bits: of the floats that hold a value's terms, where those are wider than its own.
    read: the floats of which each element is on one device, and zero on the others.
    """

    bits: dict[Value, int]
    read: set[Value]


def holding(graph: Graph, chosen: Mapping[Op, Strategy], backend: Backend) -> Holding:
    factors = {op: strategy.summing for op, strategy in chosen.items() if strategy.summing}
    sums = Count(graph, factors, backend, final=True).run().sums
    floats = {value: found for value, found in sums.items() if is_float(value)}
    return Holding(
        {v: found.bits for v, found in floats.items() if found.bits > jnp.finfo(v.dtype).bits},
        {v for v, found in floats.items() if found.read and not found.computed},
    )
