"""The algorithms by name, as reports and plan files give them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from shardprop.algorithms.combiner import level_of
from shardprop.algorithms.experts import without_global_sorts
from shardprop.algorithms.pages import at_owners, is_page_lookup
from shardprop.algorithms.permutations import as_sorts, sort_behind
from shardprop.algorithms.scans import in_blocks
from shardprop.ir.graph import Graph, Op
from shardprop.passes.expansions import unshare_expansions


class Algorithm(NamedTuple):
    """Attributes:
    rewrite: given a number of devices, a new graph, or None if it finds nothing to rewrite.
    suspects: the operations whose communication it might save. Unless some do communicate, it is
        not worth a second plan. With None, it saves work too, and is tried first.
    """

    rewrite: Callable[[Graph, int], Graph | None]
    suspects: Callable[[Op], object] | None = None


ALGORITHMS = {
    "no global sort": Algorithm(without_global_sorts),
    "associative scans in blocks": Algorithm(in_blocks, level_of),
    "permutations as sorts": Algorithm(as_sorts, sort_behind),
    "pages stay with their owners": Algorithm(at_owners, is_page_lookup),
}


def with_algorithms(
    graph: Graph, names: Iterable[str], devices: int
) -> tuple[Graph, tuple[str, ...]]:
    """The graph after those that apply to it, and their names."""
    applied = []
    for name in names:
        if rewritten := ALGORITHMS[name].rewrite(graph, devices):
            graph = rewritten
            applied.append(name)
    return unshare_expansions(graph) if applied else graph, tuple(applied)
