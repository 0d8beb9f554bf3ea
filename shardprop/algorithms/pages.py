"""Attention to a pool of pages that stays where it is.

    keys, values = key_pool[table], value_pool[table]

If the pools are sharded by page, these lookups would move every page that is read. Instead each
*owner* of a part of the pools follows all the positions, with junk at those of other owners' pages.
Where positions are reduced, in the softmax and in its product with the values, the junk is left out
and the owners' results are combined.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardprop.algorithms.editor import Editor
from shardprop.algorithms.forms import as_function
from shardprop.algorithms.indices import plain
from shardprop.ir.graph import Block, Graph, Op, Value
from shardprop.passes.rows import factors_at
from shardprop.passes.scope import Scope
from shardprop.resharding import arrays
from shardprop.rules.reductions import identity
from shardprop.rules.shard import bind

_COMBINING = {"reduce_sum": "sum", "dot_general": "sum", "reduce_max": "max", "reduce_min": "min"}

# For each dimension of the table, the value's that goes along it. That may be longer, as positions
# are than pages. None where the table's has size 1.
_Dims = tuple[int | None, ...]


def at_owners(graph: Graph, devices: int) -> Graph | None:
    if not any(_readings(block) for block in graph.body.blocks()):
        return None
    editor = Editor(graph)
    for block in editor.blocks:
        for reading in _readings(block):
            _Owners(editor, reading, devices).replace()
    return editor.finish()


def is_page_lookup(op: Op) -> bool:
    """Whether it takes whole slices of a pool, along one dimension."""
    if op.name != "gather" or math.prod(op.inputs[1].shape[-2:]) == 1:
        return False
    numbers, pool = op.params["dimension_numbers"], op.inputs[0].shape
    indexed = tuple(numbers.start_index_map)
    page = tuple(1 if dim in indexed else size for dim, size in enumerate(pool))
    is_plain = len(indexed) == 1 and tuple(numbers.collapsed_slice_dims) == indexed
    return (
        is_plain and not numbers.operand_batching_dims and tuple(op.params["slice_sizes"]) == page
    )


def _paged_dim(lookup: Op) -> int:
    return lookup.params["dimension_numbers"].start_index_map[0]


@dataclass
class _Reading:
    """The lookups by one table, and all that follows until its last dimension is reduced."""

    lookups: Sequence[Op]
    ops: list[Op] = field(default_factory=list)
    reductions: list[Op] = field(default_factory=list)
    dims: dict[Value, _Dims] = field(default_factory=dict)

    def follows(self, block: Block) -> bool:
        """Whether it is all understood, and ends in a product."""
        for op in block.ops:
            read = {index: self.dims[x] for index, x in enumerate(op.inputs) if x in self.dims}
            if op in self.lookups and not read:
                offsets, table = op.params["dimension_numbers"].offset_dims, op.inputs[1].shape
                others = [dim for dim in range(len(op.outputs[0].shape)) if dim not in offsets]
                self.dims[op.outputs[0]] = tuple(
                    d if n > 1 else None for d, n in zip(others, table)
                )
            elif read and not self._take_in(op, read):
                return False
        is_closed = not any(use.value in self.dims for use in block.results)
        return is_closed and any(op.name == "dot_general" for op in self.reductions)

    def _take_in(self, op: Op, read: dict[int, _Dims]) -> bool:
        if op.ports or op.pins or op.outside or op.has_effects or len(op.outputs) != 1:
            return False
        along = [_onward(op, dict(zip(read, dims))) for dims in zip(*read.values())]
        if None in along:
            return False
        results = tuple((each or {}).get(len(op.inputs)) for each in along)
        if not any(each and result is None for each, result in zip(along, results)):
            self.ops.append(op)
            self.dims[op.outputs[0]] = results
            return True
        # Junk times a zero could be NaN, so both operands of a product must be masked.
        self.reductions.append(op)
        return op.name in _COMBINING and len(read) == len(op.inputs) and results[-1] is None


def _onward(op: Op, dims: dict[int, int | None]) -> dict[int, int] | None:
    """Where one of the table's dimensions lies in each tensor, given that of some operands."""
    tensor, dim = next(iter(dims.items()))
    if dim is None:
        return {}
    for factor in factors_at(op, tensor, dim):
        found = {x.tensor: x.dim for x in factor.places if x.runs == 1}
        is_kept = len(op.inputs) in found and not (factor.exchanges or factor.ordered)
        size = op.inputs[tensor].shape[dim]
        grows = is_kept and op.outputs[0].shape[found[len(op.inputs)]] % size == 0
        is_reduced = op.name in _COMBINING and len(op.inputs) not in found
        if found.items() >= dims.items() and (grows or is_reduced):
            return found
    return None


def _readings(block: Block) -> list[_Reading]:
    by_table: dict[object, list[Op]] = {}
    for op in filter(is_page_lookup, block.ops):
        pages = op.inputs[0].shape[_paged_dim(op)]
        by_table.setdefault((plain(op.inputs[1]), op.inputs[1].shape, pages), []).append(op)
    readings = [_Reading(lookups) for lookups in by_table.values() if len(lookups) > 1]
    return [reading for reading in readings if reading.follows(block)]


@dataclass(repr=False)
class _Owners:
    """Each of a reading's values gets a first dimension, for the owner."""

    editor: Editor
    reading: _Reading
    count: int
    _owned: dict[Value, Value] = field(default_factory=dict)

    def replace(self) -> None:
        reading = self.reading
        for op in reading.lookups:
            scope = self.editor.before(op)
            self._owned[op.outputs[0]] = scope.call(partial(self._look_up, op), *op.inputs)
        for op in reading.ops:
            self._owned[op.outputs[0]] = self._for_each(self.editor.before(op), op, op.inputs)
        for op in reading.reductions:
            scope, operation = self.editor.before(op), _COMBINING[op.name]
            table = reading.lookups[0].inputs[1]
            masked = [
                scope.call(partial(self._masked, operation, reading.dims[x]), table, self._owned[x])
                for x in op.inputs
            ]
            each = scope.call(jax.vmap(as_function(op)), *masked)
            combine = {"sum": lax.reduce_sum, "max": lax.reduce_max, "min": lax.reduce_min}
            self.editor.replace(op, [scope.call(partial(combine[operation], axes=[0]), each)])

    def _for_each(self, scope: Scope, op: Op, operands: Sequence[Value]) -> Value:
        mapped = tuple(0 if x in self._owned else None for x in operands)
        operands = [self._owned.get(x, x) for x in operands]
        return scope.call(jax.vmap(as_function(op), mapped), *operands, like=op.outputs)

    def _located(self, table: Array) -> tuple[Array, Array, int]:
        """Each entry's owner and its place there, and how many pages an owner has."""
        lookup = self.reading.lookups[0]
        pages = lookup.inputs[0].shape[_paged_dim(lookup)]
        share, last = math.ceil(pages / self.count), min(pages - 1, jnp.iinfo(table.dtype).max)
        clamped = jnp.clip(table, 0, last).astype(np.int32)
        return lax.div(clamped, np.int32(share)), lax.rem(clamped, np.int32(share)), share

    def _look_up(self, op: Op, pool: Array, table: Array) -> Array:
        dim, (owners, places, share) = _paged_dim(op), self._located(table)
        parts = arrays.pad(pool, dim, 0, self.count * share - pool.shape[dim])
        parts = parts.reshape(*pool.shape[:dim], self.count, share, *pool.shape[dim + 1 :])
        if op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            places = jnp.where((table < 0) | (table >= pool.shape[dim]), share, places)

        def look_up(part: Array, owner: Array) -> Array:
            own = jnp.where(owners == owner, places, 0)  # junk is one page, which a cache holds
            return bind(op, part, own, unique_indices=False, indices_are_sorted=False)

        return jax.vmap(look_up, (dim, 0))(parts, lax.iota(np.int32, self.count))

    def _masked(self, operation: str, dims: _Dims, table: Array, x: Array) -> Array:
        owners = self._located(table)[0][..., 0]
        owners = lax.squeeze(owners, [index for index, dim in enumerate(dims) if dim is None])
        kept = [dim + 1 for dim in dims if dim is not None]
        for index, dim in enumerate(kept):
            owners = jnp.repeat(owners, x.shape[dim] // owners.shape[index], index)
        owners = lax.broadcast_in_dim(owners.transpose(np.argsort(kept)), x.shape, sorted(kept))
        is_own = owners == lax.broadcasted_iota(np.int32, x.shape, 0)
        return arrays.keep(is_own, x, identity(operation, x.dtype))
