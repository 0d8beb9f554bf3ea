"""Values whose rows are all the same, so that any number of them can be made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from shardprop import compat
from shardprop.algorithms.indices import maker, scalar, stacked_source
from shardprop.ir.graph import Value


class Uniform(NamedTuple):
    """A broadcast of the `source`, whose dimensions become the `kept` ones of this `shape`."""

    source: Value
    kept: Sequence[int]
    shape: Sequence[int]
    dim: int

    @staticmethod
    def of(value: Value, dim: int) -> Uniform | None:
        if op := maker(stacked_source(value), "broadcast_in_dim"):
            kept = op.params["broadcast_dimensions"]
            is_uniform = dict(zip(kept, op.inputs[0].shape)).get(dim, 1) == 1
            return Uniform(op.inputs[0], kept, value.shape, dim) if is_uniform else None
        if (number := scalar(value)) is None:
            return None
        source = Value(compat.ShapedArray((), value.dtype), np.asarray(number, value.dtype))
        return Uniform(source, (), value.shape, dim)

    def with_rows(self, rows: int, source: Any) -> Any:
        shape = [rows if dim == self.dim else size for dim, size in enumerate(self.shape)]
        return lax.broadcast_in_dim(source, shape, self.kept)
