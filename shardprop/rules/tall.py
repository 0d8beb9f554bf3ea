"""The QR and singular value decompositions of a tall matrix whose rows are sharded: TSQR.

Each device factors its own rows. Their triangles, stacked, have the matrix's inner products, so all
devices decompose that small stack in its place. A device's rows of the result are its own `Q` times
its block of the stack's.

Householder's method takes each sign from an element of the top square. So those rows go onto the
stack as they are, and the signs and pivots come out as on one device.
"""

from __future__ import annotations

import math
import re
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from shardprop.hardware.cluster import Send
from shardprop.ir.graph import Op
from shardprop.resharding import arrays
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import Factor, Place

ROWS = "rows"
_SIGNS_CANCEL = re.compile(r"jit\(_(lstsq|pinv)\)")  # JAX's own functions


def _tall_result(op: Op) -> int | None:
    """The one that has a row for each of the matrix's."""
    return 0 if op.name == "qr" else 1 if op.params["compute_uv"] else None


def has_free_signs(op: Op) -> bool:
    """Whether the signs of its singular vectors do not matter, as they cancel in least squares.
    Otherwise they would show: the least change in rounding can flip one."""
    return not op.params["compute_uv"] or bool(_SIGNS_CANCEL.search(str(op.origin.scope)))


def rows_factor(op: Op) -> Factor | None:
    if op.name == "svd" and not has_free_signs(op):
        return None
    (*_, rows, columns), result = op.inputs[0].shape, _tall_result(op)
    is_square = result is not None and op.outputs[result].shape[-1] != columns
    if is_square or rows < 2 * columns or op.params.get("subset_by_index"):
        return None
    dim = len(op.inputs[0].shape) - 2
    places = Place(0, dim), *([] if result is None else [Place(1 + result, dim)])
    return Factor(
        places,
        fill=((0, 0),),
        exchanges=True,
        fits=lambda parts: columns <= math.ceil(rows / parts),
    )


def decompose(shard: Shard, x: Array) -> Any:
    axes, (*_, rows, columns), dim = shard.axes(ROWS), x.shape, x.ndim - 2
    me = lax.axis_index(axes)
    add_up = partial(lax.psum, axis_name=shard.sizes.ordered(axes))
    top = arrays.on_words(add_up, arrays.keep(me == 0, x[..., :columns, :], 0))
    # Rows of zeros stay zero in `Q` if they come last, as padding does.
    own = lax.select(me == 0, arrays.pad(x[..., columns:, :], dim, 0, columns), x)
    reflectors, scales = jnp.linalg.qr(own, mode="raw")
    r = reflectors.mT[..., :columns, :]
    triangles = _unfolded(lax.all_gather(_folded(r), axes, axis=dim), columns)
    results = list(shard.bind(lax.concatenate([top, lax.collapse(triangles, dim, dim + 2)], dim)))
    if (index := _tall_result(shard.op)) is not None:
        block = arrays.take(results[index], (me + 1) * columns, columns, dim)
        mine = lax.linalg.ormqr(reflectors.mT, scales, arrays.pad(block, dim, 0, rows - columns))
        with_top = [results[index][..., :columns, :], mine[..., : rows - columns, :]]
        results[index] = lax.select(me == 0, lax.concatenate(with_top, dim), mine)
    return results


def sends(shard: Shard) -> list[Send]:
    axes, (*_, rows, columns) = shard.axes(ROWS), shard.shapes[0]
    element = shard.bytes(0) / (rows * columns)
    return [
        shard.send("all_reduce", shard.sizes.ordered(axes), columns**2 * element),
        shard.send("all_gather", axes, (columns + 1) // 2 * (columns + 1) * element),
    ]


def stack_bytes(shard: Shard) -> int:
    *_, rows, columns = shard.shapes[0]
    return shard.bytes(0) // rows * columns * (shard.count(ROWS) + 1)


def _folded(r: Array) -> Array:
    """An upper triangle in half the room. The lower rows are turned round into the gap.

    a b c d
      e f g       j a b c d
        h i   ->  i h e f g
          j
    """
    half, wide = (r.shape[-1] + 1) // 2, arrays.pad(r, r.ndim - 1, 1, 0)
    in_gap = jnp.tri(half, r.shape[-1] + 1, dtype=bool)
    return jnp.where(in_gap, jnp.flip(wide, (-2, -1))[..., :half, :], wide[..., :half, :])


def _unfolded(folded: Array, size: int) -> Array:
    lower = jnp.flip(folded[..., : size // 2, :], (-2, -1))
    return jnp.triu(jnp.concatenate([folded, lower], -2)[..., 1:])
