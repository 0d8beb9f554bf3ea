"""Gathers and scatters at constant, regular indices, as slices and updates.

`u.at[1:-1].set(v)`, `u.at[::2].add(v)` and `u[(arange(n) + 1) % n]` all trace to lookups, which
could go anywhere. As slices, they need only their neighbours.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from shardprop.frontend.builder import Builder
from shardprop.ir.graph import Value

# All are guesses. Three stretches cover a shift that wraps or clips at both ends, and a longer step
# reads too little of the operand to pay for slices of it.
_MOST_STRETCHES = 3
_MOST_STEP = 8
_LEAST_SHARE = 1 / 16  # of the operand; a smaller lookup is cheap as it is


class Stretch(NamedTuple):
    """The indices from `offset` on are `places`."""

    offset: int
    places: range


class Grid(NamedTuple):
    """The stretches along each of an operand's dimensions, and their order in the windows."""

    stretches: list[list[Stretch]]
    order: list[int]

    @staticmethod
    def find(
        x: Value,
        windows: Sequence[int],
        columns: Mapping[int, np.ndarray],
        window: Sequence[int],
        flat: Sequence[int],
        offsets: Sequence[int],
    ) -> Grid | None:
        """`columns` has the indices for each indexed dimension.

        `windows` is the shape of all that is read or written. Its dimensions at `offsets` are
        those of one `window`, less the `flat` ones.
        """
        batch = [d for d in range(len(windows)) if d not in offsets]
        owners = dict(zip(offsets, (d for d in range(len(x.shape)) if d not in flat)))
        stretches = [[Stretch(0, range(size))] for size in window]
        for dim, column in columns.items():
            column = _without_repeats(column)
            along = [batch[d] for d, size in enumerate(column.shape) if size > 1]
            if column.min() < 0 or column.max() > x.shape[dim] - window[dim]:
                return None
            if not along:
                stretches[dim] = [Stretch(0, range(column.item(), column.item() + window[dim]))]
            elif len(along) > 1 or along[0] in owners or dim not in flat:
                return None
            elif found := _stretches(column.ravel().astype(np.int64)):
                stretches[dim], owners[along[0]] = found, dim
            else:
                return None
        grid = Grid(stretches, [owners[d] for d in sorted(owners)])
        grid.order.extend(d for d in range(len(x.shape)) if d not in owners.values())
        one_box = all(len(each) == 1 and each[0].places.step == 1 for each in stretches)
        size = math.prod(grid.shape)
        return (
            grid
            if size == math.prod(windows) and (one_box or size >= _LEAST_SHARE * x.size)
            else None
        )

    @property
    def shape(self) -> list[int]:
        return [sum(len(stretch.places) for stretch in each) for each in self.stretches]

    def read(self, builder: Builder, x: Value, shape: Sequence[int]) -> list[Value]:
        def read(x: Any) -> Any:
            for dim, each in enumerate(self.stretches):
                parts = [lax.slice_in_dim(x, p.start, p[-1] + 1, p.step, dim) for _, p in each]
                x = lax.concatenate(parts, dim)
            return lax.reshape(lax.transpose(x, self.order), shape)

        return builder.call(read, x)

    def write(
        self, builder: Builder, x: Value, updates: Value, combine: Callable[[Any, Any], Any]
    ) -> list[Value] | None:
        boxes = list(itertools.product(*self.stretches))
        strided = any(stretch.places.step > 1 for box in boxes for stretch in box)
        keys = jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)  # which JAX cannot pad
        if len(boxes) > _MOST_STRETCHES + 1 or (strided and keys):
            return None

        def write(x: Any, updates: Any) -> Any:
            updates = lax.reshape(updates, [self.shape[d] for d in self.order])
            updates = lax.transpose(updates, np.argsort(self.order).tolist())
            for box in boxes:
                part = updates[tuple(slice(at, at + len(places)) for at, places in box)]
                x = _write_box(x, part, [stretch.places for stretch in box], combine)
            return x

        return builder.call(write, x, updates)


def _without_repeats(column: np.ndarray) -> np.ndarray:
    for dim in range(column.ndim):
        if (column == (first := column.take([0], dim))).all():
            column = first
    return column


def _stretches(indices: np.ndarray) -> list[Stretch] | None:
    found, offset, steps = list[Stretch](), 0, np.diff(indices)
    while offset < len(indices):
        if len(found) == _MOST_STRETCHES:
            return None
        start, step, count = int(indices[offset]), 1, 1
        if offset < len(steps) and 0 < steps[offset] <= _MOST_STEP:
            step = int(steps[offset])
            count += int(np.append(steps[offset:] != step, True).argmax())
        found.append(Stretch(offset, range(start, start + count * step, step)))
        offset += count
    return found


def _write_box(x: Any, new: Any, box: Sequence[range], combine: Callable[[Any, Any], Any]) -> Any:
    if all(places.step == 1 for places in box):
        corner = [places.start for places in box]
        new = combine(lax.dynamic_slice(x, corner, new.shape), new)
        return lax.dynamic_update_slice(x, new, corner)
    widths = [(p.start, size - 1 - p[-1], p.step - 1) for p, size in zip(box, x.shape)]
    new = combine(x, lax.pad(new, lax.full_like(x, 0, shape=()), widths))
    for dim, places in enumerate(box):
        if len(places) < x.shape[dim]:
            at = lax.broadcasted_iota(np.int32, x.shape, dim) - places.start
            inside = (at >= 0) & (at < len(places) * places.step)
            new = lax.select(inside & (lax.rem(at, np.int32(places.step)) == 0), new, x)
    return new
