"""Where loops over pieces are wanted: round the batch, and round values that are too large."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from shardprop.errors import ShardingError
from shardprop.ir.graph import Op, Value
from shardprop.pieces.part import Finder, Loop, Part

# How many devices share a dimension of an operation's tensor.
Shards = Callable[[Op, int, int], int]

_NEAR = 4  # a guess: an MLP's hidden values are at least so many times its input


class Batch:
    """The dimension of the heaviest operation along which most of the program can be cut."""

    def __init__(self, finder: Finder) -> None:
        self.finder = finder
        graph, axis = finder.graph, finder.axis(2)
        ops = [op for op in graph.ops if not op.role and op not in graph.barred and op.outputs]
        self._weights = {op: _weight(finder, op) for op in ops}
        self.seed = max(
            (op for op in ops if axis.space(op).factors),
            key=self._weights.__getitem__,
            default=None,
        )
        # The factor, with its place, that reaches most. If two do, the one that is coupled least.
        self.factor, self.place, self.size = "", (0, 0), 1
        self.reached = self.held = 0.0  # the weights of what has that dimension, and of what is cut
        for name, (tensor, dim), size in _dimensions(finder, self.seed) if self.seed else ():
            smallest = next((count for count in range(2, size + 1) if size % count == 0), 0)
            if part := smallest and self._part(name, size // smallest, smallest)[1]:
                score = self._weight_of(part.chosen), self._weight_of(part.inside)
                if score > (self.reached, self.held):
                    self.factor, self.place, self.size = name, (tensor, dim), size
                    self.reached, self.held = score

    def _weight_of(self, ops: Iterable[Op]) -> float:
        return math.fsum(self._weights.get(op, 0) for op in ops)

    def _part(self, factor: str, runs: int, count: int) -> tuple[Loop, Part | None]:
        """With some of each device's rows in each piece, unless a kernel needs them in order."""
        assert self.seed
        found = []
        for each in dict.fromkeys([runs, 1]):
            loop = Loop(self.finder.graph.ops.index(self.seed), factor, each, count, 0)
            part = self.finder.part(loop)
            found.append((loop, part))
            if part and not part.couplings:
                break
        return max(found, key=lambda pair: self._weight_of(pair[1].inside) if pair[1] else -1)

    def counts(self, shards: Shards) -> list[int]:
        """The numbers of micro-batches that leave each device an equal share of each."""
        local = self.size // math.gcd(self.size, shards(self.seed, *self.place)) if self.seed else 1
        return [count for count in range(2, local + 1) if local % count == 0]

    @property
    def is_separable(self) -> bool:
        """Whether a loop could hold most of the work on it."""
        return self.held > self.reached / 2

    def loops(self, count: int, is_forced: bool) -> tuple[Loop, ...]:
        """The one over so many micro-batches. If it `is_forced`, it must hold all the batch's heavy
        work, or this raises."""
        if not is_forced:
            loop, part = (
                self._part(self.factor, self.size // count, count) if self.factor else (None, None)
            )
            return (loop,) if loop and part and part.ops else ()
        asked = f"microbatches={count} is not possible"
        if not self.seed or not self.factor:
            raise ShardingError(f"{asked}: the function has no batch to cut. Leave it to sp.AUTO.")
        where = f"the batch of {self.size}, as at {self.seed.origin.source()}"
        runs = 1 if self.size % count else self.size // count
        loop, part = self._part(self.factor, runs, count) if count <= self.size else (None, None)
        if not loop or not part or (part.couplings and self.size % count):
            raise ShardingError(f"{asked}: it does not divide {where}. Give a number that does.")
        if part.couplings:
            op = part.couplings[0]
            raise ShardingError(
                f"{asked}: the {_described(op)} at {op.origin.source()} couples the rows of "
                f"{where}, and more work on those rows waits for it. Compute that for each row "
                "alone, or leave microbatches to sp.AUTO."
            )
        return (loop,)


def _described(op: Op) -> str:
    return {"port": "loop or branch", "manual": "shard_map"}.get(op.name, op.name)


def _weight(finder: Finder, op: Op) -> float:
    """Its flops, and one for each element of its results."""
    flops = finder.axis(2).space(op).unsharded.effort.flops
    return op.trips * (flops + sum(value.size for value in op.outputs))


def _dimensions(finder: Finder, op: Op) -> Iterator[tuple[str, tuple[int, int], int]]:
    """Each factor's name, with one of its places and its size there."""
    space = finder.axis(2).space(op)
    for name, factor in zip(space.names, space.factors):
        if factor.places:
            tensor, dim, _ = min(factor.places, key=lambda x: op.tensors[x.tensor].shape[x.dim])
            yield name, (tensor, dim), op.tensors[tensor].shape[dim]


def loops_around(finder: Finder, wanted: Mapping[Op, int], shards: Shards) -> tuple[Loop, ...]:
    """Loops that do not overlap, to make these operations' results so many times smaller."""
    numbers = {op: number for number, op in enumerate(finder.graph.ops)}
    loops, taken = [], set[Op]()
    for op in sorted(wanted, key=lambda op: (-wanted[op], -op.outputs[0].size)):
        if op in taken:
            continue
        found: list[tuple[int, int, int, Loop, set[Op]]] = []
        for loop in _options(finder, op, numbers[op], wanted[op], shards):
            part = finder.part(loop)
            if (
                part
                and _shrinks(part, op.outputs[0])
                and taken.isdisjoint(span := _span(finder, part))
            ):
                found.append((-min(loop.count, wanted[op]), _traffic(part), len(found), loop, span))
        if found:
            *_, loop, span = min(found)
            loops.append(loop)
            taken |= span
    return tuple(loops)


def _options(finder: Finder, op: Op, number: int, wanted: int, shards: Shards) -> Iterator[Loop]:
    for name, place, size in _dimensions(finder, op):
        devices = shards(op, *place)
        local = size // math.gcd(size, devices)
        if local == 1:
            continue
        count = next(n for n in range(min(wanted, local), local + 1) if local % n == 0)
        if devices == 1 and count > 2 * wanted:
            count = wanted  # the last piece is padded
        # Whatever is larger than a piece had better be cut too, unless that leads to a coupling.
        for reach in dict.fromkeys([count, min(count, _NEAR)]):
            yield Loop(number, name, size // count if devices > 1 else 1, count, reach)


def _bytes(value: Value) -> int:
    return value.size * value.itemsize


def _shrinks(part: Part, value: Value) -> bool:
    """Whether the value stays in the loop, and nothing like it in size has to be stored whole."""
    assert value.producer
    if value.producer.op not in part.inside or not part.layout(value.producer, value).cut_axes:
        return False
    operands = [use.value for use in part.operands() if part.layout(use, use.value).cut_axes]
    whole = [x for x in (*operands, *part.results()) if x.producer and not x.name]
    is_cut = [x for x in whole if x in operands or part.layout(x.producer, x).cut_axes]
    return all(2 * x.size <= value.size for x in is_cut)


def _traffic(part: Part) -> int:
    """The bytes that enter and leave the loop. What is not cut does so on each trip."""
    layouts = {(use.value, part.layout(use, use.value)) for use in part.operands()}
    layouts |= {(value, part.layout(value.producer, value)) for value in part.results()}
    return sum(
        _bytes(value) * (1 if layout.cut_axes else part.axis.count) for value, layout in layouts
    )


def _span(finder: Finder, part: Part) -> set[Op]:
    """All that the loop holds, and what stands between those."""
    first = next(op for op in part.ops if op not in part.producers)
    span = part.block.ops[finder.place(first) : finder.place(part.ops[-1]) + 1]
    return {each for op in span for each in op.walk()} | part.inside
