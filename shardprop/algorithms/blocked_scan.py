"""An associative scan in blocks, one for each device, between which only totals pass.

Each block runs Brent and Kung's tree, as `lax.associative_scan` does. On the way up it combines
neighbours until it has its total. The totals are scanned, and on the way down each block starts
from what came before it:

    elements        1 2 | 3  4 |  5  6
    totals            3 |    7 |    11
    before            - |    3 |    10
    results         1 3 | 6 10 | 15 21

Over the whole array, the same tree would need a halo at every level.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_Arrays = list[Array]


def blocked_scan(
    blocks: int, reverse: bool, combine: Callable[..., Any], dim: int, arrays: _Arrays
) -> _Arrays:
    """The last elements, which fill no block, are scanned with the totals."""
    size = arrays[0].shape[dim]
    spare = size % blocks
    whole, rest = _parts(arrays, size - spare, dim, reverse)
    tree = _Tree(combine, dim, reverse, rest)

    def in_order(x: Array) -> Array:
        """Only within blocks, which moves nothing between devices."""
        return jnp.flip(x, dim + 1) if reverse else x

    cut = [x.reshape(*x.shape[:dim], blocks, size // blocks, *x.shape[dim + 1 :]) for x in whole]
    scanned = tree.scan([*map(in_order, cut)], lambda totals: totals)
    return _joined(
        [lax.collapse(in_order(x), dim, dim + 2) for x in scanned], tree.rest, dim, reverse
    )


def _parts(arrays: _Arrays, count: int, dim: int, reverse: bool) -> tuple[_Arrays, _Arrays]:
    """The first so many elements in the scan's direction, and the others."""
    at = arrays[0].shape[dim] - count if reverse else count
    low = [lax.slice_in_dim(x, 0, at, axis=dim) for x in arrays]
    high = [lax.slice_in_dim(x, at, None, axis=dim) for x in arrays]
    return (high, low) if reverse else (low, high)


def _joined(early: _Arrays, late: _Arrays, dim: int, reverse: bool = False) -> _Arrays:
    return [lax.concatenate(pair[::-1] if reverse else pair, dim) for pair in zip(early, late)]


@dataclass
class _Tree:
    """Arrays have their blocks along `dim`, and each block's elements along the next. At the top,
    the `rest` is scanned, and `before` is found."""

    combine: Callable[..., Any]
    dim: int
    reverse: bool
    rest: _Arrays
    before: _Arrays = field(default_factory=list)

    def scan(self, arrays: _Arrays, completed: Callable[[_Arrays], _Arrays]) -> _Arrays:
        """A level of odd length leaves an element out. `completed` adds those to a total."""
        along, length = self.dim + 1, arrays[0].shape[self.dim + 1]

        def part(xs: _Arrays, start: int, stop: int | None, stride: int = 1) -> _Arrays:
            return [lax.slice_in_dim(x, start, stop, stride, along) for x in xs]

        def with_last(totals: _Arrays) -> _Arrays:
            return completed(self._combined(totals, part(arrays, -1, None)))

        if length == 1:
            self._exchange(completed(arrays))
            return self._started(arrays)
        pairs = self._combined(part(arrays, 0, -1, 2), part(arrays, 1, None, 2))
        odd = self.scan(pairs, with_last if length % 2 else completed)
        even = self._started(part(arrays, 0, 1))
        if length > 2:
            later = self._combined(part(odd, 0, (length - 1) // 2), part(arrays, 2, None, 2))
            even = _joined(even, later, along)
        both = [jnp.stack(pair, along + 1) for pair in zip(part(even, 0, length // 2), odd)]
        both = [lax.collapse(x, along, along + 2) for x in both]
        return _joined(both, part(even, -1, None), along) if length % 2 else both

    def _combined(self, early: _Arrays, late: _Arrays) -> _Arrays:
        return jax.vmap(self.combine, self.dim, self.dim)(early, late)

    def _exchange(self, totals: _Arrays) -> None:
        totals = [x.squeeze(self.dim + 1) for x in totals]
        blocks = totals[0].shape[self.dim]
        parts = partial(_parts, dim=self.dim, reverse=self.reverse)
        joined = partial(_joined, dim=self.dim, reverse=self.reverse)
        running = lax.associative_scan(
            self.combine, joined(totals, self.rest), self.reverse, self.dim
        )
        self.rest = parts(running, blocks)[1]
        before = joined(parts(running, 1)[0], parts(running, blocks - 1)[0])
        self.before = [jnp.expand_dims(x, self.dim + 1) for x in before]

    def _started(self, firsts: _Arrays) -> _Arrays:
        """Each block's first element, after all that came before it."""

        def choose(in_first: Array, in_others: Array) -> Array:
            number = lax.broadcasted_iota(np.int32, in_first.shape, self.dim)
            first = in_first.shape[self.dim] - 1 if self.reverse else 0
            return lax.select(number == first, in_first, in_others)

        # The first block's combination is not used. If it overflows, no gradient may see that.
        operands = ([choose(lax.stop_gradient(x), x) for x in xs] for xs in (self.before, firsts))
        return [*map(choose, firsts, self._combined(*operands))]
