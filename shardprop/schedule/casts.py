"""Sinks a weight's cast back into the scan or the checkpoint that `passes.casts` hoisted it from.

Hoisting pays only if the narrow weight is resharded outside. Otherwise it would just store a second
copy of every layer, so the scan gets the original, and casts one layer at a time:

    narrow = cast ws                            scan ws:
    scan narrow:                   ->             body(w32):
      body(w):                                      w = cast w32
        ...                                         ...
"""

from __future__ import annotations

from collections.abc import Sequence

from shardprop.passes.casts import WEIGHT_PORTS, is_narrowing_cast
from shardprop.schedule.program import Cast, Compute, Instruction, Scan, ShardedValue


def sink_casts(instructions: Sequence[Instruction]) -> list[Instruction]:
    """The casts outside stay, for any other readers."""
    casts: dict[ShardedValue, Instruction] = {}  # by their results
    ordered: list[Instruction] = []
    for each in instructions:
        ordered.append(each)
        if isinstance(each, Compute) and is_narrowing_cast(each.op):
            casts[each.outputs[0]] = each
        for index, use in enumerate(each.op.feeds):
            cast = casts.get(each.inputs[index])
            if cast is None or use.op.role not in WEIGHT_PORTS:
                continue
            if cast.inputs[0].resharded:  # keeping the narrow one is then the lesser evil
                continue
            sunk = _sink(cast, each, index)
            if isinstance(each, Scan):
                each.body.instructions.insert(0, sunk)
            else:
                casts[sunk.outputs[0]] = sunk  # it may sink further, past the next barrier
                ordered.append(sunk)
    return ordered


def _sink(cast: Instruction, region: Instruction, index: int) -> Cast:
    """Feed a region's `index`th port with the cast's operand, and return the cast to follow it."""
    (original,) = cast.inputs
    arrivals = region.body.params if isinstance(region, Scan) else region.outputs
    narrow = arrivals[index]
    size = narrow.bytes // narrow.value.itemsize * original.value.itemsize
    wide = ShardedValue(original.value.like(narrow.value.shape), narrow.layout, size, narrow.owner)
    region.inputs[index] = original
    arrivals[index] = wide
    return Cast(cast.op, [wide], [narrow])
