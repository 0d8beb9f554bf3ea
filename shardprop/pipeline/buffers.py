"""From a scan's stacks to the buffers of the stages, and back. These run under a trace.

A buffer has a slot for each micro-batch and chunk, and in it the chunk's layers. Layer `l` is in
chunk `c` of stage `s` if `l // n == c * stages + s`. So with one chunk a stage has neighbouring
layers, as a stack that is sharded along its first dimension has already, and nothing moves.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from shardprop.pieces.stacks import Stacking
from shardprop.pipeline.timetable import Pipeline


class Dealing(NamedTuple):
    """`stacking` cuts the stack in micro-batches. With none, it is the same for all of them."""

    pipeline: Pipeline
    layers: int
    stacking: Stacking | None

    @property
    def _shape(self) -> tuple[int, int, int, int]:
        pipeline, count = self.pipeline, self.stacking.count if self.stacking else 1
        return count, pipeline.chunks, pipeline.stages, pipeline.layers_in_chunk(self.layers)

    def dealt(self, stack: Any) -> Any:
        count, chunks, stages, each = self._shape
        while (padding := chunks * stages * each - len(stack)) > 0:  # it may hold anything
            stack = lax.concatenate([stack, stack[:padding]], 0)
        pieces = self.stacking.stacked(stack) if self.stacking else stack
        layer = pieces.shape[2 if self.stacking else 1 :]
        if count * chunks > 1:
            pieces = jnp.moveaxis(lax.reshape(pieces, (count * chunks, stages, each, *layer)), 1, 0)
        return lax.reshape(pieces, (stages * count * chunks, each, *layer))

    def collected(self, shape: tuple[int, ...], buffer: Any) -> Any:
        """`shape` is the stack's. Spare slots are dropped."""
        (count, chunks, stages, each), layer = self._shape, buffer.shape[2:]
        if len(buffer) > stages:
            slots = lax.reshape(buffer, (stages, len(buffer) // stages, each, *layer))
            buffer = jnp.moveaxis(slots[:, : count * chunks], 0, 1)
        if self.stacking:
            pieces = lax.reshape(buffer, (count, chunks * stages * each, *layer))
            stack = self.stacking.whole(shape[self.stacking.dim], pieces)
        else:
            stack = lax.reshape(buffer, (chunks * stages * each, *layer))
        return lax.slice_in_dim(stack, 0, self.layers)
