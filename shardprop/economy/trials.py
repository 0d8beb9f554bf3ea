"""Trials: the graph after some rewrites, with layouts for it and their evaluation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from shardprop.cost.memory import Buffer
from shardprop.economy.costs import known_costs, shard_bytes
from shardprop.economy.rewrites import Rewrites
from shardprop.ir.graph import Graph, Op, kin
from shardprop.pieces.choose import Batch, loops_around
from shardprop.pieces.part import Finder, Loop
from shardprop.pieces.rewrite import in_pieces
from shardprop.remat.curve import Curve, Recompute
from shardprop.remat.gaps import Gap
from shardprop.remat.rewrite import recomputing
from shardprop.search.fit import Proposal, Search
from shardprop.search.known import Known


class Allowed(NamedTuple):
    """`sp.jit`'s options. A number is None if it is the planner's to choose."""

    remat: bool = True
    microbatches: int | None = None
    stages: int | None = None


class Cuts(NamedTuple):
    """So many micro-batches, and loops round the values of more than `largest` bytes a device."""

    microbatches: int = 1
    largest: float = math.inf


class Trial(NamedTuple):
    rewrites: Rewrites
    search: Search
    proposal: Proposal

    @property
    def seconds(self) -> float:
        return self.proposal.evaluation.seconds

    @property
    def peak(self) -> int:
        return self.proposal.peak

    def rank(self, limit: float) -> tuple[float, float]:
        """The least is best: the fastest that fits, or else the leanest."""
        return max(self.peak - limit, 0), self.seconds


@dataclass(repr=False)
class Trials:
    """Of one graph as it was written. Each starts from the layouts of the `first`."""

    graph: Graph
    gaps: Sequence[Gap]
    allowed: Allowed
    first: Trial
    _made: dict[Rewrites, Trial] = field(default_factory=dict)

    @cached_property
    def curve(self) -> Curve:
        return Curve(self.gaps, known_costs(self.graph, self._known, self.first.search.resharder))

    @cached_property
    def batch_counts(self) -> list[int]:
        """The numbers of micro-batches that are worth a try."""
        batch = self._batch
        return batch.counts(self._known.shards) if batch and batch.is_separable else []

    @cached_property
    def _batch(self) -> Batch | None:
        return Batch.of(self._finder(self.graph))

    def of(self, steps: tuple[Recompute, ...], cuts: Cuts) -> Trial:
        backend = self.first.search.resharder.cluster.backend
        graph = recomputing(self.graph, self.gaps, steps)
        batch: tuple[Loop, ...] = ()
        if cuts.microbatches > 1 and self._batch:
            batch = self._batch.loops(self._finder(graph), cuts.microbatches, is_forced=False)
            graph = in_pieces(graph, batch, backend)
        wanted = self._too_large(graph, cuts.largest) if cuts.largest < math.inf else {}
        parts = loops_around(self._finder(graph), wanted, self._known.shards) if wanted else ()
        rewrites = Rewrites(steps, batch, parts)
        if rewrites == self.first.rewrites:
            return self.first
        if rewrites not in self._made:
            search = self.first.search.of(in_pieces(graph, parts, backend), self._known)
            self._made[rewrites] = Trial(rewrites, search, search.from_known())
        return self._made[rewrites]

    def _finder(self, graph: Graph) -> Finder:
        return Finder(graph, self.first.search.resharder.cluster.backend)

    @cached_property
    def _known(self) -> Known:
        return Known(self.first.search.graph, self.first.proposal.evaluation.decisions.strategies)

    def _too_large(self, graph: Graph, largest: float) -> dict[Op, int]:
        """The operations whose results are stored, and how many times too large those are."""
        devices, found = math.prod(self.first.search.resharder.sizes.values()), {}
        for op in graph.ops:
            if not op.role and kin(op) in self._stored:
                size = shard_bytes(graph, self._known, devices, op.outputs[0])
                if size > largest:
                    found[op] = math.ceil(size / largest)
        return found

    @cached_property
    def _stored(self) -> set[object]:
        buffers = self.first.proposal.evaluation.memory.buffers
        return {kin(op) for op in map(maker_of, buffers) if op}


def maker_of(buffer: Buffer) -> Op | None:
    """The operation whose result it holds, unless that is only a port."""
    producer = buffer.contents.value.producer
    return producer.op if producer and not producer.op.role else None
