"""How wide a float must be to add up so many terms."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardprop import compat
from shardprop.ir.graph import Op, Value

# How many terms a float may add up in its own type. At worst, n terms have about n / 2 times the
# error of n separate reductions. Sixteen covers the usual counts of micro-batches, and four the
# gradients of Q, K and V.
_FEW_TERMS = {"float16": 0, "bfloat16": 4}
_FEW_TERMS_OTHERWISE = 16
# The same for the wider types, by their bits. A float32 has 13 more bits of precision than a
# float16, and a float64 has 29 more than a float32.
_MOST_TERMS = {32: 1 << 12, 64: 1 << 28}
_SMALL = 1 << 14  # bytes; on every preset, sending them takes less than half a launch


def is_small(value: Value) -> bool:
    return value.bytes < _SMALL


def are_few(value: Value, terms: float) -> bool:
    """Whether so many terms may be added up in the value's own type."""
    return terms <= _FEW_TERMS.get(jnp.finfo(value.dtype).dtype.name, _FEW_TERMS_OTHERWISE)


def bits_for(value: Value, terms: float, widest: int, at_once: bool) -> int | None:
    """The bits of the wider floats that this many terms of a value need: 0 if its own will do, and
    None if none up to `widest` will. `at_once`, not even a few may stay in its own."""
    own = jnp.finfo(value.dtype)
    enough = [
        bits for bits, most in _MOST_TERMS.items() if own.bits < bits <= widest and terms <= most
    ]
    if enough and is_small(value):  # the width costs nothing
        return enough[-1]
    if not at_once and are_few(value, terms):
        return 0
    return enough[0] if enough else None


def wider(dtype: Any, bits: int) -> Any:
    """The real or complex type whose floats have at least so many bits."""
    if not jnp.issubdtype(dtype, np.inexact) or jnp.finfo(dtype).bits >= bits:
        return dtype
    return np.dtype(f"complex{2 * bits}" if dtype.kind == "c" else f"float{bits}")


def retyped(op: Op, dtype: Any) -> Op:
    """The same operation, with results in a wider type."""
    typed = "new_dtype", "preferred_element_type"
    params = op.params | {key: dtype for key in typed if key in op.params}
    if "out_dtype" in params:
        params["out_dtype"] = None  # that of its operands
    if "update_jaxpr" in params:  # a scatter holds the function that it applies to two scalars
        scalar, combine = compat.ShapedArray((), dtype), op.name.removeprefix("scatter-")
        closed = jax.make_jaxpr(getattr(lax, combine))(scalar, scalar)
        params["update_jaxpr"] = compat.open_jaxpr(closed)[0]
    return dataclasses.replace(op, params=params)
