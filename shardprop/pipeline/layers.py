"""How the values of like layers flow from one to another, and whether a scan can say that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shardprop.ir.graph import Block, Op, Value
from shardprop.ir.order import ancestors, descendants
from shardprop.pipeline.families import Column, Family, Matcher, model, operands, results


class Source(NamedTuple):
    """A result of a family, in the layer so many after the reader's."""

    family: int
    index: int  # type: ignore[assignment]
    offset: int


class Layers:
    """Families that make up a stack, or fail to."""

    def __init__(self, matcher: Matcher, families: Sequence[Family]) -> None:
        self.matcher, self.seed = matcher, families[0]
        self.left_out = 0  # layers of the loop that differ from the others
        self.families: list[Family] = []
        self._steady: set[Column] = set()
        for family in sorted(families, key=lambda family: matcher.place[model(family)]):
            op = model(family)
            columns = (operands(family, index) for index in range(len(op.inputs)))
            if not op.outside and all(map(self.is_steady, columns)):  # it stays outside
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

    def _source(self, value: Value, layer: int) -> Source | None:
        made = self.matcher.makers.get(value)
        if not made or made.op not in self.members:
            return None
        number, its_layer = self.members[made.op]
        return Source(number, made.index, its_layer - layer)

    def source(self, number: int, column: Column) -> Source | None:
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
                given = (
                    column if not source else [first_of(column, source)] if source.offset else []
                )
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


def first_of(column: Column, source: Source) -> Value | None:
    """Of a carry."""
    return column[0 if source.offset < 0 else -1]
