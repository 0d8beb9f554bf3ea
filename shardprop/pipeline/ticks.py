"""The loop over a scan's ticks, and in it the loop over a stage's layers."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from shardprop.frontend.builder import traced_on
from shardprop.ir.graph import Op, Role, Value
from shardprop.passes.scans import ports_of
from shardprop.passes.scope import Scope
from shardprop.pipeline.stage import Stages, loop
from shardprop.pipeline.staged_scan import Kind, StagedScan, State
from shardprop.pipeline.timetable import Turn


class _Tick(NamedTuple):
    """`slots` has the one that each port's buffer is read or written at, and `last_slots` that of
    each carry's last value."""

    turn: Turn
    stage: Value
    slots: dict[Op, Value]
    last_slots: dict[Op, Value]


class Ticks:
    def __init__(self, staged: StagedScan) -> None:
        self.staged, self.scan, self.pipeline = staged, staged.scan, staged.pipeline

    def run(
        self, scope: Scope, first: Value, count: int, state: State, given: Mapping[Op, Value]
    ) -> State:
        """So many ticks. `given` are the operands that `take_operands` left. A carry that has none
        is not started in these ticks."""
        stages = Stages(scope, self.pipeline, self.scan, self.staged.sizes)
        inside, operands = stages.scope, {**self.staged.operands, **given}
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
            count = self.staged.microbatch_slots(port, by_round)
            found = lax.rem(turn.microbatch, np.int32(count))
            if port.role in (Role.SCANNED, Role.STACKED):
                found = found * pipeline.chunks + turn.chunk
            if self.staged.has_spare(port):
                found = lax.select(turn.is_busy, found, np.int32(count * pipeline.chunks))
            return found

        def when(first: Any, number: Any, stage: Any) -> Any:
            turn = pipeline.turn(first + number, stage, self.scan.params["reverse"])
            slots = [slot(turn, port, self.staged.firsts_by_round) for port in ports]
            return (
                turn,
                slots,
                [slot(turn, port, self.staged.lasts_by_round) for port in self.staged.carries],
            )

        found = iter(scope.inline(traced_on(when, [first, number, stage]), first, number, stage))
        turn = Turn(*itertools.islice(found, len(Turn._fields)))
        return _Tick(turn, stage, dict(zip(ports, found)), dict(zip(self.staged.carries, found)))

    def _tick(
        self, scope: Scope, stages: Stages, tick: _Tick, state: State, operands: Mapping[Op, Value]
    ) -> State:
        following = dict(state)
        for port in self.staged.carries if self.pipeline.lag > 1 else ():
            following[Kind.RECEIVED, port] = stages.sent(scope, state[Kind.OUTGOING, port])
        moving = {key: x for key, x in state.items() if key[1].role is Role.STACKED}
        for port in self.staged.carries:
            value = state[Kind.RECEIVED, port]
            if port in operands:
                fresh = self._operand(scope, tick, port, operands[port])
                value = scope.call(lax.select, tick.turn.enters, fresh, value)
            moving[Kind.OUTGOING, port] = value
        moving = self._chunk(scope, tick, moving, operands)
        for port in self.staged.carries:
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
        if self.staged.layout(port).partial:
            return scope.add_to_slot(buffer, value, leaves, slot)
        kept = scope.call(lax.select, leaves, value, scope.read_slot(buffer, slot))
        return scope.write_slot(buffer, kept, slot)

    def _operand(self, scope: Scope, tick: _Tick, port: Op, value: Value) -> Value:
        """A constant or a carry's first value, for this tick's micro-batch."""
        if self.staged.layout(port).partial:
            return scope.zeros(self.staged.pieces.like(port.outputs[0]))
        if self.staged.layout(port).cut_axes:
            return scope.read_slot(value, tick.slots[port])
        return value

    def _chunk(
        self, scope: Scope, tick: _Tick, state: State, operands: Mapping[Op, Value]
    ) -> State:
        """Put the carries through this stage's layers."""
        pipeline, each = self.pipeline, self.pipeline.layers_in_chunk(self.staged.layers)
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
            values |= {port: state[Kind.OUTGOING, port] for port in self.staged.carries}
            for port in (port for port in scanned if port not in weights):
                values[port] = scope.read_slot(operands[port], tick.slots[port], number)
            return self._layer(scope, tick, number, state, values)

        # No collective runs beside a loop, so a send that lags needs the layers in its own block.
        unrolled, reverse = each == 1 or pipeline.lag > 1, self.scan.params["reverse"]
        return loop(scope, each, state, layer, list(weights.values()), reverse, unrolled)

    def _layer(
        self, scope: Scope, tick: _Tick, number: Value, state: State, values: Mapping[Op, Value]
    ) -> State:
        (body,), pieces, following = self.scan.blocks, replace(self.staged.pieces, of={}), {}
        pieces.of.update((port.outputs[0], value) for port, value in values.items())
        inside = Scope(scope.origin, trip=lambda: tick.turn.microbatch)
        for op in body.ops:
            pieces.add(op, inside, {})
        results = {
            use.op: pieces.operand(use, inside, {}, pieces.like(use.op.outputs[0]).dtype)
            for use in body.results
        }
        scope.ops += inside.ops
        is_real = self._is_real(scope, tick, number)
        for (kind, port), old in state.items():
            new = results[port]
            if kind is Kind.BUFFER and self.staged.layout(port).partial:
                new = scope.add_to_slot(old, new, tick.turn.is_busy, tick.slots[port], number)
            elif kind is Kind.BUFFER:
                new = scope.write_slot(old, new, tick.slots[port], number)
            elif is_real:
                new = scope.call(lax.select, is_real, new, old)
            following[kind, port] = new
        return following

    def _is_real(self, scope: Scope, tick: _Tick, number: Value) -> Value | None:
        """Whether a layer is not padding. None if none is."""
        stages, each = self.pipeline.stages, self.pipeline.layers_in_chunk(self.staged.layers)
        if stages * self.pipeline.chunks * each == self.staged.layers:
            return None

        def is_real(chunk: Any, stage: Any, number: Any) -> Any:
            return (chunk * stages + stage) * each + number < self.staged.layers

        return scope.call(is_real, tick.turn.chunk, tick.stage, number)
