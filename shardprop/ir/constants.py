"""What can be known of a value before the program runs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardprop import compat
from shardprop.ir.graph import Op, Role, Value

# Bounds on the time and the recursion that folding takes. Beyond them, a value counts as unknown.
_MOST_ELEMENTS = 1 << 20
_MOST_DEPTH = 32


def known(value: Value, depth: int = 0) -> np.ndarray | None:
    """A value's contents, if constant. Dimensions along which it only repeats have size 1."""
    if value.folded is ...:
        value.folded = _fold(value, depth) if depth < _MOST_DEPTH else None
    return value.folded


def scale_of(value: Value, inverted: bool = False) -> int | None:
    """A whole number that bounds a constant's magnitude, or that of its inverse. None if the value
    is not constant, or there is no such number."""
    contents = known(value)
    if contents is None or not jnp.issubdtype(value.dtype, np.number):
        return None
    magnitudes = np.abs(contents.astype(complex))
    with np.errstate(all="ignore"):
        largest = (1 / magnitudes if inverted else magnitudes).max(initial=1)
    return math.ceil(largest) if np.isfinite(largest) and np.isfinite(magnitudes).all() else None


def is_zero(value: Value) -> bool:
    """Whether every bit is zero, which rules out -0.0."""
    contents = known(value)
    return contents is not None and not np.ravel(contents).view(np.uint8).any()


def scalar_bits(value: Value) -> bytes | None:
    """The bits of a constant scalar."""
    contents = None if value.shape else known(value)
    return None if contents is None else contents.tobytes()


def _fold(value: Value, depth: int) -> np.ndarray | None:
    if value.opaque or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return None
    if value.producer is None:
        concrete = not isinstance(value.constant, compat.Tracer) and value.constant is not None
        small = concrete and value.size <= _MOST_ELEMENTS and value.itemsize
        return np.asarray(value.constant, value.dtype) if small else None
    op = value.producer.op
    if op.name == "port":
        same = op.role in (Role.CONSTANT, Role.BARRIER)
        return known(op.inputs[0], depth + 1) if same else None
    if op.name not in _FOLDS:
        return None
    operands = []
    for operand in op.inputs:
        if (contents := known(operand, depth + 1)) is None:
            return None
        operands.append(contents)
    extents = [max(sizes) for sizes in zip(*(x.shape for x in operands if x.ndim))]
    if np.prod(extents) > _MOST_ELEMENTS:
        return None
    with np.errstate(all="ignore"):
        folded = _FOLDS[op.name](op, *operands)
        return None if folded is None else np.asarray(folded).astype(value.dtype)


def _iota(op: Op) -> np.ndarray | None:
    shape, dim = op.params["shape"], op.params["dimension"]
    if shape[dim] > _MOST_ELEMENTS:
        return None
    return np.arange(shape[dim]).reshape([n if d == dim else 1 for d, n in enumerate(shape)])


def _broadcast(op: Op, x: np.ndarray) -> np.ndarray | None:
    dims = list(op.params["broadcast_dimensions"])
    sizes = dict(zip(dims, x.shape))
    return x.transpose(np.argsort(dims)).reshape(
        [sizes.get(d, 1) for d in range(len(op.params["shape"]))]
    )


def _reshape(op: Op, x: np.ndarray) -> np.ndarray | None:
    result = op.outputs[0]
    if x.size == 1:
        return x.reshape((1,) * len(result.shape))
    if result.size > _MOST_ELEMENTS:
        return None
    return np.broadcast_to(x, op.inputs[0].shape).reshape(result.shape)


def _join(op: Op, *operands: np.ndarray) -> np.ndarray | None:
    (pieces, *others), dim = op.params["pieces"], op.params["dim"]
    if others or op.outputs[0].size > _MOST_ELEMENTS or any(p.operand is None for p in pieces):
        return None
    whole = [np.broadcast_to(x, value.shape) for x, value in zip(operands, op.inputs)]
    return np.concatenate([whole[i].take(range(s, s + n), dim) for i, s, n in pieces], dim)


def _convert(op: Op, x: np.ndarray) -> np.ndarray | None:
    # NumPy and XLA differ on a float that an integer cannot hold.
    exact = x.dtype.kind in "biu" or jnp.issubdtype(op.outputs[0].dtype, np.inexact)
    return x if exact and x.dtype.kind != "c" else None


def _select(op: Op, which: np.ndarray, *cases: np.ndarray) -> np.ndarray | None:
    if which.min(initial=0) < 0 or which.max(initial=0) >= len(cases):
        return None  # JAX leaves that to the back end
    return np.select([which == index for index in range(len(cases))], cases, cases[0])


def _on_integers(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Arithmetic on which NumPy and XLA agree. XLA may round a float otherwise, or flush it to
    zero, and a parameter such as `out_dtype` changes what a primitive computes."""

    def fold(op: Op, *operands: np.ndarray) -> Any:
        plain = all(param is None for param in op.params.values())
        return fn(*operands) if plain and all(x.dtype.kind in "biu" for x in operands) else None

    return fold


def _dividing(fn: Callable[..., Any]) -> Callable[..., Any]:
    return _on_integers(lambda x, y: fn(x, y) if (y > 0).all() else None)


_FOLDS: dict[str, Callable[..., np.ndarray | None]] = {
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "join": _join,
    "convert_element_type": _convert,
    "constraint": lambda op, x: x,
    "transpose": lambda op, x: x.transpose(op.params["permutation"]),
    "select_n": _select,
    "add": _on_integers(np.add),
    "sub": _on_integers(np.subtract),
    "mul": _on_integers(np.multiply),
    "max": _on_integers(np.maximum),
    "min": _on_integers(np.minimum),
    "clamp": _on_integers(lambda low, x, high: np.minimum(np.maximum(x, low), high)),
    "sign": _on_integers(np.sign),
    "and": _on_integers(np.bitwise_and),
    "rem": _dividing(np.fmod),
    "div": _dividing(lambda x, y: (x - np.fmod(x, y)) // y),
    **{
        name: _on_integers(getattr(operator, name)) for name in ("lt", "le", "eq", "ne", "ge", "gt")
    },
}
