"""Rewrites of dynamic slices and updates, whose starts are often known before the program runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shardprop.frontend.builder import Builder, Rewrite
from shardprop.frontend.slices import is_join, join, static_slice
from shardprop.frontend.stencils import write_back
from shardprop.ir.constants import known
from shardprop.ir.graph import Value


def _known_starts(x: Value, starts: Sequence[Value], sizes: Sequence[int]) -> list[int | None]:
    """Each start that is known, clamped as XLA clamps it."""
    found = []
    for start, size, whole in zip(starts, sizes, x.shape):
        at = 0 if size == whole else known(start)
        found.append(None if at is None else min(max(int(at), 0), whole - size))
    return found


def _dynamic_slice(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value] | None:
    sizes = eqn.params["slice_sizes"]
    starts = [at for at in _known_starts(inputs[0], inputs[1:], sizes) if at is not None]
    if len(starts) < len(sizes) or 0 in sizes:
        return None
    return [static_slice(builder, inputs[0], starts, sizes)]


def _dynamic_update(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value]:
    x, update, *indices = inputs
    dims = [d for d, size in enumerate(x.shape) if update.shape[d] != size]
    if not dims or not update.size:
        return [x if dims else update]
    starts = _known_starts(x, indices, update.shape)
    corner = [start for start in starts if start is not None]
    if len(corner) == len(starts):
        if written := write_back(builder, x, update, corner):
            return [written]
        # A small update stays an update, which XLA does in place.
        dim, *others = dims
        if not others and (2 * update.size >= x.size or is_join(x, dim)):
            start, end = corner[dim], corner[dim] + update.shape[dim]
            ranges = [(x, 0, start), (update, 0, end - start), (x, end, x.shape[dim] - end)]
            return join(builder, dim, [ranges])
    return builder.emit("update", inputs, [x.like()], starts=tuple(starts))


REWRITES: dict[str, Rewrite] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
}
