"""Rewrites of gathers and scatters whose indices are partly known.

One constant index is a static slice or update, as in `u.at[1:-1].set(v)`. An `arange` index is a
batch dimension, as in `x[arange(n), i]`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from shardprop.graph.builder import Builder, Rewrite
from shardprop.graph.constants import known
from shardprop.graph.ir import Value
from shardprop.graph.slices import static_slice

_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "scatter": lambda old, new: new,
    "scatter-add": lax.add,
    "scatter-sub": lax.sub,
    "scatter-mul": lax.mul,
    "scatter-min": lax.min,
    "scatter-max": lax.max,
}


def window_shape(numbers: Any, operand: Value, updates: Value) -> list[int]:
    """The extent of one update of a scatter, along each dimension of its operand."""
    sizes = (updates.shape[d] for d in numbers.update_window_dims)
    flat = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    return [1 if d in flat else next(sizes) for d in range(len(operand.shape))]


def _corner(
    x: Value, indices: Value, dims: Sequence[int], window: Sequence[int]
) -> list[int] | None:
    """Where the window lies, if there is only one, at a constant place within `x`."""
    if indices.size != len(dims) or 0 in window or (contents := known(indices)) is None:
        return None
    at = dict(zip(dims, np.broadcast_to(contents, indices.shape).ravel().tolist()))
    corner = [at.get(d, 0) for d in range(len(x.shape))]
    return corner if all(0 <= c <= n - w for c, n, w in zip(corner, x.shape, window)) else None


def _counting_dim(column: Value) -> int | None:
    """The dimension along which a column of indices is an `arange`."""
    contents = known(column)
    if contents is None or contents.size < 2 or contents.size not in contents.shape:
        return None
    counts = np.array_equal(contents.ravel(), np.arange(contents.size))
    return contents.shape.index(contents.size) if counts else None


def _batched(
    builder: Builder, x: Value, indices: Value, numbers: Any, fields: tuple[str, str, str]
) -> tuple[Value, Any] | None:
    """The indices and dimension numbers once `arange` columns have become batch dimensions."""
    indexed, flat, paired = (getattr(numbers, name) for name in fields)
    join = indices.producer and indices.producer.op
    if not join or join.name != "join" or join.params["dim"] != len(indices.shape) - 1:
        return None
    pieces, *others = join.params["pieces"]
    if others or any(p.operand is None or join.inputs[p.operand].shape[-1] != 1 for p in pieces):
        return None
    columns = {dim: join.inputs[piece.operand] for dim, piece in zip(indexed, pieces)}
    found: dict[int, int] = {}
    for dim, column in columns.items():
        along = _counting_dim(column)
        if along is None or along in (*paired, *found.values()) or len(found) + 1 == len(columns):
            continue
        if dim in flat and x.shape[dim] == indices.shape[along]:
            found[dim] = along
    if not found:
        return None
    rest = {dim: column for dim, column in columns.items() if dim not in found}
    (indices,) = builder.call(lambda *c: lax.concatenate(c, c[0].ndim - 1), *rest.values())
    pairs = sorted((dict(zip(numbers.operand_batching_dims, paired)) | found).items())
    operand_dims, index_dims = zip(*pairs)
    changed = tuple(rest), tuple(d for d in flat if d not in found), index_dims
    return indices, numbers._replace(
        **dict(zip(fields, changed)), operand_batching_dims=operand_dims
    )


def _gather(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value] | None:
    (x, indices), numbers = inputs, eqn.params["dimension_numbers"]
    window, shape = eqn.params["slice_sizes"], eqn.outvars[0].aval.shape
    if corner := _corner(x, indices, numbers.start_index_map, window):
        return builder.call(
            lambda x: lax.reshape(x, shape), static_slice(builder, x, corner, window)
        )
    fields = "start_index_map", "collapsed_slice_dims", "start_indices_batching_dims"
    if found := _batched(builder, x, indices, numbers, fields):
        return builder.keep(
            eqn, [x, found[0]], dimension_numbers=found[1], indices_are_sorted=False
        )
    return None


def _scatter(name: str, builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value] | None:
    (x, indices, updates), numbers = inputs, eqn.params["dimension_numbers"]
    window = window_shape(numbers, x, updates)
    corner = _corner(x, indices, numbers.scatter_dims_to_operand_dims, window)
    applies = name == "scatter" and eqn.params["update_jaxpr"] is not None
    if corner and not applies and (name == "scatter" or x.dtype != bool):

        def update(x: Any, new: Any) -> Any:
            new = _COMBINE[name](lax.dynamic_slice(x, corner, window), new.reshape(window))
            return lax.dynamic_update_slice(x, new, corner)

        return builder.call(update, x, updates)
    fields = "scatter_dims_to_operand_dims", "inserted_window_dims", "scatter_indices_batching_dims"
    if found := _batched(builder, x, indices, numbers, fields):
        changes = {"dimension_numbers": found[1], "indices_are_sorted": False}
        return builder.keep(eqn, [x, found[0], updates], **changes)
    return None


REWRITES: dict[str, Rewrite] = {
    "gather": _gather,
    **{name: partial(_scatter, name) for name in _COMBINE},
}
