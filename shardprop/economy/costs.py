"""What it costs one device to keep a value, and to run an operation again."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from shardprop.hardware.cluster import Cluster
from shardprop.ir.graph import Graph, Op, Value
from shardprop.pieces.axis import ends_of
from shardprop.pipeline.stacks import Stacks
from shardprop.remat.curve import Costs
from shardprop.resharding.resharder import Resharder
from shardprop.rules.registry import rule_for
from shardprop.rules.vocabulary import Rule, Work
from shardprop.search.known import Known

_FUSED = Work.VIEW, Work.FUSED


def blind_costs(cluster: Cluster) -> Costs:
    """Before any layout is known. Values are taken to be spread over all devices, and only what
    surely fuses and sends nothing may run again."""
    devices = math.prod(cluster.sizes.values())

    def bytes_of(value: Value) -> float:
        return value.bytes / devices

    def seconds(op: Op) -> float:
        rule = None if op.ports else rule_for(op)
        if not rule or rule.work not in _FUSED or rule.sends or op.pins:
            return math.inf
        if any(factor.places and factor.partial for factor in rule.factors.values()):
            return math.inf
        return _fused_seconds(rule, sum(map(bytes_of, op.outputs)), cluster)

    return Costs(bytes_of, seconds, _byte_seconds(cluster))


def even_costs(cluster: Cluster, stacks: Stacks) -> Costs:
    """As if all devices shared every operation evenly, and sent nothing. A sum over the batch does
    not run again, for it would need all micro-batches at once."""
    blind, devices = blind_costs(cluster), math.prod(cluster.sizes.values())

    def seconds(op: Op) -> float:
        if op.ports:
            return _of_region(op, seconds)
        if op in stacks.on_batch and stacks.on_batch[op].summing:
            return math.inf
        alone = stacks.finder.axis(2).space(op).unsharded.seconds(cluster.hardware)
        stored = sum(map(blind.bytes, op.outputs)) * blind.byte_seconds
        return min(blind.seconds(op), alone / devices + stored)

    return blind._replace(seconds=seconds)


def _of_region(region: Op, seconds: Callable[[Op], float]) -> float:
    inside = (each for each in region.walk() if not each.role)
    return math.fsum(seconds(each) * each.trips for each in inside) / region.outputs[0].trips


def known_costs(graph: Graph, known: Known, resharder: Resharder) -> Costs:
    """With the layouts of an earlier plan."""
    bytes_of = partial(shard_bytes, graph, known, math.prod(resharder.sizes.values()))
    cluster = resharder.cluster

    def seconds(op: Op) -> float:
        if op.ports:
            return _of_region(op, seconds)
        strategy, made = known.strategy(op), sum(map(bytes_of, op.outputs))
        if strategy is None:
            return made * _byte_seconds(cluster)
        sending = sum(map(cluster.seconds, strategy.effort.sends)) + _resharding(
            op, known, resharder
        )
        if strategy.space.rule.work in _FUSED:
            return sending + _fused_seconds(strategy.space.rule, made, cluster)
        pairs = zip(op.tensors, strategy.space.op.tensors)  # the plan may have run it in pieces
        times = max(ours.size / max(theirs.size, 1) for ours, theirs in pairs)
        return sending + times * strategy.seconds(cluster.hardware) + made * _byte_seconds(cluster)

    return Costs(bytes_of, seconds, _byte_seconds(cluster))


def shard_bytes(graph: Graph, known: Known, devices: int, value: Value) -> float:
    """In the smallest layout that it has anyway."""
    counts = [
        found.space.sizes.count(found.layouts[use.index].cut_axes)
        for use in ends_of(graph, value)
        if (found := known.strategy(use.op))
    ]
    return value.bytes / max(counts, default=devices)


def _resharding(op: Op, known: Known, resharder: Resharder) -> float:
    """Of its operands. Gathers are left out: the late readers mostly need the same ones."""
    strategy, total = known.strategy(op), 0.0
    assert strategy
    for index, value in enumerate(op.inputs):
        if value.producer and (maker := known.strategy(value.producer.op)):
            made, wanted = maker.layouts[value.producer.index], strategy.layouts[index]
            if made.partial or len(wanted.cut_axes) >= len(made.cut_axes):
                total += resharder.seconds(value.shape, value.itemsize, made, wanted)
    return total


def _fused_seconds(rule: Rule, made: float, cluster: Cluster) -> float:
    """As `cost.traffic` counts it."""
    passes = cluster.backend.arithmetic * rule.effort if rule.work is Work.FUSED else 0
    return passes * made * _byte_seconds(cluster)


def _byte_seconds(cluster: Cluster) -> float:
    return cluster.hardware.compute_seconds(0, 1)
