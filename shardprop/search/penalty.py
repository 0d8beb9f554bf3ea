"""The memory penalty: seconds that the search adds for bytes held, even in a plan that fits.

Time alone would spend any amount of memory for any gain. It would keep a whole stack of partial
gradients to save a few launches, or all of a model's weights gathered from one pass to the next.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

from shardprop.hardware.cluster import Cluster
from shardprop.ir.graph import Graph, Op, Role, Use, Value
from shardprop.passes.casts import WEIGHT_PORTS, is_weight
from shardprop.strategies.decisions import Decisions

# Seconds for each byte: of a result as it is made, or of an operand if it has to be resharded.
BytePrices = Mapping[Use, float]

# Holding a byte for the whole program costs this share of sending it. A guess, meant to be too
# small to undo a real saving: 20 bytes may be held to avoid sending one.
_HOLDING = 0.05
# Values that are smaller, or held for a smaller share of the program, go free. Both only keep the
# tables few: their penalty would be a thousandth of their sending time, or nanoseconds.
_LEAST_BYTES = 1 << 18
_LEAST_SHARE = 0.02
# Keeping a weight gathered saves one gather. At the price of two, that never pays.
_GATHERS = 2


def memory_penalty(graph: Graph, cluster: Cluster, spend: bool, price: float) -> BytePrices:
    """Unless asked to `spend` memory, it lets no weight stay gathered between passes. A byte that
    is held throughout costs `price` more."""
    axes = cluster.sizes.sharding_axes
    groups = [axes, *((axis,) for axis in axes)]
    bandwidths = [cluster.rates("all_gather", group)[1] for group in groups]
    latency = cluster.rates("all_gather", axes).latency
    prices: dict[Use, float] = defaultdict(float)
    for value in graph.uses:
        if value.producer is None or value.bytes < _LEAST_BYTES:
            continue
        share = _share_held(graph, value)
        if share >= _LEAST_SHARE:
            for payer in [value.producer, *_lasting_reshards(graph, value)]:
                prices[payer] += share * (_HOLDING / max(bandwidths) + price)
        if not spend and _is_weight_of_two_passes(graph, value):
            launches = value.shape[0] if graph.is_scanned(value) else 1
            gather = 1 / min(bandwidths) + launches * latency / value.bytes
            for payer in _lasting_reshards(graph, value) + _reshards_before_cast(graph, value):
                prices[payer] += _GATHERS * gather
    for loop in graph.body.regions() if price else ():
        share = sum(1 for _ in loop.walk()) / len(graph.nodes)
        for port in loop.ports:  # what it reads or adds to on each trip is held throughout
            if port.role is Role.CONSTANT:
                prices[Use(port, 0)] += share * price
                if holder := graph.holders.get(port.inputs[0]):
                    prices[Use(holder, 0)] += share * price
            elif port.role is Role.CARRY:
                prices[Use(port, 2)] += share * price
    return prices


def penalty_seconds(graph: Graph, prices: BytePrices, decisions: Decisions) -> float:
    charges = []
    for use, price in prices.items():
        if use.index < len(use.op.inputs):
            holder = graph.holders.get(use.value)
            source = Use(holder, 1) if holder and holder is not use.op else use.value.producer
            if source is None or decisions.layout(source) == decisions.layout(use):
                continue
        charges.append(price * decisions.bytes(use))
    return math.fsum(charges)


def _passes(graph: Graph, value: Value) -> list[Use]:
    """The scans and checkpoints that read a value as they would a weight."""
    return [use for use in graph.uses[value] if use.op.role in WEIGHT_PORTS]


def _share_held(graph: Graph, value: Value) -> float:
    """Roughly how much of the program a value lives through, from its maker to its last reader."""
    assert value.producer
    maker: Op = value.producer.op
    uses = graph.uses[value]
    # A scan has few nodes, but takes most of the time.
    if maker.role is Role.STACKED or graph.is_scanned(value):
        return 1.0
    last = max(graph.position[use.op] for use in uses)
    return (last - graph.position[maker]) / len(graph.nodes)


def _lasting_reshards(graph: Graph, value: Value) -> list[Use]:
    """Where a reshard's result would outlive one reader: at the holder, or ahead of a pass."""
    holder = graph.holders.get(value)
    return [Use(holder, 0), *_passes(graph, value)] if holder else _passes(graph, value)


def _is_weight_of_two_passes(graph: Graph, value: Value) -> bool:
    """Read by a forward and a backward scan, or by a forward pass and then a checkpoint."""
    passes = _passes(graph, value)
    twice = len(passes) > 1 or any(use.op.role is Role.BARRIER for use in passes)
    return twice and value in graph.holders and is_weight(value)


def _reshards_before_cast(graph: Graph, weight: Value) -> list[Use]:
    """If a weight is a cast of an argument, gathering the argument would come to the same."""
    if weight.name or not weight.producer:
        return []
    cast = weight.producer.op
    holder = graph.holders.get(cast.inputs[0])
    return [Use(cast, 0), Use(holder, 0)] if holder else [Use(cast, 0)]
