"""Puts a scan in the place of like layers, and another in that of their backward pass.

What an operand becomes follows from which layer makes it:

    its own, in the same pass       a value of the body
    its own, in the forward pass    a stack from one scan to the other
    the one before in the pass      a carry
    none                            a constant if all read the same, and else a stack of them
"""

from __future__ import annotations

from collections import defaultdict

from shardprop.ir.graph import Block, Op, Value
from shardprop.ir.order import producers_first
from shardprop.passes.edit import Copier, set_operands
from shardprop.passes.scans import PortMaker, new_scan, set_ports
from shardprop.passes.scope import Scope
from shardprop.pipeline.families import Column, model, operands, results
from shardprop.pipeline.layers import Layers, Source, first_of


class LayerScans:
    def __init__(self, block: Block, layers: Layers) -> None:
        self.block, self.layers = block, layers
        origin, count = model(layers.seed).origin, len(layers.seed)
        self.scans = [
            new_scan(origin, count, back, left_out=layers.left_out) for back in (False, True)
        ]
        self.ports = [PortMaker(scan) for scan in self.scans]
        self.outside = Scope(origin)
        self.made: list[Op] = []  # for each family
        self.carries: dict[Source, dict[Value | None, Op]] = defaultdict(dict)  # by first value
        self.stacks: dict[Column, Value] = {}

    def make(self) -> None:
        layers, block = self.layers, self.block
        for number, family in enumerate(layers.families):
            op = Copier().beside(model(family))
            set_operands(op, [self._operand(number, i) for i in range(len(op.inputs))])
            for each in op.walk():
                for value in each.outputs:
                    value.folded = ...  # it was one layer's
            self.made.append(op)
            self.scans[layers.is_backward(number)].blocks[0].ops.append(op)
        for source, carries in self.carries.items():
            for carry in carries.values():
                carry.inputs[1] = self.made[source.family].outputs[source.index]
        first = min(map(layers.matcher.place.__getitem__, layers.members))
        later = [op for op in block.ops[first:] if op not in layers.members]
        read = {x for op in [*later, *self.outside.ops] for x in op.inputs}
        read.update(port.inputs[0] for scan in self.scans for port in scan.ports)
        read.update(use.value for use in block.results)
        for number, family in enumerate(layers.families):
            for index in range(len(model(family).outputs)):
                self._give(number, index, read)
        scans = [scan for scan in self.scans if scan.blocks[0].ops]
        for scan in scans:
            set_ports(scan, scan.ports)
        block.ops = producers_first([*block.ops[:first], *scans, *self.outside.ops, *later])

    def _operand(self, number: int, index: int) -> Value:
        layers = self.layers
        column = operands(layers.families[number], index)
        ports = self.ports[layers.is_backward(number)]
        if source := layers.source(number, column):
            its_ports = self.ports[layers.is_backward(source.family)]
            if source.offset:
                value = self._carry(its_ports, source, first_of(column, source), column).outputs[0]
            else:
                value = self.made[source.family].outputs[source.index]
            return value if ports is its_ports else ports.layer(its_ports.stack(value))
        value = model(layers.families[number]).inputs[index]
        if layers.is_steady(column):
            return ports.constant(value) if value.producer else value
        return ports.layer(self._stack(column))

    def _carry(self, ports: PortMaker, source: Source, first: Value | None, column: Column) -> Op:
        known = self.carries[source]
        if first is None and known:  # any will do, for a layer whose result is not read
            return next(iter(known.values()))
        if first not in known:
            known[first] = ports.carry(first or self.outside.zeros(next(filter(None, column))))
        return known[first]

    def _stack(self, column: Column) -> Value:
        """One that lacks its first layer shares any other's."""
        if column not in self.stacks:
            values = [each or next(filter(None, column)) for each in column]
            self.stacks[column] = self.outside.emit(
                "stack_layers", values, values[0].like((len(values), *values[0].shape))
            )
            self.stacks.setdefault((None, *column[1:]), self.stacks[column])
        return self.stacks[column]

    def _give(self, number: int, index: int, read: set[Value]) -> None:
        """A family's results, to their readers outside the layers."""
        family = self.layers.families[number]
        column, is_backward = results(family, index), self.layers.is_backward(number)
        wanted = {layer: value for layer, value in enumerate(column) if value and value in read}
        carries = self.carries.get(Source(number, index, 1 if is_backward else -1))
        if carries and (last := wanted.pop(0 if is_backward else len(column) - 1, None)):
            self.outside.define(last, next(iter(carries.values())).outputs[1])
        if wanted:
            stack = self.ports[is_backward].stack(self.made[number].outputs[index])
            parts = [wanted.get(i) or stack.like(stack.shape[1:]) for i in range(len(column))]
            unstack = Op("unstack_layers", [stack], parts, {}, model(family).origin)
            self.outside.ops.append(unstack.adopt_outputs())
