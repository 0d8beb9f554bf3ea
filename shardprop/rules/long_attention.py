"""Attention over a sequence that is sharded by position, as kernels on blocks of it.

A softmax can be taken over blocks of keys apart. Each block's result then counts in proportion to
the sum of its weights, whose logarithm the kernel gives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardprop.hardware.cluster import Send
from shardprop.resharding import arrays
from shardprop.rules.attention_kernel import (
    KEY,
    KEY_LENGTHS,
    QUERY,
    QUERY_LENGTHS,
    VALUE,
    Attention,
)
from shardprop.rules.shard import Shard

_WIDE = np.dtype(np.float32)


def _weighted(attention: Attention, result: Array, own: Array, total: Array) -> Array:
    """A block's term of the result. One with no weight may hold anything."""
    weight = jnp.moveaxis(jnp.exp(own - total), 1, attention.head)[..., None]
    return arrays.keep(weight != 0, result.astype(_WIDE) * weight, 0)


def merged_over_keys(attention: Attention, shard: Shard, operands: Sequence[Array]) -> list[Array]:
    """Each device attends to its own keys, which stay where they are."""
    axes, operands = shard.sizes.ordered(shard.axes("keys")), list(operands)
    if attention.mask == "PADDING":
        queries, keys = (shard.shapes[tensor][attention.position] for tensor in (QUERY, KEY))
        left = operands[KEY_LENGTHS] - shard.start(KEY, attention.position)
        operands[KEY_LENGTHS] = jnp.clip(left, 1, keys)  # the kernel may not take a length of 0
        result, own = attention.kernel(operands, is_training=True)
        attends = jnp.where(left > 0, operands[QUERY_LENGTHS], 0)[:, None, None]
        own = arrays.keep(lax.iota(np.int32, queries) < attends, own, -np.inf)
    else:
        result, own = attention.kernel(operands, is_training=True)
    total = jax.nn.logsumexp(lax.all_gather(own, axes), 0)
    # A query with no keys at all, or past its sequence's end, has no finite sum.
    term = _weighted(attention, result, own, arrays.keep(total != -np.inf, total, 0))
    return [lax.psum(term, axes).astype(result.dtype), total][: len(shard.op.outputs)]


def merge_sends(shard: Shard) -> list[Send]:
    axes, result = shard.sizes.ordered(shard.axes("keys")), shard.shapes[len(shard.op.inputs)]
    return [
        shard.send("all_gather", axes, math.prod(result[:-1]) * _WIDE.itemsize),
        shard.send("all_reduce", axes, math.prod(result) * _WIDE.itemsize),
    ]


@dataclass(frozen=True)
class CausalQueries:
    """Late queries see more keys than early ones, so shards would be unequal work. Each is two
    *blocks*, and mirrored devices swap their second ones:

        blocks       0 1 | 2 3 | 4 5
        swapped      0 5 | 2 3 | 4 1

    Block `b` sees its own keys under the mask, and `b` blocks of them whole. Here that makes five
    whole ones for every device.
    """

    attention: Attention
    shard: Shard

    @property
    def _blocks(self) -> int:
        return 2 * self.shard.count("queries")

    @property
    def _moved(self) -> dict[int, int]:
        """The tensors that have a row for each query, and the dimension of those."""
        attention = self.attention
        found = dict.fromkeys(attention.like_queries, attention.position)
        return found | dict.fromkeys(attention.statistics, 2)

    def sends(self) -> list[Send]:
        axes = self.shard.axes("queries")
        return [Send("permute", axes, self.shard.bytes(tensor) / 2) for tensor in self._moved]

    def scratch(self) -> int:
        """The swapped operands, and the results as they are added up."""
        shard, first = self.shard, len(self.shard.op.inputs)
        totals = sum(math.prod(shape) * _WIDE.itemsize for shape in shard.shapes[first:])
        return totals + sum(shard.bytes(tensor) for tensor in self._moved if tensor < first)

    def staged(self) -> float:
        """For each block of keys, the operands' blocks are copied out, and the results added in."""
        shard, first, half = self.shard, len(self.shard.op.inputs), self.shard.bytes(QUERY) / 2
        found = 0.0
        for tensor in *self.attention.like_queries, *self.attention.like_keys:
            block = half if tensor in self._moved else shard.bytes(tensor) / self._blocks
            widened = block * _WIDE.itemsize / shard.op.tensors[tensor].itemsize
            found += 2 * block if tensor < first else block + 2 * widened
        return (self._blocks + 1) * found

    def run(self, operands: Sequence[Array]) -> list[Array]:
        op, moved = self.shard.op, self._moved
        swapped = [self._swapped(x, moved.get(tensor)) for tensor, x in enumerate(operands)]
        totals = (self._forward if self.attention.is_forward else self._backward)(swapped)
        return [
            self._swapped(total.astype(value.dtype), moved.get(tensor))
            for tensor, (total, value) in enumerate(zip(totals, op.outputs), len(op.inputs))
        ]

    def _swapped(self, x: Array, dim: int | None) -> Array:
        if dim is None:
            return x
        axes, count = self.shard.axes("queries"), self.shard.count("queries")
        mirrored = [(i, count - 1 - i) for i in range(count)]

        def swap(x: Array) -> Array:
            kept, sent = jnp.split(x, 2, dim)
            return lax.concatenate(
                [kept, arrays.permute(self.shard.sizes, axes, mirrored, sent)], dim
            )

        return arrays.on_bits(self.shard.backend, swap, x)

    def _forward(self, operands: Sequence[Array]) -> list[Array]:
        attention, shape = self.attention, self.shard.shapes[len(operands)]

        def add(totals: list[Array], own: Any, seen: Any, mask: str) -> list[Array]:
            blocks = self._operands(operands, own, seen)
            result, sums = attention.kernel(blocks, mask, is_training=True)
            old_result = self._block(totals[0], own, attention.position)
            old_sums = self._block(totals[1], own, 2)
            total = jnp.logaddexp(old_sums, sums)
            merged = _weighted(attention, old_result, old_sums, total)
            merged += _weighted(attention, result, sums, total)
            return [
                self._put(totals[0], merged, own, attention.position),
                self._put(totals[1], total, own, 2),
            ]

        rows = shape[0], shape[attention.head], shape[attention.position]
        return self._over_blocks(add, [jnp.zeros(shape, _WIDE), jnp.full(rows, -np.inf, _WIDE)])

    def _backward(self, operands: Sequence[Array]) -> list[Array]:
        """Given the whole softmax's sums, the blocks' gradients simply add up."""
        dim = self.attention.position

        def add(totals: list[Array], own: Any, seen: Any, mask: str) -> list[Array]:
            terms = self.attention.kernel(self._operands(operands, own, seen), mask)
            return [
                self._put(total, self._block(total, block, dim) + term, block, dim)
                for total, term, block in zip(totals, terms, (own, seen, seen))
            ]

        return self._over_blocks(add, [jnp.zeros(x.shape, _WIDE) for x in operands[: VALUE + 1]])

    def _over_blocks(self, add: Callable[..., list[Array]], totals: list[Array]) -> list[Array]:
        """Add each block of keys that is `seen` by this device's `own` first or second block."""
        first = 2 * lax.axis_index(self.shard.axes("queries"))
        for own, seen in enumerate([first, self._blocks - 1 - first]):
            totals = add(totals, own, seen, "CAUSAL")

        def add_whole(step: Array, totals: list[Array]) -> list[Array]:
            own = (step >= first).astype(np.int32)
            return add(totals, own, step - own * first, "NO_MASK")

        return lax.fori_loop(np.int32(0), np.int32(self._blocks - 1), add_whole, totals)

    def _operands(self, operands: Sequence[Array], own: Any, seen: Any) -> list[Array]:
        found = list(operands)
        for tensor in KEY, VALUE:
            found[tensor] = self._block(found[tensor], seen, self.attention.position)
        for tensor, dim in self._moved.items():
            if tensor < len(operands):
                found[tensor] = self._block(found[tensor], own, dim)
        return found

    def _block(self, x: Array, block: Any, dim: int) -> Array:
        length = self.shard.shapes[QUERY][self.attention.position] // 2
        return arrays.take(x, block * length, length, dim)

    def _put(self, x: Array, update: Array, block: Any, dim: int) -> Array:
        return arrays.put(x, update, {dim: block * update.shape[dim]})
