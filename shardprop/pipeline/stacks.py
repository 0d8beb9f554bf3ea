"""Finds the scans that are stacks of layers, and says what keeps one from being a pipeline."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from shardprop.errors import ShardingError
from shardprop.ir.graph import Block, Op, Role
from shardprop.passes.scans import ports_of
from shardprop.pieces.axis import Chosen
from shardprop.pieces.choose import Batch, described
from shardprop.pieces.part import Finder, Loop, Part


class NoPipeline(ShardingError):
    """Its text is the cause and the fix, to follow "stages=4 is not possible:"."""


@dataclass
class Stacks:
    """Those of the finder's graph. `between` is an operation that kept like layers unrolled."""

    finder: Finder
    between: Op | None = None

    @cached_property
    def batch(self) -> Batch:
        if batch := Batch.of(self.finder):
            return batch
        raise NoPipeline("the function has no batch to cut. Leave stages to sp.AUTO.")

    @cached_property
    def fewest(self) -> int:
        """The fewest micro-batches that divide the batch."""
        return next(count for count in range(2, self.batch.size + 1) if not self.batch.size % count)

    @cached_property
    def on_batch(self) -> Chosen:
        """All that has the batch's dimension."""
        return max(map(self.finder.spread, self.batch.ways(self.finder, self.fewest)), key=len)

    @cached_property
    def scans(self) -> list[Op]:
        """Forward and backward ones alike. If none takes a stack of weights, those serve that hold
        no other, as a `fori_loop` that indexes its weights does."""
        found = [] if self.weighted else [*filter(self._steps_the_batch, self.finder.graph.scans)]
        return self.weighted or [
            x for x in found if not any(y in found for y in x.blocks[0].regions())
        ]

    @cached_property
    def weighted(self) -> list[Op]:
        graph = self.finder.graph
        found = {x for x in graph.scans if self._steps_the_batch(x) and self._takes_weights(x)}
        return list(_outermost(graph.body, found))

    def _steps_the_batch(self, scan: Op) -> bool:
        carries = [self.on_batch.get(port) for port in ports_of(scan, Role.CARRY)]
        if scan.ports[0] in self.finder.graph.barred or not any(carries):
            return False
        return any(op in self.on_batch and self.on_batch[op].effort.flops for op in scan.walk())

    def _takes_weights(self, scan: Op) -> bool:
        layers = [port for port in ports_of(scan, Role.SCANNED) if port not in self.on_batch]
        return any(len(port.outputs[0].shape) > 1 for port in layers)

    def cut(self, count: int) -> tuple[Loop | None, list[Part]]:
        """The best way to cut the batch in so many, and each scan's part. It may have couplings."""
        finder, axis = self.finder, self.finder.axis(count)
        if count == 1:
            return None, [finder.holding([scan], [scan], axis, {}) for scan in self.scans]
        found = []
        for way in self.batch.ways(finder, count):
            chosen = finder.spread(way)
            parts = [finder.holding([scan], [scan], axis, chosen) for scan in self.scans]
            found.append((way, parts))
            if chosen and not any(part.couplings for part in parts):
                break
        return max(reversed(found), key=lambda pair: len(pair[1][0].chosen))

    def check(self, count: int) -> tuple[Loop | None, list[Part]]:
        """The same, or raise."""
        if not self.scans and self.between:
            raise NoPipeline(
                f"the {described(self.between)} stands between the layers' operations, and needs "
                "the whole batch or is not the same in each layer. Move it out of them, or leave "
                "stages to sp.AUTO."
            )
        if not self.scans:
            raise NoPipeline(
                f"the heaviest operation, the {described(self.batch.seed)}, is in no stack of like "
                "layers. Apply them with lax.scan or in one Python loop, or leave stages to "
                "sp.AUTO."
            )
        if self.batch.size % count:
            raise NoPipeline(
                f"{count} micro-batches do not divide the batch of {self.batch.size} at "
                f"{self.batch.seed.origin.source()}. Give a number that does."
            )
        for scan in self.scans:
            _check_layer(scan)
        way, parts = self.cut(count)
        for part in parts:
            if part.couplings:
                raise NoPipeline(
                    f"the {described(part.couplings[0])} couples the rows of the batch of "
                    f"{self.batch.size}, and the rest of the layer waits for it. Compute that for "
                    "each row alone, pass microbatches=1, or leave stages to sp.AUTO."
                )
        return way, parts


def _outermost(block: Block, scans: set[Op]) -> Iterator[Op]:
    for op in block.ops:
        if op in scans:
            yield op
        else:
            for inner in op.blocks:
                yield from _outermost(inner, scans)


def _check_layer(scan: Op) -> None:
    """In the bubble, a layer runs on anything."""
    for op in [*scan.walk(), *scan.blocks[0].regions()]:
        if reason := _objection(op):
            raise NoPipeline(
                f"the {described(op)} {reason}. Move it out of the layers, or leave stages to "
                "sp.AUTO."
            )


def _objection(op: Op) -> str:
    if op.name == "manual":
        return "has its own use for the mesh's axes"
    if op.name == "while" and op.blocks[-1].trips is None:
        return "might never end on a stage that has no micro-batch yet"
    if op.has_effects and not op.ports:
        return "has effects, which must happen once for each layer, and in order"
    if op.outside and not op.ports:
        return "must run on all devices at once"
    if any(value.offloaded or value.opaque for value in op.tensors):
        return "has values that are not arrays in the devices' own memory"
    return ""
