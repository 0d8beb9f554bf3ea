"""The changes to a graph that save memory, traffic or work, as plain data, and making them."""

from __future__ import annotations

import math
from typing import NamedTuple

from shardprop.algorithms.catalogue import with_algorithms
from shardprop.hardware.cluster import Cluster
from shardprop.ir.graph import Graph
from shardprop.pieces.part import Loop
from shardprop.pieces.rewrite import in_pieces
from shardprop.pipeline.rewrite import in_stages, stacked
from shardprop.pipeline.timetable import Pipeline
from shardprop.remat.curve import Recompute
from shardprop.remat.gaps import gaps_of
from shardprop.remat.rewrite import recomputing


class Rewrites(NamedTuple):
    """The `algorithms` are applied first, and the others in this order. Each refers to the graph
    that the one before left. With a `pipeline`, that is `stacked` before anything is recomputed."""

    recompute: tuple[Recompute, ...] = ()
    batch: tuple[Loop, ...] = ()  # at most one
    parts: tuple[Loop, ...] = ()
    pipeline: Pipeline | None = None
    algorithms: tuple[str, ...] = ()

    @property
    def microbatches(self) -> int:
        if self.pipeline:
            return self.pipeline.microbatches
        return self.batch[0].count if self.batch else 1

    def applied(self, graph: Graph, cluster: Cluster) -> Graph:
        graph, _ = with_algorithms(graph, self.algorithms, math.prod(cluster.sizes.values()))
        if self.pipeline:
            graph = stacked(graph, cluster).finder.graph
        if self.recompute:
            graph = recomputing(graph, gaps_of(graph), self.recompute)
        graph = in_pieces(graph, self.batch, cluster.backend)
        graph = in_pieces(graph, self.parts, cluster.backend)
        return in_stages(graph, self.pipeline, cluster) if self.pipeline else graph
