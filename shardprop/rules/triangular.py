"""Cholesky factors and triangular solves of one large matrix, whose rows are sharded."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardprop.hardware.cluster import Send
from shardprop.ir.graph import Op
from shardprop.resharding import arrays
from shardprop.rules.dealing import Dealer
from shardprop.rules.shard import Shard
from shardprop.rules.tall import ROWS
from shardprop.rules.vocabulary import Factor, Place

# A guess. More panels take more launches, and fewer repeat more work on their diagonal blocks. With
# many devices there are more, so that a gathered panel is no larger than a few shards.
_LEAST_PANELS = 16
_NARROWEST_PANEL = 128  # columns. A guess: a narrower one takes less time than its two launches.

_matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def _with_unit_padding(shard: Shard, a: Array, rows: int) -> Array:
    """So many rows of a square matrix that goes on as the identity, from this shard's first."""
    size, dim = shard.op.inputs[0].shape[-1], a.ndim - 2
    columns = rows * shard.count(ROWS)
    if columns == size:
        return a
    a = arrays.resize(a, [*a.shape[:dim], rows, columns])
    row = lax.axis_index(shard.axes(ROWS)) * rows + lax.iota(np.int32, rows)[:, None]
    return jnp.where(row < size, a, (row == lax.iota(np.int32, columns)).astype(a.dtype))


def _nan(dtype: Any) -> complex:
    return complex(np.nan, np.nan) if jnp.issubdtype(dtype, np.complexfloating) else np.nan


def cholesky_factor(op: Op) -> Factor:
    dim = len(op.inputs[0].shape) - 2
    return Factor((Place(0, dim), Place(1, dim)), exchanges=True)


@dataclass(frozen=True)
class Cholesky:
    """Left-looking, a panel of columns at a time. The rows are dealt out first: as shards, those
    still to do would soon all lie on the last few devices."""

    shard: Shard

    @property
    def _dealer(self) -> Dealer:
        return Dealer(self.shard, self.shard.axes(ROWS))

    @property
    def _panels(self) -> list[tuple[int, int]]:
        """Where each one's diagonal block starts and stops, among the rows of a hand."""
        rows = self.shard.shapes[0][-2]
        step = math.ceil(rows / max(_LEAST_PANELS, self._dealer.players // 2))
        step = max(step, math.ceil(_NARROWEST_PANEL / self._dealer.players))
        return [(start, min(start + step, rows)) for start in range(0, rows, step)]

    def factor(self, a: Array) -> Array:
        dealer, dim, (rows, size) = self._dealer, a.ndim - 2, a.shape[-2:]
        players, me = dealer.players, lax.axis_index(dealer.axes)
        a = dealer.deal(_with_unit_padding(self.shard, a, rows), dim)
        failed = jnp.zeros(a.shape[:dim], bool)
        for start, stop in self._panels:
            left, right, own = start * players, stop * players, stop - start
            panel = a[..., start:, left:right]
            if start:
                done = a[..., start:, :left]
                panel -= _matmul(done, self._gathered(done[..., :own, :]).mT.conj())
            block = self.shard.bind(self._gathered(panel[..., :own, :]))
            failed |= jnp.isnan(jnp.diagonal(block, 0, -2, -1)).any(-1)
            below = lax.linalg.triangular_solve(
                block, panel[..., own:, :], lower=True, transpose_a=True, conjugate_a=True
            )
            mine = block[..., me + players * lax.iota(np.int32, own), :]
            a = arrays.put(a, lax.concatenate([mine, below], dim), {dim: start, dim + 1: left})
        # On one device, a matrix that is not positive definite gives nothing but NaNs.
        a = arrays.keep(~failed[..., None, None], a[..., :size], _nan(a.dtype))
        return dealer.collect(a, dim, rows)

    def _gathered(self, rows: Array) -> Array:
        """These rows of every hand, in the matrix's order."""
        dim = rows.ndim - 2
        return lax.collapse(lax.all_gather(rows, self._dealer.axes, axis=dim + 1), dim, dim + 2)

    def sends(self) -> list[Send]:
        dealer, (rows, size) = self._dealer, self.shard.shapes[0][-2:]
        element = self.shard.bytes(0) / (rows * size)
        found = [dealer.send(rows, rows * dealer.players * element)]
        for start, stop in self._panels:
            for columns in filter(None, (start, stop - start)):
                each = (stop - start) * columns * dealer.players * element
                found.append(self.shard.send("all_gather", dealer.axes, each))
        return [*found, dealer.send(rows, size * element)]

    def block_bytes(self) -> float:
        """Of the diagonal blocks, which every device factors."""
        return self.shard.bytes(0) * self._dealer.players / len(self._panels)

    def flops(self) -> float:
        *batch, rows, _ = self.shard.shapes[0]
        products = sum((rows - start) * start * (stop - start) for start, stop in self._panels)
        return 2 * math.prod(batch) * products * self._dealer.players**2


def solve_factor(op: Op) -> Factor:
    """The equations: the rows of the matrix as it acts on the unknowns."""
    rank, left = len(op.inputs[0].shape), op.params["left_side"]
    matrix, vector = (
        rank - (2 if left != op.params["transpose_a"] else 1),
        rank - (2 if left else 1),
    )
    places = Place(0, matrix), Place(1, vector), Place(2, vector)
    return Factor(places, fill=((1, 0),), exchanges=True)


def substitute(shard: Shard, a: Array, b: Array) -> Array:
    """The devices take turns. Each solves for its unknowns, and tells those that come after it."""
    params, axes, count = shard.params, shard.axes(ROWS), shard.count(ROWS)
    left, transposed = params["left_side"], params["left_side"] == params["transpose_a"]
    # X @ A = B is A.T @ X.T = B.T.
    a, b, lower = a.mT if transposed else a, b if left else b.mT, params["lower"] != transposed
    rows, last, me = a.shape[-2], a.ndim - 1, lax.axis_index(axes)
    a = _with_unit_padding(shard, a.conj() if params["conjugate_a"] else a, rows)
    diagonal = arrays.take(a, me * rows, rows, last)
    options = {"left_side": True, "lower": lower, "transpose_a": False, "conjugate_a": False}

    def turn(step: Array, b: Array) -> Array:
        owner = step if lower else count - 1 - step
        b = lax.cond(me == owner, partial(shard.bind, diagonal, **options), lambda b: b, b)
        unknowns = lax.psum(arrays.keep(me == owner, b, 0), shard.sizes.ordered(axes))
        rest = b - _matmul(arrays.take(a, owner * rows, rows, last), unknowns)
        return lax.select(me > owner if lower else me < owner, rest, b)

    x = lax.fori_loop(np.int32(0), np.int32(count), turn, b)
    return x if left else x.mT


def solve_sends(shard: Shard) -> list[Send]:
    send = shard.send("all_reduce", shard.sizes.ordered(shard.axes(ROWS)), shard.bytes(1))
    return [send._replace(times=shard.count(ROWS))]


def solve_flops(shard: Shard) -> float:
    return 2 * shard.count(ROWS) * math.prod(shard.shapes[1]) * min(shard.shapes[0][-2:])
