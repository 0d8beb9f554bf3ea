"""The changes to a graph that save memory, as plain data, and making them."""

from __future__ import annotations

from typing import NamedTuple

from shardprop.hardware.backend import Backend
from shardprop.ir.graph import Graph
from shardprop.pieces.part import Loop
from shardprop.pieces.rewrite import in_pieces
from shardprop.remat.curve import Recompute
from shardprop.remat.gaps import gaps_of
from shardprop.remat.rewrite import recomputing


class Rewrites(NamedTuple):
    """They are made in this order, and each refers to the graph that the one before left."""

    recompute: tuple[Recompute, ...] = ()
    batch: tuple[Loop, ...] = ()  # at most one
    parts: tuple[Loop, ...] = ()

    def applied(self, graph: Graph, backend: Backend) -> Graph:
        if self.recompute:
            graph = recomputing(graph, gaps_of(graph), self.recompute)
        return in_pieces(in_pieces(graph, self.batch, backend), self.parts, backend)
