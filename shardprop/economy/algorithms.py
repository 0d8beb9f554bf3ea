"""Which algorithms to use: each only if its plan is better than the one without it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

from shardprop.algorithms.catalogue import ALGORITHMS, Algorithm, with_algorithms
from shardprop.economy.economy import Economy
from shardprop.economy.trials import Trial
from shardprop.errors import ShardingError
from shardprop.hardware.cluster import Cluster
from shardprop.ir.graph import Graph, Value
from shardprop.pieces.axis import ends_of
from shardprop.strategies.table import strategy_table


class Choice(NamedTuple):
    """The best trial of the graph after some algorithms, and the economy that found it."""

    algorithms: tuple[str, ...]
    economy: Economy
    trial: Trial


def best_choice(
    graph: Graph, cluster: Cluster, economy_of: Callable[[Graph], Economy], limit: float | None
) -> Choice:
    """Adds or drops one at a time."""
    devices, most = math.prod(cluster.sizes.values()), limit or math.inf

    def choice(rewritten: Graph, names: tuple[str, ...]) -> Choice:
        economy = economy_of(rewritten)
        return Choice(names, economy, economy.run(limit))

    first = [name for name, algorithm in ALGORITHMS.items() if not algorithm.suspects]
    rewritten, applied = with_algorithms(graph, first, devices)
    try:
        best = choice(rewritten, applied)
    except ShardingError:  # it may rule out the stages or the micro-batches that were asked for
        if not applied:
            raise
        best = choice(graph, ())
    for name, algorithm in ALGORITHMS.items():
        if name not in best.algorithms and not _communicates(best.trial, algorithm):
            continue
        wanted = [each for each in ALGORITHMS if (each in best.algorithms) != (each == name)]
        rewritten, names = with_algorithms(graph, wanted, devices)
        if names != best.algorithms and (0, _floor(rewritten, cluster)) < best.trial.rank(most):
            with contextlib.suppress(ShardingError):
                best = min(best, choice(rewritten, names), key=lambda x: x.trial.rank(most))
    return best


def _communicates(trial: Trial, algorithm: Algorithm) -> bool:
    """Whether one of its suspects sends, or lies near a reshard. That costs the same anywhere among
    operations that multiply nothing and make nothing larger, so it may lie beyond any of those."""
    graph, evaluation = trial.search.graph, trial.proposal.evaluation
    suspects = [op for op in graph.ops if algorithm.suspects and algorithm.suspects(op)]
    if not suspects:
        return False
    sending = [launch.instruction for launch in evaluation.timeline.launches]
    sent = dict.fromkeys(x.value for each in sending for x in each.inputs)
    near = {each.op for each in sending}
    seen = set[Value]()
    for start in sorted(sent, key=lambda value: -value.size):
        pending = [start]
        for value in pending:  # it grows
            if value not in seen and value.size <= start.size:
                seen.add(value)
                for op, _ in ends_of(graph, value):
                    near.add(op)
                    if not evaluation.decisions.strategies[op].effort.flops:
                        pending += op.tensors
    return not near.isdisjoint(suspects)


def _floor(graph: Graph, cluster: Cluster) -> float:
    """The time of its products alone, spread over all devices."""
    table = strategy_table(graph, cluster.sizes, cluster.backend)
    efforts = [(op.trips, table[op].unsharded.effort) for op in graph.ops]
    flops = math.fsum(n * x.flops * cluster.hardware.slowdown(x.passes) for n, x in efforts)
    return flops / cluster.hardware.flops / math.prod(cluster.sizes.values())
