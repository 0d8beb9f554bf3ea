"""Makes the graph in which some parts run in pieces. Each becomes a scan.

    an operand that is      cut: scanned        whole: a constant
    a result that is        cut: stacked        a partial sum: added to a carry

An operation on a piece is what its rule computes on a shard, with the trip for the device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardprop import compat
from shardprop.frontend.builder import traced_on
from shardprop.hardware.backend import Backend
from shardprop.ir.graph import Block, Graph, Op, Role, Use, Value, is_float, port
from shardprop.ir.origin import Origin
from shardprop.passes.dead_code import drop_dead_code
from shardprop.passes.edit import Copier, define, new_builder
from shardprop.passes.scans import PortMaker, new_scan, set_ports
from shardprop.pieces.axis import AXIS
from shardprop.pieces.part import Finder, Loop, Part
from shardprop.pieces.stacks import Stacking
from shardprop.strategies.strategy import Strategy
from shardprop.sums.widths import are_few, bits_for, retyped, wider


def in_pieces(graph: Graph, loops: Sequence[Loop], backend: Backend) -> Graph:
    """The loops' parts must not overlap."""
    if not loops:
        return graph
    copy = Copier().graph(graph)
    finder, traces = Finder(copy, backend), dict[object, Any]()
    made: dict[Block, dict[Op, list[Op]]] = {}  # what takes the place of some of its operations
    for loop, part in [(loop, finder.part(loop)) for loop in loops]:
        assert part
        ops = _LoopMaker(part, backend, traces).loop(copy.ops[loop.op].origin, not loop.reach)
        replacements = made.setdefault(part.block, {})
        replacements |= {op: [] for op in part.ops + part.after}
        replacements[part.ops[-1]] = ops + part.after
    for block, replacements in made.items():
        block.ops = [new for op in block.ops for new in replacements.get(op, [op])]
    return drop_dead_code(copy)


@dataclass
class _Scope:
    """A new block. `trip` gives the number of the loop's trip there."""

    ops: list[Op]
    trip: Callable[[], Value]
    origin: Origin
    recomputed: bool = False

    def inline(self, closed: Any, *operands: Value) -> list[Value]:
        """Its operations all get this scope's origin. The builder is new, so none is merged."""
        builder = new_builder()
        rewrites = {"axis_index": lambda *_: [self.trip()]}
        builder.context.rewrites = {**builder.context.rewrites, **rewrites}
        results = builder.inline(closed, operands)
        for each in builder.block.walk():
            each.origin, each.recomputed = self.origin, self.recomputed
        self.ops += builder.block.ops
        return results

    def call(self, fn: Callable[..., Any], *operands: Value, like: Sequence[Value] = ()) -> Value:
        return self.inline(traced_on(fn, operands, like), *operands)[0]

    def zeros(self, like: Value) -> Value:
        return self.call(partial(jnp.zeros, like.shape, like.dtype), like=[like])

    def cast(self, value: Value, dtype: Any) -> Value:
        if value.dtype == dtype:
            return value
        convert = partial(lax.convert_element_type, new_dtype=dtype)
        return self.call(convert, value, like=[_typed((), dtype)])


@dataclass
class _LoopMaker:
    """`traces` are the local forms so far. `pieces` has what stands for each value in the loop."""

    part: Part
    backend: Backend
    traces: dict[object, Any]
    pieces: dict[Value, Value] = field(default_factory=dict)

    def loop(self, origin: Origin, is_batch: bool) -> list[Op]:
        """The scan, with what prepares its operands and finishes its results."""
        part, count = self.part, self.part.axis.count
        scan = new_scan(origin, count, pieces="microbatches" if is_batch else "pieces")
        ports = PortMaker(scan)
        numbers = Value(compat.ShapedArray((count,), np.int32), np.arange(count, dtype=np.int32))
        body = _Scope(scan.blocks[0].ops, partial(ports.layer, numbers), origin)
        before, after = _Scope([], _no_trip, origin), _Scope([], _no_trip, origin)

        entered: dict[object, Value] = {}
        given: dict[Use, Value] = {}
        for use in part.operands():
            value, layout = use.value, part.layout(use, use.value)
            if layout.cut_axes and (value, layout) not in entered:
                stack = before.call(Stacking.of(layout, count).stacked, value)
                entered[value, layout] = ports.layer(stack)
            if layout.cut_axes:
                given[use] = entered[value, layout]
            elif value.producer and not layout.partial:
                given[use] = ports.constant(value)
        for op in part.ops:
            self._add(op, body, given)

        builder = new_builder()
        builder.origin = origin
        for value in list(part.results()):
            define(builder, value, self._result(value, ports, before, body, after))
        set_ports(scan, scan.ports)
        return [*before.ops, scan, *after.ops, *builder.block.ops]

    def _result(
        self, value: Value, ports: PortMaker, before: _Scope, body: _Scope, after: _Scope
    ) -> Value:
        assert value.producer
        piece, layout = self.pieces[value], self.part.layout(value.producer, value)
        before.origin = body.origin = after.origin = value.producer.op.origin
        body.recomputed = False
        if layout.cut_axes:
            stacking = Stacking.of(layout, self.part.axis.count)
            return after.call(
                partial(stacking.whole, value.shape[stacking.dim]), ports.stack(piece)
            )
        if not layout.partial:  # it is the same on each trip
            return after.call(lambda stack: stack[0], ports.stack(piece))
        piece = body.cast(piece, self._total_type(value, piece))
        total = ports.carry(before.zeros(piece))
        total.inputs[1] = body.call(lax.add, total.outputs[0], piece)
        return after.cast(total.outputs[1], value.dtype)

    def _total_type(self, value: Value, piece: Value) -> Any:
        """One sum may be added in any order, but one device would do so in 32 bits or more."""
        found = self.part.sums.get(value)
        terms = found.terms if found else 1
        if not is_float(value) or are_few(value, terms * self.part.axis.count):
            return piece.dtype
        if terms <= 1:
            return wider(piece.dtype, 32)
        return wider(piece.dtype, self._bits(value, terms * self.part.axis.count))

    def _bits(self, value: Value, terms: float) -> int:
        widest = self.backend.widest_float
        return bits_for(value, terms, widest, at_once=True) or widest

    def _piece_of(self, value: Value) -> Value:
        """A new value. The terms of a partial sum are held as `shardprop.sums` says."""
        layout, dtype = self.part.layout(value.producer, value), value.dtype
        if not layout.axes:
            return value.like()
        if layout.partial and is_float(value) and value.producer:
            found = self.part.sums.get(value)
            terms = found.terms if found else 1
            if not are_few(value, terms) or value.producer.op.name == "sub":
                dtype = wider(dtype, self._bits(value, terms) if terms > 1 else 32)
        return _typed(layout.local_shape(value.shape, self.part.axis.sizes), dtype)

    def _operand(self, use: Use, scope: _Scope, given: dict[Use, Value], like: Any) -> Value:
        """`like` is the type of the reader's result."""
        value, wanted = use.value, self.part.layout(use, use.value)
        if use in given:
            return given[use]
        made = self.part.layout(value.producer if value in self.pieces else None, value)
        if wanted.partial:
            dtype = wider(value.dtype, jnp.finfo(like).bits) if is_float(value) else value.dtype
            if made.partial:
                return scope.cast(self.pieces[value], dtype)
            return scope.zeros(_typed(value.shape, dtype))
        if made == wanted:
            return self.pieces.get(value, value)
        stacking = Stacking.of(wanted, self.part.axis.count)
        return scope.call(stacking.piece, self.pieces.get(value, value), scope.trip())

    def _add(self, op: Op, scope: _Scope, given: dict[Use, Value]) -> None:
        if op.ports:
            return self._add_region(op, scope, given)
        scope.origin, scope.recomputed = op.origin, op.recomputed
        outputs = [self._piece_of(value) for value in op.outputs]
        inputs = [self._operand(use, scope, given, outputs[0].dtype) for use in op.operands()]
        strategy, typed = self.part.chosen.get(op), op
        if outputs[0].dtype != op.outputs[0].dtype:
            typed = retyped(op, outputs[0].dtype)
            if "preferred_element_type" not in op.params:
                bits = jnp.finfo(outputs[0].dtype).bits
                inputs = [scope.cast(x, wider(x.dtype, bits)) for x in inputs]
        if strategy and not _keeps_its_form(op, strategy):
            key = strategy, *(value.dtype for value in inputs + outputs)
            if key not in self.traces:
                self.traces[key] = _local_form(
                    typed, strategy, inputs, outputs, self.part.axis.count
                )
            outputs = scope.inline(self.traces[key], *inputs)
        else:
            new = typed.with_tensors(inputs, outputs)
            if op.name == "local_call":  # its jaxpr gives its flops
                new.params = op.params | {"jaxpr": traced_on(op.params["fn"], inputs)}
            scope.ops.append(new.adopt_outputs())
        self.pieces.update(zip(op.outputs, outputs))

    def _add_region(self, old: Op, scope: _Scope, given: dict[Use, Value]) -> None:
        ports = {}
        for each in old.ports:
            ports[each] = each.with_tensors([*each.inputs], [*map(self._piece_of, each.outputs)])
            ports[each].adopt_outputs()

        def connect(uses: Sequence[Use], scope: _Scope) -> list[Use]:
            for use in uses:
                new = ports[use.op]
                like = new.outputs[0].dtype if new.outputs else None
                new.inputs[use.index] = self._operand(use, scope, given, like)
            return [Use(ports[op], index) for op, index in uses]

        feeds = connect(old.feeds, scope)
        for each, new in ports.items():
            self.pieces.update(zip(each.outputs, new.outputs))
        trips = [_typed((), np.int32) for _ in old.blocks]
        blocks = []
        for block, trip in zip(old.blocks, trips):
            inner = _Scope([], partial(_same, trip), old.origin)
            for op in block.ops:
                self._add(op, inner, given)
            params, results = [self.pieces[x] for x in block.params], connect(block.results, inner)
            blocks.append(Block(params, inner.ops, results, block.trips, block.share))
        region = old.with_tensors([], [self.pieces[value] for value in old.outputs])
        region.ports, region.blocks, region.feeds = list(ports.values()), blocks, feeds
        if any(trip in block.readers() for block, trip in zip(blocks, trips)):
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
    if op.name in ("local_call", "constraint") or not strategy.factors[0].places:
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

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return traced_on(local, inputs, outputs, [(AXIS, count)])


def _typed(shape: Sequence[int], dtype: Any) -> Value:
    return Value(compat.ShapedArray(tuple(shape), dtype))


def _same(value: Value) -> Value:
    return value


def _no_trip() -> Value:
    raise AssertionError("only a loop's body has a trip")
