"""What can be known of a value before the program runs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardprop.graph.ir import Op, Value

_MOST_ELEMENTS = 1 << 20
_MOST_DEPTH = 32


def known(value: Value, depth: int = 0) -> np.ndarray | None:
    """A value's contents, if constant. Dimensions along which it only repeats have size 1."""
    if value.folded is ...:
        value.folded = _fold(value, depth) if depth < _MOST_DEPTH else None
    return value.folded


def is_finite_constant(value: Value, nonzero: bool = False) -> bool:
    contents = known(value)
    if contents is None:
        return False
    return bool(jnp.issubdtype(value.dtype, np.number)) and bool(
        np.isfinite(contents).all() and not (nonzero and (contents == 0).any())
    )


def is_zero(value: Value) -> bool:
    contents = known(value)
    return contents is not None and not contents.any()


def _fold(value: Value, depth: int) -> np.ndarray | None:
    if value.opaque or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return None
    if value.producer is None:
        concrete = not isinstance(value.constant, jax.core.Tracer) and value.constant is not None
        small = concrete and value.size <= _MOST_ELEMENTS and value.itemsize
        return np.asarray(value.constant, value.dtype) if small else None
    op = value.producer.op
    if op.name == "port":
        return known(op.inputs[0], depth + 1) if op.params["role"] == "constant" else None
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
    exact = x.dtype.kind in "biu" or jnp.issubdtype(op.outputs[0].dtype, np.floating)
    return x if exact and x.dtype.kind != "c" else None


def _applying(fn: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(fn)(lambda op, *operands: fn(*operands))


def _on_integers(fn: Callable[..., Any]) -> Callable[..., Any]:
    """XLA may round a float otherwise, which must not decide an index."""
    return lambda op, *operands: fn(*operands) if operands[0].dtype.kind in "biu" else None


def _dividing(fn: Callable[..., Any]) -> Callable[..., Any]:
    return _on_integers(lambda x, y: fn(x, y) if (y > 0).all() else None)


_FOLDS: dict[str, Callable[..., np.ndarray | None]] = {
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "join": _join,
    "convert_element_type": _convert,
    "select_n": lambda op, which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "add": _applying(np.add),
    "sub": _applying(np.subtract),
    "mul": _applying(np.multiply),
    "max": _applying(np.maximum),
    "min": _applying(np.minimum),
    "clamp": _on_integers(lambda low, x, high: np.minimum(np.maximum(x, low), high)),
    "sign": _on_integers(np.sign),
    "and": _on_integers(np.bitwise_and),
    "rem": _dividing(np.fmod),
    "div": _dividing(lambda x, y: (x - np.fmod(x, y)) // y),
    **{
        name: _on_integers(getattr(operator, name)) for name in ("lt", "le", "eq", "ne", "ge", "gt")
    },
}
