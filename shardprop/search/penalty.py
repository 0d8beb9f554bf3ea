"""Standing prices on memory, which apply even when a plan fits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from shardprop.hardware.cluster import Cluster
from shardprop.ir.graph import Graph, Op, Role, Use
from shardprop.passes.casts import WEIGHT_PORTS, is_weight

_HOLDING = 0.05  # holding a byte for the whole program costs this share of sending it
_LEAST_SHARE, _LEAST_BYTES = 0.02, 1 << 18


def standing_prices(
    graph: Graph, cluster: Cluster, position: Mapping[Op, int], spend: bool
) -> dict[Use, float]:
    """Memory is never spent for next to nothing, such as a whole stack of partial gradients for
    fewer launches. Unless asked to `spend` it, no weight stays gathered between passes."""
    axes = tuple(axis for axis, size in cluster.sizes.items() if size > 1)
    bandwidths = [cluster.rates("all_gather", group)[1] for group in [axes, *zip(axes)]]
    prices: dict[Use, float] = defaultdict(float)
    for value, uses in graph.uses.items():
        if value.producer is None or value.size * value.itemsize < _LEAST_BYTES:
            continue
        holder = graph.holders.get(value)
        passes = [use for use in uses if use.op.role in WEIGHT_PORTS]
        moved = [Use(holder, 0), *passes] if holder else passes
        stack = value.producer.op.role is Role.STACKED
        span = max(position[use.op] for use in uses) - position[value.producer.op]
        share = (
            1
            if stack or any(use.op.role is Role.SCANNED for use in passes)
            else span / len(position)
        )
        for payer in [value.producer, *moved] if share >= _LEAST_SHARE else ():
            prices[payer] += _HOLDING * share / max(bandwidths)
        twice = len(passes) > 1 or any(use.op.role is Role.BARRIER for use in passes)
        if not (holder and twice and is_weight(value)) or spend:
            continue
        if not value.name:  # a cast: gathering what it reads would come to the same
            cast = value.producer.op
            moved += [Use(op, 0) for op in (cast, graph.holders.get(cast.inputs[0])) if op]
        for payer in moved:
            prices[payer] += 2 / min(bandwidths)
    return prices
