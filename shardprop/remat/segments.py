"""Cuts straight-line code into segments, each of which is recomputed by itself.

Recomputing everything from the arguments would only bring the peak back later. So the values that
pass between segments are kept, as at a checkpoint. A segment ends where few pass, which is usually
between layers. With `n` layers there are about `sqrt(n)` segments or more (Chen et al., 2016).
"""

from __future__ import annotations

import math
from collections.abc import Sequence, Set

import numpy as np

from shardprop.ir.graph import Block, Op, Value

# A narrow place is one of the narrowest so many. In a transformer about a tenth are.
_NARROW_SHARE = 0.05
_WIDEST = 4  # times a narrow place: a guess that allows for a U-Net's skips


def turn_of(block: Block, free: Set[Value]) -> int:
    """The place of the operation after which most bytes are alive."""
    return int(_alive_after(block.ops, free).argmax())


def segments_of(early: Sequence[Op], late: Set[Value], free: Set[Value]) -> list[Sequence[Op]]:
    """`late` are the values that are read after all of these operations."""
    widths = _alive_after(early, free)
    waiting = np.cumsum(
        [sum(_bytes(x) for x in op.outputs if x in late) for op in early], dtype=float
    )
    if not widths.any():
        return [early]
    # The kept values and one segment's together take least when the two are equal.
    narrow = np.quantile(widths[widths > 0], _NARROW_SHARE, method="lower")
    aim = math.sqrt(waiting[-1] * narrow)
    # To keep much more would gain nothing. After the very last, nothing is read early anyway.
    ends = np.flatnonzero(widths[:-1] <= max(aim / 2, _WIDEST * narrow))
    segments, start, done = [], 0, 0.0
    while aim and waiting[-1] - done > aim:
        first, last = np.searchsorted(waiting[ends], [done + aim / 2, done + 3 * aim / 2])
        if first == len(ends):
            break
        near = ends[first : last + 1]
        end = int(near[widths[near].argmin()])
        segments.append(early[start : end + 1])
        start, done = end + 1, waiting[end]
    return [*segments, early[start:]]


def _bytes(value: Value) -> int:
    return value.size * value.itemsize


def _alive_after(ops: Sequence[Op], free: Set[Value]) -> np.ndarray:
    """After each operation, the bytes that have been made, and that a later one reads."""
    last_read = {value: index for index, op in enumerate(ops) for value in op.inputs}
    changes = [0] * len(ops)
    for index, op in enumerate(ops):
        for value in op.outputs:
            if value in last_read and value not in free:
                changes[index] += _bytes(value)
                changes[last_read[value]] -= _bytes(value)
    return np.cumsum(changes, dtype=float)
