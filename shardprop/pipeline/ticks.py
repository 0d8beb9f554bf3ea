"""The ticks of one scan. What becomes of a port follows from how its value is cut in micro-batches:

                cut                         the same for all        a sum over them
constant        read by micro-batch         on every stage
carry           travels with its micro-batch, and is taken from the last stage
scanned         a slot for each, on its     on its layer's stage
stacked         layer's stage               on its layer's stage    added up there
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from shardprop.frontend.builder import traced_on
from shardprop.ir.graph import Op, Role, Use, Value
from shardprop.passes.scans import ports_of
from shardprop.passes.scope import Scope, integers, typed
from shardprop.pieces.piece import Pieces
from shardprop.pieces.stacks import Stacking
from shardprop.pipeline.buffers import Dealing
from shardprop.pipeline.stage import Stages, loop, unrolled_loop
from shardprop.pipeline.timetable import Pipeline, Turn
from shardprop.sharding.layout import Layout, Sizes


class Kind(enum.Enum):
    """What a stage holds for a port, from tick to tick."""

    RECEIVED = enum.auto()  # a carry from the stage before
    OUTGOING = enum.auto()  # one that has yet to be sent, if sends lag
    BUFFER = enum.auto()  # a stack's slots, or a carry's last values


State = dict[tuple[Kind, Op], Value]


class _Tick(NamedTuple):
    """`slots` has the one that each port's buffer is read or written at, and `last_slots` that of
    each carry's last value."""

    turn: Turn
    stage: Value
    slots: dict[Op, Value]
    last_slots: dict[Op, Value]


@dataclass
class Ticks:
    """Attributes:
    pieces: of the part that is just this scan.
    ring: the ports of the stacks that only wait for the backward pass, and so reuse their slots.
    firsts_by_round, lasts_by_round: the carries of which those values are just one round's.
    """

    scan: Op
    pipeline: Pipeline
    pieces: Pieces
    sizes: Sizes
    ring: Collection[Op] = ()
    firsts_by_round: Collection[Op] = ()
    lasts_by_round: Collection[Op] = ()
    _operands: dict[Op, Value] = field(default_factory=dict, init=False)

    def layout(self, port: Op) -> Layout:
        """Of its first tensor, or for a stack, of the whole stack."""
        use = Use(port, 1 if port.role is Role.STACKED else 0)
        return self.pieces.part.layout(use, use.value)

    @cached_property
    def carries(self) -> list[Op]:
        return ports_of(self.scan, Role.CARRY)

    @cached_property
    def _results(self) -> list[Op]:
        """The ports whose results are read."""
        uses = self.pieces.part.graph.uses
        return [
            x for x in self.carries + ports_of(self.scan, Role.STACKED) if x.outputs[-1] in uses
        ]

    @property
    def _layers(self) -> int:
        return self.scan.params["length"]

    def stacking(self, port: Op, count: int = 0) -> Stacking | None:
        layout = self.layout(port)
        return Stacking.of(layout, count or self.pipeline.microbatches) if layout.cut_axes else None

    def _dealing(self, port: Op) -> Dealing:
        return Dealing(self.pipeline, self._layers, self.stacking(port))

    def _microbatch_slots(self, port: Op, by_round: Collection[Op]) -> int:
        if not self.layout(port).cut_axes:
            return 1
        if port in by_round:
            return self.pipeline.each_round
        return self.pipeline.alive if port in self.ring else self.pipeline.microbatches

    def _has_spare(self, port: Op) -> bool:
        """A last slot takes what the bubble writes. To keep a slot's contents instead, XLA would
        copy them."""
        return port.role is Role.STACKED and not self.layout(port).partial

    def take_operands(self, scope: Scope, others: Collection[Op]) -> None:
        """Bring them into the form in which ticks read them, but for those of the `others`."""
        for port in self.scan.ports:
            if port.role is Role.STACKED or port in others:
                continue
            value = port.inputs[0]
            if port.role is Role.SCANNED:
                value = scope.call(self._dealing(port).dealt, value)
            elif stacking := self.stacking(port):
                value = scope.call(stacking.stacked, value)
            self._operands[port] = value

    def start(self, scope: Scope) -> State:
        """The state before the first tick, less the last values that are kept by round."""
        state, stages = {}, self.pipeline.stages
        for port in self.carries:
            piece = self.pieces.like(port.outputs[0])
            for kind in (Kind.RECEIVED, Kind.OUTGOING)[: self.pipeline.lag]:
                state[kind, port] = scope.zeros(piece.like((stages, *piece.shape)))
        ports = [port for port in self._results if port not in self.lasts_by_round]
        return state | self.buffers(scope, ports)

    def buffers(self, scope: Scope, ports: Collection[Op]) -> State:
        found = {}
        for port in ports:
            value, slots = port.outputs[-1], self._microbatch_slots(port, self.lasts_by_round)
            piece = self.pieces.like(value)
            dtype = (
                self.pieces.total_type(value, piece) if self.layout(port).partial else piece.dtype
            )
            shape = self.pipeline.stages * slots, *piece.shape
            if port.role is Role.STACKED:
                slots = slots * self.pipeline.chunks + self._has_spare(port)
                each = self.pipeline.layers_in_chunk(self._layers)
                shape = self.pipeline.stages * slots, each, *piece.shape[1:]
            found[Kind.BUFFER, port] = scope.zeros(typed(shape, dtype))
        return found

    def result(self, scope: Scope, port: Op, state: State) -> Value:
        """From its buffer after the last tick, or the last of a round."""
        buffer, value = state[Kind.BUFFER, port], port.outputs[-1]
        if port.role is Role.STACKED:
            buffer = self.pieces.rounded(scope, buffer, value)
            return scope.call(partial(self._dealing(port).collected, value.shape), buffer)
        stages, slots = self.pipeline.stages, buffer.shape[0] // self.pipeline.stages
        last = self._of_last_stage(scope, scope.reshape(buffer, (stages, slots, *buffer.shape[1:])))
        pieces = scope.reshape(last, last.shape[1:])
        if stacking := self.stacking(port, slots):
            return scope.call(
                partial(stacking.whole, slots * pieces.shape[1:][stacking.dim]), pieces
            )
        return scope.cast(scope.reshape(pieces, value.shape), value.dtype)

    def finish(self, scope: Scope, state: State) -> None:
        """Give the scan's readers their values."""
        for port in self._results:
            if port not in self.lasts_by_round and port not in self.ring:
                scope.define(port.outputs[-1], self.result(scope, port, state))

    def _of_last_stage(self, scope: Scope, buffer: Value) -> Value:
        """As a dynamic slice, it is a partial sum, which one reduce-scatter can spread."""
        last = 0 if self.scan.params["reverse"] else self.pipeline.stages - 1
        starts, sizes = [last] + [0] * (len(buffer.shape) - 1), (1, *buffer.shape[1:])
        operands = [buffer, *map(integers, starts)]
        return scope.emit("dynamic_slice", operands, buffer.like(sizes), slice_sizes=sizes)

    def run(
        self, scope: Scope, first: Value, count: int, state: State, given: Mapping[Op, Value]
    ) -> State:
        """So many ticks. `given` are the operands that `take_operands` left. A carry that has none
        is not started in these ticks."""
        stages = Stages(scope, self.pipeline, self.scan, self.sizes)
        inside, operands = stages.scope, {**self._operands, **given}
        for port in ports_of(self.scan, Role.SCANNED):
            operands[port] = stages.own(operands[port])
        own = {key: stages.own(value) for key, value in state.items()}
        shapes = {key: value.shape for key, value in own.items()}
        for key, value in own.items():
            own[key] = value if key[0] is Kind.BUFFER else inside.reshape(value, value.shape[1:])
        stage = stages.number()

        def tick(scope: Scope, number: Value, state: State, _: list[Value]) -> State:
            return self._tick(
                scope, stages, self._when(scope, first, number, stage), state, operands
            )

        own = loop(inside, count, own, tick)
        return stages.finish({key: inside.reshape(x, shapes[key]) for key, x in own.items()})

    def _when(self, scope: Scope, first: Value, number: Value, stage: Value) -> _Tick:
        pipeline, ports = self.pipeline, self.scan.ports

        def slot(turn: Turn, port: Op, by_round: Collection[Op]) -> Any:
            count = self._microbatch_slots(port, by_round)
            found = lax.rem(turn.microbatch, np.int32(count))
            if port.role in (Role.SCANNED, Role.STACKED):
                found = found * pipeline.chunks + turn.chunk
            if self._has_spare(port):
                found = lax.select(turn.is_busy, found, np.int32(count * pipeline.chunks))
            return found

        def when(first: Any, number: Any, stage: Any) -> Any:
            turn = pipeline.turn(first + number, stage, self.scan.params["reverse"])
            slots = [slot(turn, port, self.firsts_by_round) for port in ports]
            return turn, slots, [slot(turn, port, self.lasts_by_round) for port in self.carries]

        found = iter(scope.inline(traced_on(when, [first, number, stage]), first, number, stage))
        turn = Turn(*itertools.islice(found, len(Turn._fields)))
        return _Tick(turn, stage, dict(zip(ports, found)), dict(zip(self.carries, found)))

    def _tick(
        self, scope: Scope, stages: Stages, tick: _Tick, state: State, operands: Mapping[Op, Value]
    ) -> State:
        following = dict(state)
        for port in self.carries if self.pipeline.lag > 1 else ():
            following[Kind.RECEIVED, port] = stages.sent(scope, state[Kind.OUTGOING, port])
        moving = {key: x for key, x in state.items() if key[1].role is Role.STACKED}
        for port in self.carries:
            value = state[Kind.RECEIVED, port]
            if port in operands:
                fresh = self._operand(scope, tick, port, operands[port])
                value = scope.call(lax.select, tick.turn.enters, fresh, value)
            moving[Kind.OUTGOING, port] = value
        moving = self._chunk(scope, tick, moving, operands)
        for port in self.carries:
            value, key = moving.pop((Kind.OUTGOING, port)), (Kind.BUFFER, port)
            if self.pipeline.lag > 1:
                following[Kind.OUTGOING, port] = value
            else:
                following[Kind.RECEIVED, port] = stages.sent(scope, value)
            if key in state:
                following[key] = self._with_last(scope, tick, port, state[key], value)
        return following | moving

    def _with_last(self, scope: Scope, tick: _Tick, port: Op, buffer: Value, value: Value) -> Value:
        """A carry's buffer, with this value if its micro-batch leaves the stack."""
        slot, leaves = tick.last_slots[port], tick.turn.leaves
        if self.layout(port).partial:
            return scope.add_to_slot(buffer, value, leaves, slot)
        kept = scope.call(lax.select, leaves, value, scope.read_slot(buffer, slot))
        return scope.write_slot(buffer, kept, slot)

    def _operand(self, scope: Scope, tick: _Tick, port: Op, value: Value) -> Value:
        """A constant or a carry's first value, for this tick's micro-batch."""
        if self.layout(port).partial:
            return scope.zeros(self.pieces.like(port.outputs[0]))
        if self.layout(port).cut_axes:
            return scope.read_slot(value, tick.slots[port])
        return value

    def _chunk(
        self, scope: Scope, tick: _Tick, state: State, operands: Mapping[Op, Value]
    ) -> State:
        """Put the carries through this stage's layers."""
        pipeline, each = self.pipeline, self.pipeline.layers_in_chunk(self._layers)
        known = {
            port: self._operand(scope, tick, port, operands[port])
            for port in ports_of(self.scan, Role.CONSTANT)
        }
        scanned = ports_of(self.scan, Role.SCANNED)
        # Weights are scanned as they were, so that their gathers can run a layer ahead.
        weights = {
            port: scope.reshape(operands[port], operands[port].shape[1:])
            for port in scanned
            if operands[port].shape[0] == 1
        }

        def layer(scope: Scope, number: Value, state: State, layers: list[Value]) -> State:
            values = known | dict(zip(weights, layers))
            values |= {port: state[Kind.OUTGOING, port] for port in self.carries}
            for port in (port for port in scanned if port not in weights):
                values[port] = scope.read_slot(operands[port], tick.slots[port], number)
            return self._layer(scope, tick, number, state, values)

        # No collective runs beside a loop, so a send that lags needs the layers in its own block.
        run = unrolled_loop if each == 1 or pipeline.lag > 1 else loop
        return run(scope, each, state, layer, list(weights.values()), self.scan.params["reverse"])

    def _layer(
        self, scope: Scope, tick: _Tick, number: Value, state: State, values: Mapping[Op, Value]
    ) -> State:
        (body,), pieces, following = self.scan.blocks, replace(self.pieces, of={}), {}
        pieces.of.update((port.outputs[0], value) for port, value in values.items())
        inside = Scope(scope.origin, trip=lambda: tick.turn.microbatch)
        for op in body.ops:
            pieces.add(op, inside, {})
        results = {
            use.op: pieces.operand(use, inside, {}, pieces.like(use.op.outputs[0]).dtype)
            for use in body.results
        }
        _run_inside(inside.ops)
        scope.ops += inside.ops
        is_real = self._is_real(scope, tick, number)
        for (kind, port), old in state.items():
            new = results[port]
            if kind is Kind.BUFFER and self.layout(port).partial:
                new = scope.add_to_slot(old, new, tick.turn.is_busy, tick.slots[port], number)
            elif kind is Kind.BUFFER:
                new = scope.write_slot(old, new, tick.slots[port], number)
            elif is_real:
                new = scope.call(lax.select, is_real, new, old)
            following[kind, port] = new
        return following

    def _is_real(self, scope: Scope, tick: _Tick, number: Value) -> Value | None:
        """Whether a layer is not padding. None if none is."""
        stages, each = self.pipeline.stages, self.pipeline.layers_in_chunk(self._layers)
        if stages * self.pipeline.chunks * each == self._layers:
            return None

        def is_real(chunk: Any, stage: Any, number: Any) -> Any:
            return (chunk * stages + stage) * each + number < self._layers

        return scope.call(is_real, tick.turn.chunk, tick.stage, number)


def _run_inside(ops: list[Op]) -> None:
    """cuDNN's attention is the only outside operation of a piece. On shards it is one kernel."""
    for op in ops:
        op.outside = False
        for block in op.blocks:
            _run_inside(block.ops)
