"""Recovers the function that was given to `lax.associative_scan`, which is no primitive.

It leaves a tree of operations in the graph. The first level combines neighbours, and the second
level takes the results apart again:

    pairs = combine(x[0:-1:2], x[1::2])             level 1
    fours = combine(pairs[0:-1:2], pairs[1::2])     level 2

What lies between the two levels' slices is a guess at the function, for `numbering` to check.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax import lax

from shardprop.algorithms.forms import with_rows
from shardprop.algorithms.numbering import Numbering
from shardprop.algorithms.uniform import Uniform
from shardprop.ir.graph import Block, Op, Value
from shardprop.ir.order import ancestors
from shardprop.passes.rows import row_dims


def level_of(op: Op) -> int:
    """Of a strided slice in the tree of an associative scan. For any other operation, 0."""
    return op.origin.scan_level() if op.name == "slice" else 0


def alternate(op: Op) -> tuple[int, int] | None:
    """The dimension and the start of a slice that takes every other element."""
    strides = list(op.params["strides"] or ()) if op.name == "slice" else []
    if 2 not in strides:
        return None
    return strides.index(2), int(op.params["start_indices"][strides.index(2)])


@dataclass(frozen=True, eq=False)
class Combiner:
    """Attributes:
    arrays: those that are scanned, along these `dims`.
    slices: for each of the function's operands, its side and the place of its array.
    ops: the function's, each with the dimension in which its tensors have the rows.
    uniform, shared: what else they read, with and without rows.
    """

    arrays: Sequence[Value]
    dims: Sequence[int]
    slices: dict[Value, tuple[int, int]]
    ops: dict[Op, dict[int, int]]
    results: Sequence[Value]
    uniform: dict[Value, Uniform]
    shared: Sequence[Value]

    @property
    def dim(self) -> int:
        return max(self.dims)

    def aligned(self, place: int, x: Any) -> Any:
        """With its rows along `dim`. Under `vmap`, an array may lack a batch that others have."""
        return lax.expand_dims(x, range(self.dim - self.dims[place]))

    def unaligned(self, place: int, x: Any) -> Any:
        return lax.squeeze(x, range(self.dim - self.dims[place]))

    def __call__(self, shared: Sequence[Any], *sides: Sequence[Any]) -> list[Any]:
        """Of aligned arrays."""
        rows, values = sides[0][0].shape[self.dim], dict(zip(self.shared, shared))
        for value, (side, place) in self.slices.items():
            values[value] = self.unaligned(place, sides[side][place])
        values |= {value: x.with_rows(rows, values[x.source]) for value, x in self.uniform.items()}
        for op, dims in self.ops.items():
            operands = [values[x] if x in values else x.constant for x in op.inputs]
            values.update(zip(op.outputs, with_rows(op, dims, rows)(*operands)))
        return [self.aligned(place, values[value]) for place, value in enumerate(self.results)]


def combiners_in(block: Block, numbering: Numbering) -> Iterator[Combiner]:
    odd = [op for op in block.ops if (found := alternate(op)) and found[1] == 1]
    levels = [(level, [*ops]) for level, ops in itertools.groupby(odd, level_of)]
    pairs = list(itertools.pairwise(levels))
    # Two scans of the same arrays share their first level, and numbers might not tell them apart.
    if any(level > 1 and next_level == 2 for (level, _), (next_level, _) in pairs):
        return
    for (level, first), (next_level, second) in pairs:
        if (level, next_level, len(first)) == (1, 2, len(second)):
            yield from filter(None, [_between(block, numbering, first, second)])


def _between(
    block: Block, numbering: Numbering, first: Sequence[Op], second: Sequence[Op]
) -> Combiner | None:
    arrays, results = ([op.inputs[0] for op in level] for level in (first, second))
    scanned = [op.params["strides"].index(2) for op in first]
    halves = [(op.outputs[0].shape, op.outputs[0].dtype) for op in first]
    if halves != [(value.shape, value.dtype) for value in results]:
        return None
    before = block.ops[: block.ops.index(second[0])]
    places = {numbering.of(value): place for place, value in enumerate(arrays)}
    if len(places) < len(arrays):
        return None
    slices = {
        op.outputs[0]: (side, place)
        for op in before
        if op.name == "slice" and (place := places.get(numbering.of(op.inputs[0]))) is not None
        for side in (0, 1)
        if alternate(op) == (scanned[place], side) and op.inputs[0].shape == arrays[place].shape
    }
    dims = {value: scanned[place] for value, (_, place) in slices.items()}
    ops: dict[Op, dict[int, int]] = {}
    uniform: dict[Value, Uniform] = {}
    needed = ancestors(before, {value.producer.op for value in results if value.producer})
    for op in before:
        read = {index: dims[value] for index, value in enumerate(op.inputs) if value in dims}
        if not read or op not in needed:
            continue
        found = None if op.ports or op.pins else row_dims(op, *next(iter(read.items())))
        if not found or not found.items() >= read.items():
            return None
        for index, value in enumerate(op.inputs):
            if index in found and index not in read:
                if not (each := Uniform.of(value, found[index])):
                    return None
                uniform[value] = each
        ops[op] = found
        dims |= {value: found[index] for index, value in enumerate(op.outputs, len(op.inputs))}
    if [dims.get(value) for value in results] != scanned:
        return None
    others = [
        x for op in ops for x in op.inputs if x.producer and x not in dims and x not in uniform
    ]
    shared = [*dict.fromkeys([*others, *(each.source for each in uniform.values())])]
    return Combiner(arrays, scanned, slices, ops, results, uniform, shared)
