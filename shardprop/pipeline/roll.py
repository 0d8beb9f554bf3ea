"""Rolls Python loops' layers into scans: `families` finds them from a seed, `layers` checks them,
and `layer_scans` makes the scans. This tries the seeds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardprop.ir.graph import Block, Graph, Op, Value
from shardprop.ir.order import ancestors, descendants
from shardprop.passes.dead_code import drop_dead_code
from shardprop.passes.edit import Copier
from shardprop.pieces.part import is_cut
from shardprop.pipeline.families import Family, Matcher
from shardprop.pipeline.layer_scans import LayerScans
from shardprop.pipeline.layers import Layers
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
        free = {op for op in free | _from_constants(block) if not op.has_effects}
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
        if all(x in made or not x.producer for x in op.inputs):
            found.add(op)
            made.update(op.outputs)
    return found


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
                LayerScans(self.block, layers).make()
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

    def _weight(self, ops: Iterable[Op]) -> float:
        return math.fsum(self.flops[op] for op in ops)

    def _best(self, matcher: Matcher, products: list[Op]) -> Layers | None:
        """With the fewest of these products in a layer. The first layer or the last may differ."""
        for each in range(1, min(len(products) // 2, _MOST_IN_LAYER) + 1):
            seed = tuple(products[::each])
            found = list(self._valid(matcher, [seed, seed[1:], seed[:-1]]))
            if found:
                best = max(found, key=lambda layers: self._weight(layers.members))
                best.left_out = len(seed) - len(best.seed)
                return best
        return None

    def _valid(self, matcher: Matcher, seeds: Sequence[Family]) -> Iterator[Layers]:
        for seed in (seed for seed in seeds if seed[1:]):
            families = matcher.families(seed)
            layers = Layers(matcher, families)
            if obstacle := layers.obstacle(self.block):
                if len(families) > self._most:  # the nearest miss
                    self.between, self._most = obstacle, len(families)
            elif layers.has_carry():
                yield layers
