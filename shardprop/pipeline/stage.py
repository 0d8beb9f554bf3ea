"""What the ticks are made of: a region in which each stage has its own values, loops, and slots."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax import lax

from shardprop.frontend.builder import traced_on
from shardprop.frontend.manual import at_least, bar_divergent_regions
from shardprop.ir.graph import Block, Op, Role, Use, Value, port
from shardprop.passes.scans import PortMaker, close_over, close_scan, new_scan
from shardprop.passes.scope import Scope, integers
from shardprop.pipeline.timetable import Pipeline
from shardprop.resharding.arrays import is_key
from shardprop.sharding.layout import Layout, Pin, Sizes

Key = TypeVar("Key", bound=Hashable)


class Stages:
    """A region like the user's `shard_map`. Outside it, the stages' own values lie one after
    another in the first dimension. Any other value that it reads is the same on all."""

    def __init__(self, outside: Scope, pipeline: Pipeline, scan: Op, sizes: Sizes) -> None:
        self.outside, self.pipeline, self.scan = outside, pipeline, scan
        self.sizes = sizes
        self.scope = Scope(outside.origin)
        self._entries: list[Op] = []

    def own(self, value: Value) -> Value:
        block = value.like((value.shape[0] // self.pipeline.stages, *value.shape[1:]))
        return self._enter(value, block, self._by_stage(value))

    def number(self) -> Value:
        return self._traced(self.scope, partial(lax.axis_index, self.pipeline.axes))

    def sent(self, scope: Scope, value: Value) -> Value:
        """What the stage before has sent."""

        def send(x: Any) -> Any:
            if is_key(x.dtype):
                data = send(jax.random.key_data(x))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
            return lax.ppermute(
                x, self.pipeline.axes, self.pipeline.sends(self.scan.params["reverse"])
            )

        return self._traced(scope, send, value)

    def finish(self, results: Mapping[Key, Value]) -> dict[Key, Value]:
        """Add the region, and return its results as they are outside."""
        exits = []
        for value in results.values():
            whole = value.like((value.shape[0] * self.pipeline.stages, *value.shape[1:]))
            pins = _free(value), self._by_stage(whole)
            exits.append(self._port(value, whole, Role.EXIT, pins))
        body = Block([], self.scope.ops, [Use(each, 0) for each in exits])
        known = [each.outputs[0] for each in self._entries]
        close_over(body, lambda value: self._enter(value, value.like(), _free(value)), known)
        body.params = [each.outputs[0] for each in self._entries]
        bar_divergent_regions(body, tuple(self.sizes.whole))
        inputs, outputs = [x.inputs[0] for x in self._entries], [x.outputs[0] for x in exits]
        stack = self.scan.params["length"], self.scan.params["reverse"]
        params = {"barred": self.pipeline.axes, "stack": stack}
        region = Op("manual", inputs, outputs, params, self.scan.origin)
        region.ports, region.blocks = self._entries + exits, [body]
        region.feeds = [Use(each, 0) for each in self._entries]
        self.outside.ops.append(region)
        return dict(zip(results, outputs))

    def _traced(self, scope: Scope, fn: Callable[..., Any], *operands: Value) -> Value:
        axes = [(axis, self.sizes[axis]) for axis in self.pipeline.axes]
        return scope.inline(traced_on(fn, operands, axes=axes), *operands)[0]

    def _by_stage(self, value: Value) -> Pin:
        return at_least(Layout.plain([self.pipeline.axes, *[()] * (len(value.shape) - 1)]))

    def _enter(self, value: Value, block: Value, pin: Pin) -> Value:
        self._entries.append(self._port(value, block, Role.ENTER, (pin, _free(block))))
        return block

    def _port(self, operand: Value, result: Value, role: Role, pins: Sequence[Pin]) -> Op:
        made = port([operand], [result], self.outside.origin, role)
        # A gradient's terms may wait from round to round.
        made.pins, made.params = pins, {"passes_sums": True}
        return made


def _free(value: Value) -> Pin:
    return Pin.free(len(value.shape))


Trip = Callable[[Scope, Value, dict[Key, Value], list[Value]], dict[Key, Value]]


def loop(
    scope: Scope,
    length: int,
    state: Mapping[Key, Value],
    trip: Trip[Key],
    stacks: Sequence[Value] = (),
    reverse: bool = False,
    unrolled: bool = False,
) -> dict[Key, Value]:
    """Add a scan, or its trips one after another. `trip` takes the trip's number, the state and a
    layer of each stack."""
    if unrolled:
        for number in map(integers, range(length)[:: -1 if reverse else 1]):
            state = trip(scope, number, dict(state), [scope.read_slot(x, number) for x in stacks])
        return dict(state)
    scan = new_scan(scope.origin, length, reverse)
    ports = PortMaker(scan)
    carries = {key: ports.carry(value) for key, value in state.items()}
    current = {key: carry.outputs[0] for key, carry in carries.items()}
    # XLA adds to a slot in place only if it sees that the slot that is read is the one written.
    # It does for a carry, and not for a layer of `arange`.
    counter = ports.carry(integers(length - 1 if reverse else 0))
    body = Scope(scope.origin, scan.blocks[0].ops)
    following = trip(body, counter.outputs[0], current, [*map(ports.layer, stacks)])
    counter.inputs[1] = body.call(lax.add, counter.outputs[0], integers(-1 if reverse else 1))
    for key, carry in carries.items():
        carry.inputs[1] = following[key]
    close_scan(scan)
    scope.ops.append(scan)
    return {key: carry.outputs[1] for key, carry in carries.items()}
