"""How a value in any layout is held as an ordinary `jax.Array`, outside a manual region.

The array is the devices' shards side by side, padding and all. A partial sum has one more
dimension at the end, with an entry for each term.
"""

from __future__ import annotations

from typing import Any

from jax.sharding import PartitionSpec

from shardprop.sharding.layout import Layout, Shape, Sizes, axes_of


def stored_spec(layout: Layout) -> PartitionSpec:
    terms = Layout.plain([layout.partial]).dims if layout.partial else ()
    return Layout(layout.dims + terms).partition_spec()


def stored_shape(shape: Shape, layout: Layout, sizes: Sizes) -> Shape:
    local = layout.local_shape(shape, sizes)
    padded = tuple(n * sizes.count(axes_of(cuts)) for n, cuts in zip(local, layout.dims))
    return (*padded, sizes.count(layout.partial)) if layout.partial else padded


def unstore(x: Any, layout: Layout) -> Any:
    """One device's shard, from its block of the stored array."""
    return x.squeeze(-1) if layout.partial else x


def store(x: Any, layout: Layout) -> Any:
    return x[..., None] if layout.partial else x
