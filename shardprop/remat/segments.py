"""Cuts straight-line code into segments, each of which is recomputed by itself.

Recomputing everything from the arguments would only bring the peak back later. So the values that
pass between segments are kept, as at a checkpoint. A segment ends where few pass, which is usually
between layers. With `n` layers there are about `sqrt(n)` segments or more (Chen et al., 2016).
"""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from shardprop.ir.graph import Block, Op, Value

_WINDOWS = 16  # a guess: each is long enough to have a narrow place, such as the end of a layer
_WIDEST = 4  # times a narrow place: a guess that allows for a U-Net's skips


class _Life(NamedTuple):
    """Of a value: the places of its maker and of its last reader."""

    first: int
    last: int
    bytes: int


def turn_of(block: Block, free: Set[Value]) -> int:
    """The place of the operation after which most bytes are alive."""
    return int(_alive_after(_lives(block.ops, free), len(block.ops)).argmax())


def segments_of(early: Sequence[Op], late: Set[Value], free: Set[Value]) -> list[Sequence[Op]]:
    """`late` are the values that are read after all of these operations."""
    waiting = np.cumsum(
        [sum(x.bytes for x in op.outputs if x in late) for op in early], dtype=float
    )
    # A mask or a skip that outlives many layers is kept wherever the segments end.
    brief = [
        life
        for life in _lives(early, free)
        if 4 * (life.last - life.first) < len(early)
        or 4 * life.bytes > waiting[life.last] - waiting[life.first]
    ]
    widths = _alive_after(brief, len(early))
    bounds = np.unique(
        np.searchsorted(waiting, np.linspace(0, waiting[-1], _WINDOWS, endpoint=False))
    )
    narrow = np.quantile(np.minimum.reduceat(widths, bounds), 0.25, method="lower")
    # The kept values and one segment's together take least when the two are equal.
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


def _lives(ops: Sequence[Op], free: Set[Value]) -> list[_Life]:
    last_read = {value: index for index, op in enumerate(ops) for value in op.inputs}
    return [
        _Life(index, last_read[value], value.bytes)
        for index, op in enumerate(ops)
        for value in op.outputs
        if value in last_read and value not in free
    ]


def _alive_after(lives: Sequence[_Life], count: int) -> np.ndarray:
    """The bytes after each of so many operations."""
    changes = [0] * count
    for first, last, size in lives:
        changes[first] += size
        changes[last] -= size
    return np.cumsum(changes, dtype=float)
