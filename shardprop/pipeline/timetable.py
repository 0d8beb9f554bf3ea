"""Which micro-batch is at which layers, on each stage and in each tick.

With several `chunks`, a stage has that many runs of layers, and micro-batches go round the ring as
often. The ticks are then shorter, and so is the bubble. Micro-batches `a` and `b`, with capitals
for their second time round:

    stage 0     a   b   A   B   .           layers 0 and 2
    stage 1     .   a   b   A   B           layers 1 and 3

In several `rounds`, each round's backward ticks follow its forward ones, so few micro-batches are
alive. The pipeline does not drain in between. Four rounds of one, with `'` for the backward pass:

    stage 0     a   b   .   c   a'  d   b'  .   c'  d'
    stage 1     .   a   a'  b   b'  c   c'  d   d'  .
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardprop.sharding.layout import Axes


class Turn(NamedTuple):
    """What a stage does in a tick. Each is a NumPy or a traced scalar.

    Attributes:
        is_busy: if not, it is in the bubble, and the others are only in range.
        enters, leaves: whether the micro-batch begins the stack here, and whether it ends it.
    """

    is_busy: Any
    microbatch: Any
    chunk: Any
    enters: Any
    leaves: Any


class Pipeline(NamedTuple):
    """Plan files hold these.

    Attributes:
        axes: those of the mesh, or parts of them, along which the stages lie.
        lag: the ticks from one stage to the next. With 2, a send runs beside the tick in between.
    """

    axes: Axes
    stages: int
    microbatches: int
    chunks: int = 1
    lag: int = 1
    rounds: int = 1

    @property
    def group(self) -> int:
        """So many micro-batches fill the ring, and go round it together."""
        return self.stages * self.lag if self.chunks > 1 else 1

    @property
    def idle_ticks(self) -> int:
        return self.lag * (self.stages - 1)

    @property
    def busy_ticks(self) -> int:
        return self.microbatches * self.chunks

    @property
    def ticks(self) -> int:
        """Of one pass."""
        return self.busy_ticks + self.idle_ticks

    @property
    def bubble(self) -> float:
        """The share of its ticks in which a stage has nothing to do."""
        return self.idle_ticks / self.ticks

    @property
    def each_round(self) -> int:
        return self.microbatches // self.rounds

    @property
    def alive(self) -> int:
        """The most micro-batches that wait on a stage for their backward pass: a round's, those
        that follow it into the ring, and those of the round before that have yet to come back."""
        beside = self.group if self.chunks > 1 else self.idle_ticks
        return min(self.each_round + 2 * beside, self.microbatches)

    @property
    def possible_rounds(self) -> list[int]:
        groups = self.microbatches // self.group
        return [count for count in range(1, groups + 1) if groups % count == 0]

    def layers_in_chunk(self, layers: int) -> int:
        """If they do not divide, the last chunks are padded."""
        return -(-layers // (self.stages * self.chunks))

    def turn(self, tick: Any, stage: Any, reverse: bool) -> Turn:
        """A scan in `reverse` begins at the last chunk of the last stage."""
        place = self.stages - 1 - stage if reverse else stage
        done = tick - self.lag * place
        is_busy = (done >= 0) & (done < self.busy_ticks)
        done = (done * is_busy).astype(np.uint32)  # whose division needs no care for signs
        lap = (done // self.group % self.chunks).astype(np.int32)
        microbatch = done // (self.group * self.chunks) * self.group + done % self.group
        return Turn(
            is_busy,
            microbatch.astype(np.int32),
            self.chunks - 1 - lap if reverse else lap,
            (place == 0) & (lap == 0),
            is_busy & (place == self.stages - 1) & (lap == self.chunks - 1),
        )

    def order(self) -> Iterator[tuple[int, bool]]:
        """The ticks of both passes as they run, each with whether it is backward."""
        each, idle = self.each_round * self.chunks, self.idle_ticks
        yield from ((tick, False) for tick in range(idle))
        for first in range(0, self.busy_ticks, each):
            yield from ((idle + first + tick, False) for tick in range(each))
            yield from ((first + tick, True) for tick in range(each))
        yield from ((self.busy_ticks + tick, True) for tick in range(idle))

    def sends(self, reverse: bool) -> list[tuple[int, int]]:
        """From each stage to the next."""
        senders = range(self.stages if self.chunks > 1 else self.stages - 1)
        pairs = [(stage, (stage + 1) % self.stages) for stage in senders]
        return [(later, earlier) for earlier, later in pairs] if reverse else pairs
