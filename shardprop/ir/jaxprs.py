"""Questions about whole jaxprs: the function's own, and those that some operations still hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from jax.sharding import Mesh, NamedSharding

from shardprop import compat


def equations(jaxpr: Any, times: int = 1) -> Iterator[tuple[Any, int]]:
    """A jaxpr's equations at any depth, each with how often its scans repeat it."""
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        yield eqn, times
        for inner in compat.jaxprs_in_params(eqn.params):
            yield from equations(inner, times * eqn.params.get("length", 1))


def flops_of(jaxpr: Any) -> float:
    """Of a jaxpr's products, and of the kernels in it that estimate their own."""
    total = 0.0
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        name, params = eqn.primitive.name, eqn.params
        inside = [flops_of(inner) for inner in compat.jaxprs_in_params(params)]
        if name == "pallas_call":
            grid = [size for size in params["grid_mapping"].grid if isinstance(size, int)]
            estimate = params["cost_estimate"]
            total += estimate.flops if estimate else math.prod(grid) * sum(inside)
        elif name == "cond":
            total += max(inside)
        else:
            total += _product_flops(eqn) + params.get("length", 1) * sum(inside)
    return total


def _product_flops(eqn: Any) -> float:
    name, params = eqn.primitive.name, eqn.params
    if name not in ("dot_general", "ragged_dot_general", "conv_general_dilated"):
        return 0
    x, y, result = eqn.invars[0].aval, eqn.invars[1].aval, eqn.outvars[0].aval
    if name == "conv_general_dilated":
        return 2 * result.size * y.size / max(y.shape[params["dimension_numbers"].rhs_spec[0]], 1)
    numbers = (
        params.get("dimension_numbers")
        or params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    )
    return 2 * result.size * math.prod(x.shape[dim] for dim in numbers[0][0])


def mesh_named_in(closed: Any) -> Mesh | None:
    """The first mesh of devices that a `shard_map`, a sharding or a closed-over array names."""
    consts = [x for x in compat.open_jaxpr(closed)[1] if not isinstance(x, compat.Tracer)]
    params = (param for eqn in distinct_equations(closed) for param in eqn.params.values())
    for thing in itertools.chain(params, (getattr(x, "sharding", None) for x in consts)):
        for each in thing if isinstance(thing, tuple) else [thing]:
            mesh = each.mesh if isinstance(each, NamedSharding) else each
            if isinstance(mesh, Mesh) and not mesh.empty:
                return mesh
    return None


def distinct_equations(closed: Any) -> Iterator[Any]:
    """A jaxpr's equations at any depth, with those of a function once, however often it is
    called."""
    pending, seen = [compat.open_jaxpr(closed)[0]], set()
    for jaxpr in pending:
        for eqn in jaxpr.eqns:
            yield eqn
            for inner in compat.jaxprs_in_params(eqn.params):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner)


def count_equations(closed: Any) -> int:
    """How many there would be with every call inlined, found without inlining any."""
    counts: dict[int, int] = {}

    def count(jaxpr: Any) -> int:
        if id(jaxpr) not in counts:
            calls = [[*compat.jaxprs_in_params(eqn.params)] for eqn in jaxpr.eqns]
            counts[id(jaxpr)] = sum(sum(map(count, inner)) if inner else 1 for inner in calls)
        return counts[id(jaxpr)]

    return count(compat.open_jaxpr(closed)[0])
