"""How a pass makes its new graph: it edits a copy, one block at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from jax import lax

from shardprop.frontend.build import REWRITES
from shardprop.frontend.builder import Builder, Context
from shardprop.hardware.backend import CPU
from shardprop.ir.graph import Block, Graph, Op, Use, Value
from shardprop.ir.origin import Origin
from shardprop.sharding.layout import Sizes


def edit_blocks(graph: Graph, edit: Callable[[Block], None]) -> Graph:
    """A copy of the graph in which `edit` has changed each block, innermost first."""

    def visit(block: Block) -> None:
        for op in block.ops:
            for inner in op.blocks:
                visit(inner)
        edit(block)

    copy = Copier().graph(graph)
    visit(copy.body)
    copy.body.count_trips()
    return copy


def new_builder() -> Builder:
    """For a block's new list of operations. Those that are traced into it must ask nothing of a
    mesh or a back end, as slices, reshapes and reductions do not."""
    return Builder(Context(REWRITES, lambda _, x: x, Sizes(), CPU, True), [], Origin())


def define(builder: Builder, old: Value, new: Value) -> None:
    """Give an old value's readers the new one, by way of a reshape."""
    builder.block.ops.append(reshaped(old, new, builder.origin))


def reshaped(result: Value, operand: Value, origin: Origin) -> Op:
    params = {"new_sizes": result.shape, "dimensions": None, "sharding": None}
    return Op("reshape", [operand], [result], params, origin, lax.reshape_p).adopt_outputs()


def rename_operands(op: Op, names: Mapping[Value, Value]) -> None:
    if not names.keys().isdisjoint(op.inputs):
        set_operands(op, [names.get(value, value) for value in op.inputs])


def set_operands(op: Op, values: list[Value]) -> None:
    op.inputs = values
    for (port, index), value in zip(op.feeds, values):
        port.inputs[index] = value


def rename_results(block: Block, names: Mapping[Value, Value]) -> None:
    for use in block.results:
        use.op.inputs[use.index] = names.get(use.value, use.value)


class Copier:
    """Makes each copy when it is first asked for, because a carry's port names the value that
    the loop's body makes later. `copies` has that of each operation and block so far."""

    def __init__(self) -> None:
        self.copies: dict[Any, Any] = {}
        self._values: dict[Value, Value] = {}
        self._ports: dict[Op, Op] = {}

    def graph(self, old: Graph) -> Graph:
        body = self._block(old.body)
        arguments = [self._port(each) for each in old.arguments]
        results = [self._port(each) for each in old.results]
        alike = [(self._port(argument), self._port(result)) for argument, result in old.alike]
        return Graph(body, arguments, results, alike)

    def beside(self, old: Op) -> Op:
        """An operation or a region with the same operands, and results of its own."""
        self._values.update(zip(old.inputs, old.inputs))
        return self._op(old)

    def _block(self, old: Block) -> Block:
        params = [self._value(value) for value in old.params]
        ops = [self._op(op) for op in old.ops]
        results = [self._use(use) for use in old.results]
        self.copies[old] = Block(params, ops, results, old.trips, old.share)
        return self.copies[old]

    def _op(self, old: Op) -> Op:
        new = old.with_tensors([*map(self._value, old.inputs)], [*map(self._value, old.outputs)])
        self.copies[old] = new
        if not old.ports:
            return new.adopt_outputs()
        new.ports = [self._port(each) for each in old.ports]
        new.blocks = [self._block(block) for block in old.blocks]
        new.feeds = [self._use(use) for use in old.feeds]
        return new

    def _port(self, old: Op) -> Op:
        if old not in self._ports:
            self._ports[old] = self._op(old)
        return self._ports[old]

    def _use(self, old: Use) -> Use:
        return Use(self._port(old.op), old.index)

    def _value(self, old: Value) -> Value:
        if old.producer is None:  # a constant refers to nothing, so graphs can share it
            return old
        new = self._values.get(old)
        if new is None:
            new = self._values[old] = old.like()
            new.name = old.name
            new.folded = old.folded
        return new
