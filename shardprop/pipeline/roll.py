"""Rolls a Python loop's layers into a scan, and their backward pass into another.

What an operand becomes follows from which layer makes it:

    its own, in the same pass       a value of the body
    its own, in the forward pass    a stack from one scan to the other
    the one before in the pass      a carry
    none                            a constant if all read the same, and else a stack of them
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardprop.ir.graph import Block, Graph, Op, Value
from shardprop.ir.order import ancestors, descendants, producers_first
from shardprop.passes.dead_code import drop_dead_code
from shardprop.passes.edit import Copier, set_operands
from shardprop.passes.scans import PortMaker, new_scan, set_ports
from shardprop.passes.scope import Scope
from shardprop.pieces.part import is_cut
from shardprop.pipeline.layers import Column, Family, Matcher, model, operands, results
from shardprop.pipeline.stacks import Stacks

# These bound planning time: the kinds of product that are tried as seeds, how many of one kind a
# layer may have, and the least share of the flops that a seed must have.
_MOST_SEEDS = 8
_MOST_IN_LAYER = 8
_LEAST_SHARE = 0.01


class Rolled(NamedTuple):
    """`between` is an operation that stands between like layers, and so kept them unrolled."""

    graph: Graph
    between: Op | None


def rolled(stacks: Stacks) -> Rolled:
    graph, between = stacks.finder.graph, None
    inside = {block for scan in stacks.weighted for block in scan.blocks[0].blocks()}
    copier = Copier()
    copy, copies = copier.graph(graph), copier.copies
    on_batch = {copies[op]: strategy for op, strategy in stacks.on_batch.items()}
    flops = {copies[op]: op.trips * stacks.finder.flops(op) for op in graph.ops if not op.role}
    scans, changed = {copies[scan] for scan in stacks.weighted}, False
    for block in [copies[block] for block in graph.body.blocks() if block not in inside]:
        weights = {op: math.fsum(flops.get(each, 0) for each in op.walk()) for op in block.ops}
        rows = {op for op in block.ops if weights[op] or is_cut(op, on_batch)}
        # What only prepares weights, or only follows from their gradients, stays outside.
        free = descendants(block.ops, rows) & ancestors(block.ops, rows) - scans
        free |= _from_constants(block)
        _order_gradients(block)
        for by_line in True, False:
            roller = _Roller(block, free, weights, by_line)
            found = roller.run()
            changed, between = changed or found, between or roller.between
            if found or scans:
                break
    return Rolled(drop_dead_code(copy) if changed else graph, between)


def _order_gradients(block: Block) -> None:
    """JAX may add two gradients the other way round in one layer. Put the earlier first in all."""
    places = {value: place for place, op in enumerate(block.ops) for value in op.outputs}
    for op in block.ops:
        if op.name == "add_any":
            op.inputs = sorted(op.inputs, key=lambda value: places.get(value, -1))


def _from_constants(block: Block) -> set[Op]:
    """Such as a mask that each layer makes for itself, of which no stack should be kept."""
    found, made = set[Op](), set[Value]()
    for op in block.ops:
        if not op.has_effects and all(x in made or not x.producer for x in op.inputs):
            found.add(op)
            made.update(op.outputs)
    return found


class _Source(NamedTuple):
    """A result of a family, in the layer so many after the reader's."""

    family: int
    index: int  # type: ignore[assignment]
    offset: int


class _Layers:
    """Families that make up a stack, or fail to."""

    def __init__(self, matcher: Matcher, families: Sequence[Family]) -> None:
        self.matcher, self.seed = matcher, families[0]
        self.left_out = 0  # layers of the loop that differ from the others
        self.families: list[Family] = []
        self._steady: set[Column] = set()
        for family in sorted(families, key=lambda family: matcher.place[model(family)]):
            op = model(family)
            columns = (operands(family, index) for index in range(len(op.inputs)))
            if not op.has_effects and all(map(self.is_steady, columns)):  # it stays outside
                self._steady.update(results(family, i) for i in range(len(op.outputs)))
            else:
                self.families.append(family)
        self.members = {
            op: (number, layer)
            for number, family in enumerate(self.families)
            for layer, op in enumerate(family)
            if op
        }

    def is_steady(self, column: Column) -> bool:
        """Whether it has the same contents in each layer."""
        values = [value for value in column if value]
        if not values[0].size or column in self._steady:
            return True
        return len(values) > 1 and len(set(values)) == 1

    def is_backward(self, number: int) -> bool:
        *_, first, second = self.families[number]
        return not first or not second or self.matcher.place[second] < self.matcher.place[first]

    def _source(self, value: Value, layer: int) -> _Source | None:
        made = self.matcher.makers.get(value)
        if not made or made.op not in self.members:
            return None
        number, its_layer = self.members[made.op]
        return _Source(number, made.index, its_layer - layer)

    def source(self, number: int, column: Column) -> _Source | None:
        """Of an operand of this family, if that is the same in each layer but one at the end."""
        found = {layer: self._source(x, layer) for layer, x in enumerate(column) if x}
        source = next(filter(None, found.values()), None)
        if not source or source.offset not in (0, 1 if self.is_backward(source.family) else -1):
            return None
        if self.is_backward(source.family) > self.is_backward(number):
            return None
        alike = all(x == source for i, x in found.items() if 0 <= i + source.offset < len(column))
        return source if alike else None

    def obstacle(self, block: Block) -> Op | None:
        """An operation that a pass's layers both feed and wait for, other than by their carries."""
        passes: list[set[Op]] = [set(), set()]
        for op, (number, _) in self.members.items():
            passes[self.is_backward(number)].add(op)
        for ops in passes:
            if stray := descendants(block.ops, ops) & ancestors(block.ops, ops) - ops:
                return min(stray, key=self.matcher.place.__getitem__)
        if not descendants(block.ops, passes[1]).isdisjoint(passes[0]):
            return model(self.seed)
        for number, family in enumerate(self.families):
            for index in range(len(model(family).inputs)):
                column, ops = operands(family, index), passes[self.is_backward(number)]
                source = self.source(number, column)
                given = column if not source else [_first(column, source)] if source.offset else []
                makers = (self.matcher.makers.get(value) for value in given if value)
                if any(made and made.op in ops for made in makers):
                    return model(family)
        return None

    def has_carry(self) -> bool:
        sources = (
            self.source(number, operands(family, index))
            for number, family in enumerate(self.families)
            for index in range(len(model(family).inputs))
        )
        return any(source and source.offset < 0 for source in sources)


def _first(column: Column, source: _Source) -> Value | None:
    """Of a carry."""
    return column[0 if source.offset < 0 else -1]


class _Roller:
    """Rolls the stacks of one block. `free` are the operations that a layer may have."""

    def __init__(self, block: Block, free: set[Op], flops: dict[Op, float], by_line: bool) -> None:
        self.block, self.free, self.flops, self.by_line = block, free, flops, by_line
        self.between: Op | None = None
        self._most = 0

    def run(self) -> bool:
        """Whether there was any."""
        matcher, changed = self._matcher(), False
        for products in self._kinds(matcher):
            if self.free.issuperset(products) and (layers := self._best(matcher, products)):
                _Scans(self.block, layers).make()
                self.free -= layers.members.keys()
                matcher, changed = self._matcher(), True
        return changed

    def _matcher(self) -> Matcher:
        return Matcher(self.block, self.free.__contains__, self.by_line)

    def _kinds(self, matcher: Matcher) -> list[list[Op]]:
        """The forward products of each kind, the heaviest first."""
        kinds = defaultdict(list)
        for op in self.block.ops:
            if op in self.free and self.flops[op] and not op.origin.is_backward():
                kinds[matcher.kind(op)].append(op)
        least = _LEAST_SHARE * math.fsum(self.flops.values())
        found = [ops for ops in kinds.values() if ops[1:] and self._weight(ops) >= least]
        return sorted(found, key=lambda ops: -self._weight(ops))[:_MOST_SEEDS]

    def _weight(self, ops: Any) -> float:
        return math.fsum(self.flops[op] for op in ops)

    def _best(self, matcher: Matcher, products: list[Op]) -> _Layers | None:
        """With the fewest of these products in a layer. The first layer or the last may differ."""
        for each in range(1, min(len(products) // 2, _MOST_IN_LAYER) + 1):
            seed = tuple(products[::each])
            found = list(self._valid(matcher, [seed, seed[1:], seed[:-1]]))
            if found:
                best = max(found, key=lambda layers: self._weight(layers.members))
                best.left_out = len(seed) - len(best.seed)
                return best
        return None

    def _valid(self, matcher: Matcher, seeds: Sequence[Family]) -> Iterator[_Layers]:
        for seed in (seed for seed in seeds if seed[1:]):
            families = matcher.families(seed)
            layers = _Layers(matcher, families)
            if obstacle := layers.obstacle(self.block):
                if len(families) > self._most:  # the nearest miss
                    self.between, self._most = obstacle, len(families)
            elif layers.has_carry():
                yield layers


class _Scans:
    """Puts scans in the place of some layers."""

    def __init__(self, block: Block, layers: _Layers) -> None:
        self.block, self.layers = block, layers
        origin, count = model(layers.seed).origin, len(layers.seed)
        self.scans = [
            new_scan(origin, count, back, left_out=layers.left_out) for back in (False, True)
        ]
        self.ports = [PortMaker(scan) for scan in self.scans]
        self.outside = Scope(origin)
        self.made: list[Op] = []  # for each family
        self.carries: dict[_Source, dict[Value | None, Op]] = defaultdict(dict)  # by first value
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
        column, ports = (
            operands(layers.families[number], index),
            self.ports[layers.is_backward(number)],
        )
        if source := layers.source(number, column):
            its_ports = self.ports[layers.is_backward(source.family)]
            if source.offset:
                value = self._carry(its_ports, source, _first(column, source), column).outputs[0]
            else:
                value = self.made[source.family].outputs[source.index]
            return value if ports is its_ports else ports.layer(its_ports.stack(value))
        value = model(layers.families[number]).inputs[index]
        if layers.is_steady(column):
            return ports.constant(value) if value.producer else value
        return ports.layer(self._stack(column))

    def _carry(self, ports: PortMaker, source: _Source, first: Value | None, column: Column) -> Op:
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
        column, is_backward = (
            results(family, index),
            self.layers.is_backward(number),
        )
        wanted = {layer: value for layer, value in enumerate(column) if value and value in read}
        carries = self.carries.get(_Source(number, index, 1 if is_backward else -1))
        if carries and (last := wanted.pop(0 if is_backward else len(column) - 1, None)):
            self.outside.define(last, next(iter(carries.values())).outputs[1])
        if wanted:
            stack = self.ports[is_backward].stack(self.made[number].outputs[index])
            parts = [wanted.get(i) or stack.like(stack.shape[1:]) for i in range(len(column))]
            unstack = Op("unstack_layers", [stack], parts, {}, model(family).origin)
            self.outside.ops.append(unstack.adopt_outputs())
