"""Finds the values whose rows are in the order of a sort, where nothing depends on that order.

    order = argsort(experts)                        the sort
    rows = x[order // 2]                            sorted, like the order itself
    rows = tanh(ragged_dot(rows, w, sizes))         sorted, and *computed by experts*
    y = rows[argsort(order)]                        an *exit*: its result is not sorted

Row `i` of each sorted value is some function of what went into the sort as row `order[i]`. So it
can be computed in any other order, and each exit gives what it gave.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from shardprop.algorithms.indices import bounds, counting, maker, plain, scalar, stacked_source
from shardprop.algorithms.uniform import Uniform
from shardprop.ir.graph import Block, Op, Value
from shardprop.passes.rows import factors_at, row_dims
from shardprop.rules.vocabulary import Terms

RAGGED = "ragged_dot_general"


class Sorted(NamedTuple):
    """Attributes:
    by_experts: whether it follows from a ragged product.
    by_row: whether it follows from more than the sort's keys, such as from the order.
    """

    by_experts: bool
    by_row: bool


@dataclass(eq=False)
class SortedRows:
    """All that follows from one sort. `experts` is 0 if it feeds no ragged product."""

    sort: Op
    values: dict[Value, Sorted] = field(default_factory=dict)  # producers first
    exits: list[Op] = field(default_factory=list)
    experts: int = 0
    _inverses: set[Value] = field(default_factory=set)

    @staticmethod
    def of(sort: Op, blocks: list[Block]) -> SortedRows:
        """`blocks` are the sort's own, and then those that may read its values from stacks."""
        found = SortedRows(sort)
        for index, value in enumerate(sort.outputs):
            found.values[value] = Sorted(by_experts=False, by_row=index > 0)
        for block in blocks:
            for op in block.ops:
                if not (op is sort or op.ports or op.has_effects or op.outside or op.pins):
                    found._visit(op)
        return found

    @property
    def keys(self) -> Value:
        return self.sort.inputs[0]

    def get(self, value: Value) -> Sorted | None:
        return self.values.get(stacked_source(value))

    def is_order(self, value: Value) -> bool:
        payloads = dict(zip(self.sort.outputs[1:], self.sort.inputs[1:]))
        return (source := payloads.get(plain(value))) is not None and self._counts_rows(source)

    def is_inverse(self, value: Value) -> bool:
        return bool(self._inverses) and plain(value) in self._inverses

    def _counts_rows(self, value: Value) -> bool:
        return counting(value) == (1, self.keys.size)

    def _visit(self, op: Op) -> None:
        read = [index for index, value in enumerate(op.inputs) if self.get(value)]
        if len(op.inputs) > 1 and is_row_lookup(op) and self.is_inverse(op.inputs[1]):
            self._through_inverse(op, read)
        elif not read:
            return
        elif inverse := self._inverse_made_by(op):
            self._inverses.add(inverse)
        elif op.name == RAGGED:
            self._ragged(op, read)
        elif (dims := row_dims(op, read[0], 0)) and self._has_all_rows(op, dims, read):
            facts = [self.values[stacked_source(op.inputs[index])] for index in read]
            self.values |= dict.fromkeys(op.outputs, Sorted(*map(any, zip(*facts))))
        elif self._is_unordered(op, read):
            self.exits.append(op)

    def _through_inverse(self, op: Op, read: list[int]) -> None:
        """A lookup by it undoes the sort. A scatter by it, as in that lookup's gradient, sorts."""
        if len(op.inputs[0].shape) and op.inputs[0].shape[0] == self.keys.size:
            if op.name == "gather" and read == [0]:
                self.exits.append(op)
            elif op.name != "gather" and not read and overwrites(op):
                self.values[op.outputs[0]] = Sorted(by_experts=False, by_row=True)

    def _inverse_made_by(self, op: Op) -> Value | None:
        if op.name == "sort" and len(op.inputs) == 2 and op.params["num_keys"] == 1:
            is_argsort = op.inputs[0].shape == self.keys.shape and self.is_order(op.inputs[0])
            return op.outputs[1] if is_argsort and self._counts_rows(op.inputs[1]) else None
        if op.name != "gather" and is_row_lookup(op) and op.outputs[0].shape == self.keys.shape:
            is_scatter = overwrites(op) and self.is_order(op.inputs[1])
            return op.outputs[0] if is_scatter and self._counts_rows(op.inputs[2]) else None
        return None

    def _has_all_rows(self, op: Op, dims: dict[int, int], read: list[int]) -> bool:
        """Whether just these tensors have a row for each key, in their first dimension."""
        rows = self.keys.size
        return dims.keys() >= set(read) and all(
            dim == 0
            and op.tensors[tensor].shape[0] == rows
            and (
                tensor >= len(op.inputs) or tensor in read or bool(Uniform.of(op.inputs[tensor], 0))
            )
            for tensor, dim in dims.items()
        )

    def _is_unordered(self, op: Op, read: list[int]) -> bool:
        """Whether it adds the rows up, or puts each back in its place."""
        if op.name == "scatter":
            is_plain = is_row_lookup(op) and overwrites(op) and read == [1, 2]
            return is_plain and self.is_order(op.inputs[1])
        return any(
            factor.terms is Terms.ADDED
            and not (factor.ordered or factor.exchanges)
            and self._has_all_rows(op, {x.tensor: x.dim for x in factor.places}, read)
            for factor in factors_at(op, read[0], 0)
        )

    def _ragged(self, op: Op, read: list[int]) -> None:
        """Rows times their experts' weights, or the gradient of those weights."""
        numbers, (rows, other, sizes) = op.params["ragged_dot_dimension_numbers"], op.inputs
        (contracted, _), (batch, _) = numbers.dot_dimension_numbers
        form = len(rows.shape), len(other.shape), *contracted, *numbers.rhs_group_dimensions
        is_plain = not batch and op.params["group_offset"] is None and len(sizes.shape) == 1
        if not is_plain or tuple(numbers.lhs_ragged_dimensions) != (0,):
            return
        if self.experts not in (0, sizes.size) or not self._are_counts(sizes):
            return
        if form == (2, 3, 1, 0) and read == [0]:
            self.values[op.outputs[0]] = Sorted(by_experts=True, by_row=True)
        elif form == (2, 2, 0) and numbers.dot_dimension_numbers[0][1][0] == 0:
            if not self._has_all_rows(op, {0: 0, 1: 0}, read):
                return
            self.exits.append(op)
        else:
            return
        self.experts = sizes.size

    def _are_counts(self, sizes: Value) -> bool:
        """Whether group `e` is just the rows with key `e`. Rows with larger keys than the last may
        be in no group, and those with negative ones in the first."""
        counted = _counted(sizes, self.keys.size)
        if counted is None or not jnp.issubdtype(self.keys.dtype, np.integer):
            return False
        keys = plain(self.keys), self.sort.outputs[0]
        if op := maker(counted, "max"):  # as in `jnp.bincount`
            return any(scalar(x) == 0 and plain(y) in keys for x, y in (op.inputs, op.inputs[::-1]))
        return counted in keys and bounds(self.keys).least >= 0


def sorts_in(block: Block) -> Iterator[Op]:
    """Those of one vector of keys, with something carried along."""
    for op in block.ops:
        is_sort = op.name == "sort" and op.params["num_keys"] == 1 < len(op.inputs)
        if is_sort and len(op.inputs[0].shape) == 1 and op.inputs[0].size > 1:
            yield op


def is_row_lookup(op: Op) -> bool:
    """Whether it is `x[indices]` or `x.at[indices]`, for a vector of indices."""
    if op.name not in ("gather", "scatter", "scatter-add") or op.inputs[1].shape[1:] != (1,):
        return False
    numbers, table = op.params["dimension_numbers"], op.inputs[0]
    rows = op.outputs[0] if op.name == "gather" else op.inputs[2]
    windows, flat, indexed, *batching = map(tuple, numbers)
    whole_rows = rows.shape[1:] == table.shape[1:] and windows == tuple(range(1, len(rows.shape)))
    return whole_rows and flat == indexed == (0,) and not any(batching)


def overwrites(scatter: Op) -> bool:
    """Whether each place that is updated once then holds just its update."""
    if scatter.name == "scatter":
        return scatter.params["update_jaxpr"] is None
    return scatter.name == "scatter-add" and scalar(scatter.inputs[0]) == 0


def _counted(sizes: Value, rows: int) -> Value | None:
    """The `plain` indices of which a vector is the histogram, leaving out any past its end."""
    length, value = sizes.size, stacked_source(sizes)
    while value.shape[-1:] == (length,) and _counts_exactly(value, rows):
        if op := maker(value, "scatter-add"):
            table, indices, updates = op.inputs
            drops = op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
            is_count = table.shape == (length,) and scalar(table) == 0 and scalar(updates) == 1
            is_count &= updates.size == indices.size == rows
            return (
                plain(indices) if is_count and (drops or bounds(indices).within(length)) else None
            )
        if op := maker(value, "eq"):
            return _one_hot_of(op, rows)
        op = maker(value, "convert_element_type", "reduce_sum", "constraint")
        if not op or len(op.inputs[0].shape) - 1 in op.params.get("axes", ()):
            break
        value = stacked_source(op.inputs[0])
    return None


def _counts_exactly(value: Value, rows: int) -> bool:
    if value.dtype == bool:
        return bool(maker(value, "eq"))
    if jnp.issubdtype(value.dtype, np.floating):
        return rows <= 2 << jnp.finfo(value.dtype).nmant
    return jnp.issubdtype(value.dtype, np.integer) and rows <= jnp.iinfo(value.dtype).max


def _one_hot_of(comparison: Op, rows: int) -> Value | None:
    shape = comparison.outputs[0].shape
    for indices, classes in comparison.inputs, comparison.inputs[::-1]:
        is_range = classes.shape[-1:] == shape[-1:] and counting(classes) == (1, shape[-1])
        if is_range and indices.shape == (*shape[:-1], 1) and indices.size == rows:
            return plain(indices)
    return None
