"""Which finer meshes a graph must, or may, be planned on."""

from __future__ import annotations

from collections.abc import Iterator

from shardprop import compat
from shardprop.ir.graph import Graph, Op
from shardprop.sharding.layout import Sizes
from shardprop.sharding.mesh import MOST_AXES

# Of the operations that XLA partitions, those that do not care what the axes are called. The rest
# hold a mesh, as a Ref does, or code that may name one, as `custom_partitioning` does.
_ON_ANY_MESH = {
    "pure_callback",
    "io_callback",
    "debug_callback",
    "debug_print",
    "check",
    "random_poisson",
    "rng_uniform",
}


def wanting_one_mesh(graph: Graph) -> Iterator[Op]:
    """Beside these, `jax.jit` must be given arguments and results on the program's own mesh."""
    for op in graph.ops:
        if not op.blocks and (op.outside or compat.wants_one_mesh(op.primitive, op.params)):
            yield op


def obstacle(graph: Graph, finer: bool) -> Op | None:
    """An operation that keeps the axes whole. `finer` says whether arguments and results can all
    be given on a finer mesh."""
    for op in wanting_one_mesh(graph):
        if not finer or (op.outside and op.name not in _ON_ANY_MESH):
            return op
    return None


def pinned_mesh(graph: Graph, sizes: Sizes) -> Sizes | None:
    """The coarsest that has the sub-axes of all pins, if there is one."""
    found = sizes.split(
        {axis: None for op in graph.nodes for pin in op.pins for axis in pin.layout.axes}
    )
    return found if found and len(found.sharding_axes) <= MOST_AXES else None


def conflict(graph: Graph, whole: Sizes, finer: bool) -> str:
    """Why no one mesh suits both the pins and the operations. Empty if one does."""
    sizes = pinned_mesh(graph, whole)
    if sizes is None:
        return (
            f"split {whole} in ways that do not fit together, or into more than {MOST_AXES} axes. "
            "Leave some of them to sp.AUTO."
        )
    if sizes != whole and (op := obstacle(graph, finer)):
        return (
            f"are on the finer mesh {sizes}, but its {op.name} at {op.origin.source()} needs "
            f"{whole}. Give them on that mesh, or as sp.AUTO."
        )
    return ""
