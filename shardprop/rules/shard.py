"""One device's view of an operation, once its layouts are chosen."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from shardprop import compat
from shardprop.hardware.backend import Backend
from shardprop.hardware.cluster import Send
from shardprop.ir.graph import Op
from shardprop.resharding import arrays
from shardprop.rules.vocabulary import Label
from shardprop.sharding.layout import Axes, Layout, Sizes, axes_of, positions


class Shard:
    """Shapes and axes are static. `start`, `positions` and `inside` need a running shard."""

    def __init__(
        self,
        op: Op,
        layouts: Sequence[Layout],
        assigned: Mapping[Label, Axes],
        sizes: Sizes,
        backend: Backend,
    ) -> None:
        self.op = op
        self.params = op.params
        self.layouts = layouts
        self.sizes = sizes
        self.backend = backend
        self._assigned = assigned
        self.shapes = [l.local_shape(v.shape, sizes) for l, v in zip(layouts, op.tensors)]

    def axes(self, *labels: Label) -> Axes:
        """The mesh axes that divide these factors, major first."""
        return tuple(axis for label in labels for axis in self._assigned.get(label, ()))

    def count(self, *labels: Label) -> int:
        return self.sizes.count(self.axes(*labels))

    def bytes(self, tensor: int) -> int:
        return math.prod(self.shapes[tensor]) * self.op.tensors[tensor].itemsize

    def send(self, kind: str, axes: Axes, operand_bytes: float) -> Send:
        return Send.ring(kind, axes, operand_bytes, self.sizes)

    def is_padded(self, tensor: int, dim: int) -> bool:
        parts = self.sizes.count(axes_of(self.layouts[tensor].dims[dim]))
        return self.op.tensors[tensor].shape[dim] % parts != 0

    def start(self, tensor: int, dim: int) -> Any:
        """The global index of this shard's first element along a dimension."""
        axes = axes_of(self.layouts[tensor].dims[dim])
        return lax.axis_index(axes) * self.shapes[tensor][dim] if axes else 0

    def positions(self, tensor: int, dim: int) -> Array:
        """The global index of each of this shard's elements along a dimension."""
        cuts, size = self.layouts[tensor].dims[dim], self.op.tensors[tensor].shape[dim]
        at = {axis: lax.axis_index(axis) for axis in axes_of(cuts)}
        return positions(lax.iota(np.int32, self.shapes[tensor][dim]), size, cuts, self.sizes, at)

    def fill(self, x: Array, tensor: int, dim: int, value: Any) -> Array:
        """`x` with `value` in its padding along a dimension."""
        if not self.is_padded(tensor, dim):
            return x
        real = self.positions(tensor, dim) < self.op.tensors[tensor].shape[dim]
        return arrays.keep(arrays.along(real, dim, x.shape), x, value)

    def bind(self, *operands: Any, **changes: Any) -> Any:
        """Apply the operation's own primitive, with any of its parameters changed."""
        return bind(self.op, *operands, **changes)


def bind(op: Op, *operands: Any, **changes: Any) -> Any:
    return compat.bind(op.primitive, operands, op.params | changes)
