"""Compares every device's shard with the result on one device."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardprop.resharding import arrays
from shardprop.tensor.dist_tensor import DistTensor


def assert_matches(
    got: Any, want: Any, tolerance: float | None = None, bitwise: bool = False
) -> None:
    """Assert that every device's shard of every leaf of `got` is that part of `want`.

    A missing reduction can leave the first device looking right. Floats may differ by `tolerance`
    times the leaf's largest finite magnitude; by default, by what reordered sums can lose.
    With `bitwise`, they may not differ at all, even in the sign of a zero or the bits of a NaN.
    """
    is_tensor = lambda x: isinstance(x, DistTensor)  # noqa: E731
    (mine, tree), (theirs, expected) = (
        jax.tree.flatten_with_path(x, is_tensor) for x in (got, want)
    )
    if str(tree) != str(expected):
        raise AssertionError(f"The structure is {tree}, not {expected}.")
    for (path, x), (_, y) in zip(mine, theirs):
        x, name = x.full() if is_tensor(x) else jnp.asarray(x), jax.tree_util.keystr(path)
        y = jnp.asarray(y)
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            raise AssertionError(f"result{name} is {x.dtype}{x.shape}, not {y.dtype}{y.shape}.")
        x, y = map(jax.random.key_data, (x, y)) if arrays.is_key(x.dtype) else (x, y)
        whole, slack = np.asarray(y), 0.0
        if inexact := jnp.issubdtype(x.dtype, np.inexact) and not bitwise:
            whole = whole.astype(
                np.result_type(np.float64, complex if whole.dtype.kind == "c" else float)
            )
            share = max(1e-4, 8 * float(jnp.finfo(x.dtype).eps)) if tolerance is None else tolerance
            slack = share * (np.abs(whole[np.isfinite(whole)]).max(initial=0) or 1)
        for shard in x.addressable_shards if x.size else ():
            part, where = np.asarray(shard.data), f"result{name} on {shard.device}"
            if inexact:
                np.testing.assert_allclose(
                    part.astype(whole.dtype), whole[shard.index], 0, slack, err_msg=where
                )
            else:
                np.testing.assert_array_equal(_bits(part), _bits(whole[shard.index]), err_msg=where)


def _bits(x: Any) -> Any:
    if not jnp.issubdtype(x.dtype, np.inexact):
        return x
    return np.ascontiguousarray(x).view(f"uint{8 * min(x.dtype.itemsize, 8)}")
