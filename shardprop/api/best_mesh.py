"""`sp.best_mesh`: which arrangement of a number of devices suits a function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from shardprop.api.jit import jit
from shardprop.api.pins import ByPath
from shardprop.api.plan import Plan
from shardprop.errors import MemoryLimitError, ShardingError

_DEFAULT_AXES = "data", "model"


def best_mesh(
    fn: Callable[..., Any],
    *args: Any,
    devices: int,
    axis_names: Sequence[str] | None = None,
    **jit_options: Any,
) -> list[tuple[dict[str, int], Plan]]:
    """Mesh shapes with their plans, the fastest modelled step first. It needs no devices.

    `axis_names` go from the slowest links to the fastest. By default they are "data" and
    "model", or the axes that the shardings name if those are others. Shapes for which no plan
    fits in memory are left out. The other options are those of `sp.jit`.
    """
    if not isinstance(devices, int) or devices < 1 or "mesh" in jit_options:
        raise ShardingError(
            f"best_mesh takes a positive number of devices and no mesh, not devices={devices!r}."
        )
    named = dict.fromkeys(
        _named_axes([jit_options.get(key) for key in ("in_shardings", "out_shardings")])
    )
    names = tuple(axis_names or (_DEFAULT_AXES if set(named) <= set(_DEFAULT_AXES) else named))
    ranked, failures = [], []
    for shape in _factorisations(devices, len(names)):
        mesh = AbstractMesh(shape, names, (AxisType.Auto,) * len(names))
        try:
            ranked.append((dict(zip(names, shape)), jit(fn, mesh=mesh, **jit_options).plan(*args)))
        except MemoryLimitError as failure:
            failures.append(failure)
    if not ranked:
        raise MemoryLimitError(
            f"No mesh of {devices} devices fits. On the first one tried: {failures[0]}"
        )
    return sorted(ranked, key=lambda pair: pair[1].seconds)


def _named_axes(prefix: Any) -> Iterator[str]:
    for leaf in jax.tree.leaves(prefix):
        if isinstance(leaf, ByPath):
            yield from _named_axes(list(leaf.specs.values()))
        elif isinstance(leaf, PartitionSpec):
            yield from (axis for axis in jax.tree.leaves(leaf.partitions) if isinstance(axis, str))


def _factorisations(count: int, parts: int) -> Iterator[tuple[int, ...]]:
    if parts == 1:
        yield (count,)
        return
    for size in range(count, 0, -1):
        if count % size == 0:
            yield from ((size, *rest) for rest in _factorisations(count // size, parts - 1))
