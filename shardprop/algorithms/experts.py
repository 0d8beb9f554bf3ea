"""Dropless experts with no global sort. `sorted_rows` finds what to rewrite.

A sorted value has two stand-ins. *Unsorted*, it has its rows where they were before the sort.
*Seated*, it has those of one round, as `seats` arranges them. Ragged products run seated, as does
all between them. Where the layouts turn from groups to experts, tokens are exchanged.

The first round is plain code, whose values the backward pass finds again. Each loop over later
rounds computes all that it needs, because their number is only known when it runs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardprop.algorithms.editor import Editor
from shardprop.algorithms.forms import with_rows
from shardprop.algorithms.indices import bounds, counting, scalar, stacked_source
from shardprop.algorithms.seats import Seating
from shardprop.algorithms.sorted_rows import RAGGED, SortedRows, is_row_lookup, sorts_in
from shardprop.algorithms.uniform import Uniform
from shardprop.ir.graph import Graph, Op, Value, is_float
from shardprop.passes.loops import new_while
from shardprop.passes.rows import row_dims
from shardprop.passes.scope import Scope, integers, typed
from shardprop.resharding import arrays
from shardprop.sums.widths import wider


def without_global_sorts(graph: Graph, devices: int) -> Graph | None:
    if not any(any(sorts_in(block)) for block in graph.body.blocks()):
        return None
    editor = Editor(graph)
    found: list[SortedRows] = []
    for block in editor.blocks:
        for sort in sorts_in(block):
            if not any(rows.is_inverse(sort.outputs[1]) for rows in found):
                found.append(SortedRows.of(sort, editor.with_later_scans(block)))
    exits = {op: rows for rows in found for op in rows.exits}
    # Exits that lie equally many exits deep need nothing of each other, so they can share a loop.
    depths: dict[Value, int] = defaultdict(int)
    rewrites = {rows: _Rewrite(editor, rows, devices) for rows in found}
    for block in editor.blocks:
        together: dict[tuple[int, SortedRows], list[Op]] = defaultdict(list)
        for op in block.ops:
            depth = max((depths[value] for value in op.inputs), default=0) + (op in exits)
            depths.update(dict.fromkeys(op.outputs, depth))
            if op in exits:
                together[depth, exits[op]].append(op)
        for (_, rows), ops in sorted(together.items(), key=lambda item: item[0][0]):
            rewrites[rows].replace(ops)
    return editor.finish(unless_alive=[rows.sort for rows in found if rows.exits])


@dataclass(repr=False)
class _Rewrite:
    """Of what follows from one sort."""

    editor: Editor
    rows: SortedRows
    devices: int
    _unsorted: dict[Value, Value] = field(default_factory=dict)
    _routing: Sequence[Value] = ()
    _first: _Round | None = None

    def __post_init__(self) -> None:
        self.seating = Seating(self.rows.keys.size, self.devices, self.rows.experts)
        self._unsorted.update(zip(self.rows.sort.outputs, self.rows.sort.inputs))

    def replace(self, exits: Sequence[Op]) -> None:
        scope = self.editor.before(exits[-1])
        sums = [op for op in exits if op.name == RAGGED]
        read = dict.fromkeys(stacked_source(x) for op in exits if op not in sums for x in op.inputs)
        wanted = [x for x in read if self._is_by_experts(x) and x not in self._unsorted]
        if wanted or sums:
            self._in_rounds(scope, wanted, sums)
        for op in exits:
            if op not in sums:
                self.editor.replace(op, self._apply_unsorted(scope, op))

    def _is_by_experts(self, value: Value) -> bool:
        return bool((facts := self.rows.get(value)) and facts.by_experts)

    def unsorted(self, scope: Scope, value: Value) -> Value:
        """Any other value than a sorted one stands for itself."""
        for op in self.makers([value], self._unsorted, lambda op: True):
            self._unsorted.update(zip(op.outputs, self._apply_unsorted(scope, op)))
        return self.editor.bring(self._unsorted.get(stacked_source(value), value))

    def makers(self, values: Iterable[Value], have: Any, enters: Callable[[Op], bool]) -> list[Op]:
        """The operations on sorted rows that these values need beyond those that we `have`."""
        needed = set(map(stacked_source, values))
        found: dict[Op, None] = {}
        for value in reversed(self.rows.values):
            if value in needed and value not in have and value.producer:
                found[value.producer.op] = None
                if enters(value.producer.op):
                    needed.update(map(stacked_source, value.producer.op.inputs))
        return list(reversed(found))

    def _apply_unsorted(self, scope: Scope, op: Op) -> list[Value]:
        scope.origin = op.origin
        if is_row_lookup(op) and self.rows.is_inverse(op.inputs[1]):
            return [self.unsorted(scope, op.inputs[0 if op.name == "gather" else 2])]
        operands = [self.unsorted(scope, value) for value in op.inputs]
        scope.origin = op.origin
        if is_row_lookup(op) and (regular := _regular_lookup(op, operands[1])):
            return [scope.call(regular, *operands)]
        twin = op.with_tensors(operands, [value.like() for value in op.outputs])
        if "indices_are_sorted" in op.params:
            twin.params = op.params | {"indices_are_sorted": False}
        scope.ops.append(twin.adopt_outputs())
        return twin.outputs

    def _in_rounds(self, scope: Scope, wanted: Sequence[Value], sums: Sequence[Op]) -> None:
        """Compute some values unsorted, and the gradients of some weights."""
        seating, bring = self.seating, self.editor.bring
        if not self._first:
            scope.origin = self.rows.sort.origin
            self._routing = scope.results(seating.route, bring(self.rows.keys))
            self._first = self._round(scope, seating.first_seats, integers(0))
        first, (*_, places, most) = self._first, map(bring, self._routing)
        totals = [scope.call(seating.collect_first, first.seated(scope, x), places) for x in wanted]
        totals += [first.gradient(scope, op) for op in sums]

        def later_round(inside: Scope, served: Value, *totals: Value) -> list[Value]:
            later = self._round(inside, seating.later_seats, served, outside=scope)
            grouped = [
                inside.call(seating.collect_later, total, later.seated(inside, x), later.occupants)
                for x, total in zip(wanted, totals)
            ]
            added = [
                inside.call(lax.add, total, later.gradient(inside, op))
                for op, total in zip(sums, totals[len(wanted) :])
            ]
            return [inside.call(lambda x: x + seating.later_seats, served), *grouped, *added]

        def goes_on(inside: Scope, served: Value, *_: Value) -> Value:
            return inside.call(lax.lt, served, most)

        served = integers(seating.first_seats)
        _, *totals = new_while(scope, goes_on, later_round, [served, *totals], expected_trips=1)
        for value, total in zip(wanted, totals):
            self._unsorted[value] = scope.call(seating.ungrouped, total)
        for op, total in zip(sums, totals[len(wanted) :]):
            (result,), scope.origin = op.outputs, op.origin
            if total.dtype != result.dtype:
                total = scope.emit("round_total", [total], result.like(), new_dtype=result.dtype)
            self.editor.replace(op, [total])

    def _round(
        self, scope: Scope, seats: int, served: Value, outside: Scope | None = None
    ) -> _Round:
        order, counts = map(self.editor.bring, self._routing[:2])
        occupants = scope.call(partial(self.seating.occupants, seats), order, counts, served)
        return _Round(self, occupants, outside)


def _regular_lookup(op: Op, indices: Value) -> Callable[..., Any] | None:
    """Unsorted, `x[order // 2]` is each row of `x` twice, which needs no lookup at all."""
    found, rows, (length, *rest) = counting(indices), indices.size, op.inputs[0].shape
    if not found or found.size != length or rows % (found.repeats * length):
        return None
    shape = rows // (found.repeats * length), length, found.repeats, *rest
    kept = 1, *range(3, len(shape))
    if op.name == "gather":
        return lambda x, _: lax.broadcast_in_dim(x, shape, kept).reshape(rows, *rest)
    if op.name == "scatter":
        return (lambda x, _, updates: updates) if rows == length else None
    is_zero = scalar(op.inputs[0]) == 0

    def add(x: Any, _: Any, updates: Any) -> Any:
        total = updates if rows == length else updates.reshape(shape).sum((0, 2), x.dtype)
        return total if is_zero else x + total

    return add


@dataclass(repr=False)
class _Round:
    """The seated values of one round. For one in a loop, unsorted ones are made `outside` it."""

    rewrite: _Rewrite
    occupants: Value
    outside: Scope | None
    _seated: dict[Value, Value] = field(default_factory=dict)

    def seated(self, scope: Scope, value: Value) -> Value:
        rewrite = self.rewrite
        if not rewrite.rows.get(value):
            return self._uniform(scope, value)
        for op in rewrite.makers([value], self._seated, self._runs_seated):
            if self._runs_seated(op):
                self._seated.update(zip(op.outputs, self._apply(scope, op)))
            else:
                self._seated.update((x, self._dispatched(scope, x)) for x in op.outputs)
        return rewrite.editor.bring(self._seated[stacked_source(value)])

    def _runs_seated(self, op: Op) -> bool:
        """All do, but those through which rows come in: the sort, and lookups by its order."""
        rows = self.rewrite.rows
        if op is rows.sort or not any(map(rows.get, op.inputs)):
            return False
        return op.name != "gather" or rows.get(op.inputs[1]) != (False, True)

    def _dispatched(self, scope: Scope, value: Value) -> Value:
        unsorted = self.rewrite.unsorted(self.outside or scope, value)
        scope.origin = value.producer.op.origin if value.producer else scope.origin
        occupants = self.rewrite.editor.bring(self.occupants)
        return scope.call(self.rewrite.seating.dispatch, unsorted, occupants)

    def _uniform(self, scope: Scope, value: Value) -> Value:
        uniform, shape = Uniform.of(value, 0), (*self.occupants.shape, *value.shape[1:])
        assert uniform
        source = self.rewrite.editor.bring(uniform.source)
        return scope.call(lambda x: jnp.broadcast_to(uniform.with_rows(1, x), shape), source)

    def _apply(self, scope: Scope, op: Op) -> list[Value]:
        if op.name == RAGGED:
            return [self._product(scope, op)]
        rewrite = self.rewrite
        first = next(index for index, value in enumerate(op.inputs) if rewrite.rows.get(value))
        dims = row_dims(op, first, 0) or {}
        operands = [
            self.seated(scope, value) if index in dims else rewrite.editor.bring(value)
            for index, value in enumerate(op.inputs)
        ]
        mapped = tuple(0 if index in dims else None for index in range(len(operands)))
        form = with_rows(op, dims, self.occupants.shape[2])
        scope.origin = op.origin
        return scope.results(jax.vmap(jax.vmap(form, mapped), mapped), *operands, like=op.outputs)

    def _product(self, scope: Scope, op: Op) -> Value:
        rows, weights = self.seated(scope, op.inputs[0]), self.rewrite.editor.bring(op.inputs[1])
        (_, contracted), _ = op.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
        numbers = ((3,), tuple(contracted)), ((0,), (0,))
        product = self._dot(scope, op, numbers, op.outputs[0].dtype, rows, weights)
        return self._without_spare_rows(scope, product)

    def gradient(self, scope: Scope, op: Op) -> Value:
        """This round's term of it, in a type in which many can be added up."""
        length, occupants = self.rewrite.seating.length, self.rewrite.editor.bring(self.occupants)
        operands = [self._without_spare_rows(scope, self.seated(scope, x)) for x in op.inputs[:2]]
        scope.origin = op.origin
        masked = [scope.call(partial(_if_under, length), occupants, x) for x in operands]
        (result,), numbers = op.outputs, (((1, 2), (1, 2)), ((0,), (0,)))
        dtype = wider(result.dtype, 32) if is_float(result) else result.dtype
        return self._dot(scope, op, numbers, dtype, *masked)

    def _dot(self, scope: Scope, op: Op, numbers: Any, dtype: Any, *operands: Value) -> Value:
        def dot(x: Any, y: Any) -> Any:
            with op.origin.restored():
                return lax.dot_general(x, y, numbers, op.params["precision"], dtype)

        scope.origin = op.origin
        return scope.call(dot, *operands, like=[typed((), dtype)])

    def _without_spare_rows(self, scope: Scope, seated: Value) -> Value:
        """A row whose key is past the last expert is seated with that one, and gives zeros."""
        rows = self.rewrite.rows
        if bounds(rows.keys).most < rows.experts:
            return seated
        keys = self.seated(scope, rows.sort.outputs[0])
        return scope.call(partial(_if_under, rows.experts), keys, seated)


def _if_under(limit: int, numbers: Any, seated: Any) -> Any:
    mask = lax.broadcast_in_dim(numbers < np.array(limit, numbers.dtype), seated.shape, (0, 1, 2))
    return arrays.keep(mask, seated, 0)
