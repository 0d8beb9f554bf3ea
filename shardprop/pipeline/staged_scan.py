"""What the stages hold for one scan. That follows from how a port's value is cut in micro-batches:

                cut                         the same for all        a sum over them
constant        read by micro-batch         on every stage
carry           travels with its micro-batch, and is taken from the last stage
scanned         a slot for each, on its     on its layer's stage
stacked         layer's stage               on its layer's stage    added up there
"""

from __future__ import annotations

import enum
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property, partial

from shardprop.ir.graph import Op, Role, Use, Value
from shardprop.passes.scans import ports_of
from shardprop.passes.scope import Scope, integers, typed
from shardprop.pieces.piece import Pieces
from shardprop.pieces.stacks import Stacking
from shardprop.pipeline.buffers import Dealing
from shardprop.pipeline.timetable import Pipeline
from shardprop.sharding.layout import Layout, Sizes


class Kind(enum.Enum):
    """What a stage holds for a port, from tick to tick."""

    RECEIVED = enum.auto()  # a carry from the stage before
    OUTGOING = enum.auto()  # one that has yet to be sent, if sends lag
    BUFFER = enum.auto()  # a stack's slots, or a carry's last values


State = dict[tuple[Kind, Op], Value]


@dataclass
class StagedScan:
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
    operands: dict[Op, Value] = field(default_factory=dict, init=False)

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
    def layers(self) -> int:
        return self.scan.params["length"]

    def stacking(self, port: Op, count: int = 0) -> Stacking | None:
        layout = self.layout(port)
        return Stacking.of(layout, count or self.pipeline.microbatches) if layout.cut_axes else None

    def _dealing(self, port: Op) -> Dealing:
        return Dealing(self.pipeline, self.layers, self.stacking(port))

    def microbatch_slots(self, port: Op, by_round: Collection[Op]) -> int:
        if not self.layout(port).cut_axes:
            return 1
        if port in by_round:
            return self.pipeline.each_round
        return self.pipeline.alive if port in self.ring else self.pipeline.microbatches

    def has_spare(self, port: Op) -> bool:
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
            self.operands[port] = value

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
            value, slots = port.outputs[-1], self.microbatch_slots(port, self.lasts_by_round)
            piece = self.pieces.like(value)
            dtype = (
                self.pieces.total_type(value, piece) if self.layout(port).partial else piece.dtype
            )
            shape = self.pipeline.stages * slots, *piece.shape
            if port.role is Role.STACKED:
                slots = slots * self.pipeline.chunks + self.has_spare(port)
                each = self.pipeline.layers_in_chunk(self.layers)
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
