"""Where loops over pieces are wanted: round the batch, and round values that are too large."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shardprop.errors import ShardingError
from shardprop.ir.graph import Op, Value, kin
from shardprop.passes.casts import is_weight
from shardprop.pieces.part import Finder, Loop, Part

# How many devices share a dimension of an operation's tensor.
Shards = Callable[[Op, int, int], int]

_NEARLY = 0.8  # of the work that the best dimension reaches. A guess.
_NEAR = 4  # a guess: an MLP's hidden values are at least so many times its input


class _Dimension(NamedTuple):
    """A factor of an operation, with one of its places and its size there."""

    factor: str
    tensor: int
    dim: int
    size: int


@dataclass(frozen=True)
class Batch:
    """The dimension of the heaviest operation along which most of the work can be cut. It
    `is_separable` if one loop could hold most of that."""

    seed: Op
    dimension: _Dimension
    is_separable: bool

    @staticmethod
    def of(finder: Finder) -> Batch | None:
        graph = finder.graph
        ops = [op for op in graph.ops if not op.role and op not in graph.barred and op.outputs]
        weights = {op: _weight(finder, op) for op in ops}
        ops = [op for op in ops if any(each.size > 1 for each in _dimensions(finder, op))]
        if not ops:
            return None
        seed = max(ops, key=weights.__getitem__)
        # With few rows, the optimizer's work on the weights must not decide.
        if finder.flops(seed):
            weights = {op: op.trips * finder.flops(op) for op in ops}
        reached, held = dict[_Dimension, float](), dict[_Dimension, float]()
        apart = dict[_Dimension, float]()  # the work in which no weight has it
        for each in _dimensions(finder, seed):
            count = next((n for n in range(2, each.size + 1) if each.size % n == 0), 0)
            if count and (found := _batch_loop(finder, seed, each, count)):
                reached[each] = math.fsum(weights.get(op, 0) for op in found[1].chosen)
                held[each] = math.fsum(weights.get(op, 0) for op in found[1].inside)
                rows = (op for op in found[1].chosen if not _cuts_a_weight(op, found[1]))
                apart[each] = math.fsum(weights.get(op, 0) for op in rows)
        # A residual network's width reaches as far as its batch, but every layer couples it.
        likely = _nearly_most(list(reached), reached)
        if separable := [each for each in likely if held[each] > reached[each] / 2]:
            best = min(_nearly_most(separable, held), key=_outermost)
            return Batch(seed, best, True)
        # If all are coupled, a pipeline may still cut the rows, and an error must speak of those.
        coupled = min(_nearly_most(list(apart), apart), key=_outermost, default=None)
        return coupled and Batch(seed, coupled, False)

    @property
    def size(self) -> int:
        return self.dimension.size

    def ways(self, finder: Finder, count: int) -> list[Loop]:
        """To cut it in so many micro-batches, in the graph in which it was found."""
        return _ways(finder, self.seed, self.dimension, count)

    def counts(self, shards: Shards) -> list[int]:
        """The numbers of micro-batches that leave each device an equal share of each."""
        _, tensor, dim, size = self.dimension
        local = size // math.gcd(size, shards(self.seed, tensor, dim))
        return [count for count in range(2, local + 1) if local % count == 0]

    def loops(self, finder: Finder, count: int, is_forced: bool) -> tuple[Loop, ...]:
        """The one over so many micro-batches, in the finder's graph, which may be a rewritten one.
        If it `is_forced`, it must hold all heavy work on the batch, or this raises."""
        seed, size = next(op for op in finder.graph.ops if kin(op) == kin(self.seed)), self.size
        found = _batch_loop(finder, seed, self.dimension, count) if count <= size else None
        if not is_forced:
            return (found[0],) if found and found[1].ops else ()
        asked, batch = f"microbatches={count} is not possible", f"the batch of {size}"
        if not found or (found[1].couplings and size % count and self.is_separable):
            raise ShardingError(
                f"{asked}: it does not divide {batch} at {seed.origin.source()}. Give a number "
                "that does."
            )
        if couplings := found[1].couplings:
            raise ShardingError(
                f"{asked}: the {described(couplings[0])} "
                f"couples the rows of {batch}, and more work on those rows waits for it. Compute "
                "that for each row alone, or leave microbatches to sp.AUTO."
            )
        return (found[0],)


def _outermost(dimension: _Dimension) -> tuple[int, int]:
    return dimension.dim, -dimension.size


def _nearly_most(among: list[_Dimension], share: Mapping[_Dimension, float]) -> list[_Dimension]:
    most = max((share[each] for each in among), default=0)
    return [each for each in among if share[each] >= _NEARLY * most]


def _cuts_a_weight(op: Op, part: Part) -> bool:
    return any(
        part.layout(use, use.value).cut_axes and is_weight(use.value, or_stacked=True)
        for use in op.operands()
    )


def _ways(finder: Finder, seed: Op, dimension: _Dimension, count: int) -> list[Loop]:
    """With some of each device's rows in each piece, or else in order, as a kernel may need."""
    number, size = finder.graph.ops.index(seed), dimension.size
    runs = dict.fromkeys([1 if size % count else size // count, 1])
    return [Loop(number, dimension.factor, each, count, 0) for each in runs]


def _batch_loop(
    finder: Finder, seed: Op, dimension: _Dimension, count: int
) -> tuple[Loop, Part] | None:
    found = []
    for loop in _ways(finder, seed, dimension, count):
        if part := finder.part(loop):
            if not part.couplings:
                return loop, part
            found.append((loop, part))
    return max(found, key=lambda pair: len(pair[1].inside), default=None)


def described(op: Op) -> str:
    """For an error."""
    name = {"port": "loop or branch", "manual": "shard_map"}.get(op.name, op.name)
    return f"{name} at {op.origin.source()}"


def _weight(finder: Finder, op: Op) -> float:
    """Its flops, and one for each element of its results."""
    return op.trips * (finder.flops(op) + sum(value.size for value in op.outputs))


def _dimensions(finder: Finder, op: Op) -> Iterator[_Dimension]:
    space = finder.axis(2).space(op)
    for name, factor in zip(space.names, space.factors):
        if factor.places:
            size, dim, tensor = min((op.tensors[t].shape[d], d, t) for t, d, _ in factor.places)
            yield _Dimension(name, tensor, dim, size)


def loops_around(finder: Finder, wanted: Mapping[Op, int], shards: Shards) -> tuple[Loop, ...]:
    """Loops that do not overlap, to make these operations' results so many times smaller."""
    numbers = {op: number for number, op in enumerate(finder.graph.ops)}
    loops, taken, hopeless = [], set[Op](), set[Op]()
    for op in sorted(wanted, key=lambda op: (-wanted[op], -op.outputs[0].size)):
        if op in taken or op in hopeless:
            continue
        options = [*_options(finder, op, numbers[op], wanted[op], shards)]
        parts = {loop: part for loop in options if (part := finder.part(loop))}
        useful = [
            loop
            for loop, part in parts.items()
            if _shrinks(part, op.outputs[0]) and taken.isdisjoint(_span(finder, part))
        ]
        if useful:
            loops.append(min(useful, key=lambda x: (-min(x.count, wanted[op]), _traffic(parts[x]))))
            taken |= _span(finder, parts[loops[-1]])
        else:  # its neighbours of the same size would only find the same parts
            near = (each for part in parts.values() for each in part.ops)
            hopeless.update(x for x in near if x.outputs[0].size == op.outputs[0].size)
    return tuple(loops)


def _options(finder: Finder, op: Op, number: int, wanted: int, shards: Shards) -> Iterator[Loop]:
    for name, *place, size in _dimensions(finder, op):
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
        value.bytes * (1 if layout.cut_axes else part.axis.count) for value, layout in layouts
    )


def _span(finder: Finder, part: Part) -> set[Op]:
    """All that the loop holds, and what stands between those."""
    first = next(op for op in part.ops if op not in part.producers)
    span = part.block.ops[finder.place(first) : finder.place(part.ops[-1]) + 1]
    return {each for op in span for each in op.walk()} | part.inside
