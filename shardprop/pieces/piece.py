"""The operations that compute one piece: what each rule computes on a shard, with the piece's
number for the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from shardprop.frontend.builder import traced_on
from shardprop.hardware.backend import Backend
from shardprop.ir.graph import Block, Op, Role, Use, Value, is_float, port
from shardprop.passes.scope import Scope, typed
from shardprop.pieces.axis import AXIS
from shardprop.pieces.part import Part
from shardprop.pieces.stacks import Stacking
from shardprop.rules.registry import ATTENTION
from shardprop.strategies.strategy import Strategy
from shardprop.sums.widths import are_few, bits_for, retyped, wider


@dataclass
class Pieces:
    """`traces` are the local forms so far. `of` has what stands for each value in the loop."""

    part: Part
    backend: Backend
    traces: dict[object, Any] = field(default_factory=dict)
    of: dict[Value, Value] = field(default_factory=dict)

    def total_type(self, value: Value, piece: Value) -> Any:
        """One sum may be added in any order, but one device would do so in 32 bits or more."""
        found = self.part.sums.get(value)
        terms = found.terms if found else 1
        if not is_float(value) or are_few(value, terms * self.part.axis.count):
            return piece.dtype
        if terms <= 1:
            return wider(piece.dtype, 32)
        return wider(piece.dtype, self._bits(value, terms * self.part.axis.count))

    def rounded(self, scope: Scope, total: Value, value: Value) -> Value:
        """A buffer in the type of the value that it holds, or has added up."""
        found = self.part.sums.get(value)
        # Terms that have passed the program's own additions, or might overflow, stay wide.
        if total.dtype == value.dtype or (found and found.terms > 1) or not are_few(value, 1):
            return scope.cast(total, value.dtype)
        result = typed(total.shape, value.dtype)
        return scope.emit("round_total", [total], result, new_dtype=value.dtype)

    def _bits(self, value: Value, terms: float) -> int:
        widest = self.backend.widest_float
        return bits_for(value, terms, widest, at_once=True) or widest

    def like(self, value: Value) -> Value:
        """A new value. The terms of a partial sum are held as `shardprop.sums` says."""
        layout, dtype = self.part.layout(value.producer, value), value.dtype
        if not layout.axes:
            return value.like()
        if layout.partial and is_float(value) and value.producer:
            found = self.part.sums.get(value)
            terms = found.terms if found else 1
            if not are_few(value, terms) or value.producer.op.name == "sub":
                dtype = wider(dtype, self._bits(value, terms) if terms > 1 else 32)
        return typed(layout.local_shape(value.shape, self.part.axis.sizes), dtype)

    def operand(self, use: Use, scope: Scope, given: dict[Use, Value], like: Any) -> Value:
        """`like` is the type of the reader's result."""
        value, wanted = use.value, self.part.layout(use, use.value)
        if use in given:
            return given[use]
        made = self.part.layout(value.producer if value in self.of else None, value)
        if wanted.partial:
            dtype = wider(value.dtype, jnp.finfo(like).bits) if is_float(value) else value.dtype
            if made.partial:
                return scope.cast(self.of[value], dtype)
            return scope.zeros(typed(value.shape, dtype))
        if made == wanted:
            return self.of.get(value, value)
        assert scope.trip
        stacking = Stacking.of(wanted, self.part.axis.count)
        return scope.call(stacking.piece, self.of.get(value, value), scope.trip())

    def add(self, op: Op, scope: Scope, given: dict[Use, Value]) -> None:
        if op.ports:
            return self._add_region(op, scope, given)
        scope.origin, scope.recomputed = op.origin, op.recomputed
        outputs = [self.like(value) for value in op.outputs]
        inputs = [self.operand(use, scope, given, outputs[0].dtype) for use in op.operands()]
        strategy, wide = self.part.chosen.get(op), op
        if outputs[0].dtype != op.outputs[0].dtype:
            wide = retyped(op, outputs[0].dtype)
            if "preferred_element_type" not in op.params:
                bits = jnp.finfo(outputs[0].dtype).bits
                inputs = [scope.cast(x, wider(x.dtype, bits)) for x in inputs]
        if strategy and not _keeps_its_form(op, strategy):
            key = strategy, *(value.dtype for value in inputs + outputs)
            if key not in self.traces:
                self.traces[key] = _local_form(
                    wide, strategy, inputs, outputs, self.part.axis.count
                )
            outputs = scope.inline(self.traces[key], *inputs)
        else:
            new = wide.with_tensors(inputs, outputs)
            if op.name == "local_call":  # its jaxpr gives its flops
                new.params = op.params | {"jaxpr": traced_on(op.params["fn"], inputs)}
            scope.ops.append(new.adopt_outputs())
        self.of.update(zip(op.outputs, outputs))

    def _add_region(self, old: Op, scope: Scope, given: dict[Use, Value]) -> None:
        ports = {}
        for each in old.ports:
            ports[each] = each.with_tensors([*each.inputs], [*map(self.like, each.outputs)])
            ports[each].adopt_outputs()

        def connect(uses: Sequence[Use], scope: Scope) -> list[Use]:
            for use in uses:
                new = ports[use.op]
                like = new.outputs[0].dtype if new.outputs else None
                new.inputs[use.index] = self.operand(use, scope, given, like)
            return [Use(ports[op], index) for op, index in uses]

        feeds = connect(old.feeds, scope)
        for each, new in ports.items():
            self.of.update(zip(each.outputs, new.outputs))
        trips = [typed((), np.int32) for _ in old.blocks]
        blocks = []
        for block, trip in zip(old.blocks, trips):
            inner = Scope(old.origin, trip=partial(_same, trip))
            for op in block.ops:
                self.add(op, inner, given)
            params, results = [self.of[x] for x in block.params], connect(block.results, inner)
            blocks.append(Block(params, inner.ops, results, block.trips, block.share))
        region = old.with_tensors([], [self.of[value] for value in old.outputs])
        region.ports, region.blocks, region.feeds = list(ports.values()), blocks, feeds
        if any(trip in block.readers() for block, trip in zip(blocks, trips)):
            assert scope.trip
            _pass_in(region, port([scope.trip()], trips, old.origin, Role.CONSTANT))
        region.inputs = [use.value for use in region.feeds]
        scope.ops.append(region)


def _pass_in(region: Op, constant: Op) -> None:
    """Give a loop or a branch one more constant, before its others."""
    place = 1 if region.name == "cond" else 0  # after the one that says which branch runs
    region.ports = [*region.ports[:place], constant, *region.ports[place:]]
    region.feeds = [*region.feeds[:place], Use(constant, 0), *region.feeds[place:]]
    if "consts" in region.params:
        region.params = region.params | {"consts": region.params["consts"] + 1}
    for block, value in zip(region.blocks, constant.outputs):
        block.params.insert(0, value)


def _keeps_its_form(op: Op, strategy: Strategy) -> bool:
    """Whether the same operation on smaller values computes a piece. That is so of the planner's
    own operations and of kernels, whose local forms would lose what is known of them."""
    if op.name in ("local_call", "constraint", *ATTENTION) or not strategy.factors[0].places:
        return True
    if op.name == "join":
        return not strategy.layouts[-1].dims[op.params["dim"]]
    return strategy.is_plain


def _local_form(
    op: Op, strategy: Strategy, inputs: Sequence[Value], outputs: Sequence[Value], count: int
) -> Any:
    def local(*operands: Any) -> Any:
        with op.origin.restored():
            return strategy.apply(op, operands)

    return traced_on(local, inputs, outputs, [(AXIS, count)])


def _same(value: Value) -> Value:
    return value
