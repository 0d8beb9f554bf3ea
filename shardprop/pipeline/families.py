"""Finds the like layers that a Python loop has left in a block.

A *family* is the same operation in each layer. One family of products is the seed, and the others
are found along the values: the makers of a family's operands are a family if they are alike, and
so are the readers of its results. A layer ends where that fails, as at the first one's input:

    x0 = embed      a0 = x0 @ w0      x1 = tanh a0      a1 = x1 @ w1      x2 = tanh a1

Here `(a0, a1)` leads to `(x1, x2)`, but not back to `(x0, x1)`. The backward pass reads each
layer's values, so its families are found too.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from shardprop.ir.graph import Block, Op, Value

# The first layer may lack an operation, as it does the gradient of an input that is only data.
Family = tuple[Op | None, ...]
Column = tuple[Value | None, ...]  # a value of each layer


def model(family: Family) -> Op:
    """The member that stands for all."""
    assert family[1]
    return family[1]


def operands(family: Family, index: int) -> Column:
    return tuple(op.inputs[index] if op else None for op in family)


def results(family: Family, index: int) -> Column:
    return tuple(op.outputs[index] if op else None for op in family)


class Made(NamedTuple):
    op: Op
    index: int  # type: ignore[assignment]


class Matcher:
    """For one block. Only operations that it `may_take` are in families. `by_line`, like ones must
    come from the same line, which tells a layer's norm from the last one."""

    def __init__(self, block: Block, may_take: Callable[[Op], bool], by_line: bool) -> None:
        self.may_take = cache(may_take)
        self.place = {op: place for place, op in enumerate(block.ops)}
        self.makers = {x: Made(op, i) for op in block.ops for i, x in enumerate(op.outputs)}
        self.readers: dict[Value, list[Made]] = defaultdict(list)
        for op in block.ops:
            for index, value in enumerate(op.inputs):
                self.readers[value].append(Made(op, index))
        numbers: dict[object, int] = {}

        @cache
        def kind(op: Op) -> int:
            return numbers.setdefault((by_line and op.origin.calls(), _form(op)), len(numbers))

        self.kind = kind

    def families(self, seed: Family) -> list[Family]:
        return _Growth(self, seed).run()


def _form(op: Op) -> object:
    """The same for operations that compute the same from their operands."""
    numbers: dict[Value, int] = {}

    def named(value: Value) -> object:
        return numbers.setdefault(value, len(numbers)) if value.producer else value.size and value

    def alone(each: Op) -> object:
        types = [(value.shape, value.dtype) for value in each.tensors]
        return (
            each.name,
            each.role,
            *each.params.items(),
            *types,
            *each.pins,
            each.origin.eqn and each.origin.eqn.ctx,
        )

    if not op.ports:
        return alone(op)
    feeds = set(op.feeds)
    inside = [
        (alone(each), *(named(x) for i, x in enumerate(each.tensors) if (each, i) not in feeds))
        for each in op.walk()
    ]
    return alone(op), *(alone(x) for block in op.blocks for x in block.regions()), *inside


class _Growth:
    """The order of its steps decides in which layer an operation falls. Those that are most sure go
    first: to the seed's own makers, then to readers in the order of the program, then to other
    makers, and last to what the first layer lacks."""

    def __init__(self, matcher: Matcher, seed: Family) -> None:
        self.matcher = matcher
        self.found: list[Family] = []
        self.taken: set[Op] = set()
        self._unread: list[tuple[int, int]] = []  # a heap of places, each with a family's number
        self._unmade: list[Family] = []
        self._lacking: list[Family] = []
        self._passed_on: set[Column] = set()  # what layers hand to the next, less the last one's
        self._take(seed)

    def run(self) -> list[Family]:
        while self._unmade:
            self._to_makers(self._unmade.pop())
        while self._unread or self._unmade or self._lacking:
            if self._unread:
                self._to_readers(self.found[heapq.heappop(self._unread)[1]])
            elif self._unmade:
                self._to_makers(self._unmade.pop())
            else:
                self._take(self._lacking.pop())
        return self.found

    def _take(self, family: Family) -> bool:
        matcher, ops = self.matcher, list(filter(None, family))
        if len(set(ops)) < len(ops) or not self.taken.isdisjoint(ops):
            return False
        if not all(map(matcher.may_take, ops)) or len(set(map(matcher.kind, ops))) > 1:
            return False
        heapq.heappush(self._unread, (matcher.place[model(family)], len(self.found)))
        self.found.append(family)
        self._unmade.append(family)
        self.taken.update(ops)
        return True

    def _to_makers(self, family: Family) -> None:
        for index in range(len(model(family).inputs)):
            column = operands(family, index)
            made = [self.matcher.makers.get(value) if value else None for value in column]
            indices = {each and each.index for each, value in zip(made, column) if value}
            makers = tuple(each.op if each else None for each in made)
            if None in indices or len(indices) > 1 or not self._take(makers):
                self._passed_on.add(column[1:])

    def _to_readers(self, family: Family) -> None:
        """Of its results, and of its operands, which may have come from the layer before."""
        op = model(family)
        made = [results(family, index) for index in range(len(op.outputs))]
        read = [operands(family, index) for index in range(len(op.inputs))]
        for column in [x for x in made if x[:-1] not in self._passed_on] + read:
            if column[0] is not column[1]:
                for readers in self._like_readers(column):
                    if readers[0]:
                        self._take(readers)
                    else:
                        self._lacking.append(readers)

    def _like_readers(self, column: Column) -> Iterator[Family]:
        layers = [self._free_readers(value) for value in column]
        for key in list(layers[1]):
            for turn in range(min(len(each[key]) for each in layers[1:])):
                yield tuple(each[key][turn] if each[key][turn:] else None for each in layers)

    def _free_readers(self, value: Value | None) -> dict[object, list[Op]]:
        found: dict[object, list[Op]] = defaultdict(list)
        readers: Sequence[Made] = self.matcher.readers.get(value, ()) if value else ()
        for op, index in readers:
            if op not in self.taken and self.matcher.may_take(op):
                found[self.matcher.kind(op), index].append(op)
        return found
