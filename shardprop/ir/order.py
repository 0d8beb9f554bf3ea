"""What follows from what, among the operations of one block."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Sequence

from shardprop.ir.graph import Op, Value


def ancestors(ops: Sequence[Op], ends: Collection[Op]) -> set[Op]:
    """The ends, and those of these operations that lead to one."""
    found, needed = set[Op](), set[Value]()
    for op in reversed(ops):
        if op in ends or not needed.isdisjoint(op.outputs):
            found.add(op)
            needed.update(op.inputs)
    return found


def descendants(ops: Sequence[Op], starts: Collection[Op]) -> set[Op]:
    """The starts, and those of these operations that follow from one."""
    found, made = set[Op](), set[Value]()
    for op in ops:
        if op in starts or not made.isdisjoint(op.inputs):
            found.add(op)
            made.update(op.outputs)
    return found


def producers_first(ops: Sequence[Op]) -> list[Op]:
    """As near their present order as can be, which effects keep. Any that wait for a cycle are
    left out."""
    makers = {value: place for place, op in enumerate(ops) for value in op.outputs}
    needs = [{makers[value] for value in op.inputs if value in makers} for op in ops]
    for before, place in itertools.pairwise(i for i, op in enumerate(ops) if op.has_effects):
        needs[place].add(before)
    waiting: list[list[int]] = [[] for _ in ops]
    for place, needed in enumerate(needs):
        for other in needed:
            waiting[other].append(place)
    ready, found = [place for place, needed in enumerate(needs) if not needed], []
    while ready:
        place = heapq.heappop(ready)
        found.append(ops[place])
        for reader in waiting[place]:
            needs[reader].remove(place)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    return found
