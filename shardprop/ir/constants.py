"""What can be known of a value before the program runs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardprop import compat
from shardprop.ir.floors import certain_floor
from shardprop.ir.graph import Op, Role, Value

# Bounds on the elements of one folded value. Scales and zeros are asked for everywhere, and are
# kept with the graph. Indices are asked for by lookups alone, and are not kept.
_MOST_KEPT = 1 << 12
_MOST_INDICES = 1 << 20
_MOST_STEPS = 64  # of folding one array of indices, which bounds its time and memory

Contents = np.ndarray | None


def known(value: Value) -> Contents:
    """A value's contents, if constant and small. Dimensions along which it only repeats have size
    1, so a broadcast is small."""
    pending = [value]
    while pending:
        top = pending[-1]
        if top.folded is not ...:
            pending.pop()
            continue
        sources = _sources(top)
        # One at a time, because the first that is unknown settles it.
        blocking = next((each for each in sources if not isinstance(each.folded, np.ndarray)), None)
        if blocking is None:
            top.folded = _fold(top, [each.folded for each in sources], _MOST_KEPT)
        elif blocking.folded is None:
            top.folded = None
        else:
            pending.append(blocking)
    return value.folded


def known_indices(value: Value) -> Contents:
    """Like `known`, for a value that may be large."""
    found: dict[Value, np.ndarray] = {}
    pending = [value]
    while pending and len(found) + len(pending) <= _MOST_STEPS:
        top = pending[-1]
        contents = known(top)
        if contents is None:
            sources = _sources(top)
            if missing := [each for each in sources if each not in found]:
                pending.append(missing[0])
                continue
            contents = _fold(top, [found[each] for each in sources], _MOST_INDICES)
        if contents is None:
            return None
        found[pending.pop()] = contents
    return found.get(value)


def over_trips(ops: Sequence[Op], counters: Mapping[Value, np.ndarray]) -> dict[Value, np.ndarray]:
    """The scalars of a loop's body that follow from its counters, with an entry for each trip."""
    found = dict(counters)
    for op in ops:
        scalars = not any(value.shape for value in op.tensors)
        if op.name in _FOLDS and scalars and not found.keys().isdisjoint(op.inputs):
            operands = [found[each] if each in found else known(each) for each in op.inputs]
            contents = [each for each in operands if each is not None]
            if len(contents) == len(operands):
                result = _fold(op.outputs[0], contents, _MOST_INDICES)
                if result is not None:
                    found[op.outputs[0]] = result
    return found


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
    while value.producer and value.producer.op.role is Role.ENTER:  # a block of zeros
        value = value.producer.op.inputs[0]
    contents = known(value)
    return contents is not None and not np.ravel(contents).view(np.uint8).any()


def scalar_bits(value: Value) -> bytes | None:
    """The bits of a constant scalar."""
    contents = None if value.shape else known(value)
    return None if contents is None else contents.tobytes()


def _sources(value: Value) -> list[Value]:
    """What folding a value needs. Nothing, if it is a literal or cannot be folded."""
    if value.producer is None:
        return []
    op = value.producer.op
    if op.role in (Role.CONSTANT, Role.BARRIER):
        return op.inputs[:1]
    return op.inputs if op.name in _FOLDS and op.name != "floor" else []


def _fold(value: Value, operands: Sequence[np.ndarray], most: int) -> Contents:
    if value.opaque or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return None
    if value.producer is None:  # it is in memory already
        concrete = not isinstance(value.constant, compat.Tracer) and value.constant is not None
        small = concrete and value.size <= _MOST_INDICES and value.itemsize
        return np.asarray(value.constant, value.dtype) if small else None
    op = value.producer.op
    if op.role:
        return operands[0] if operands else None
    if op.name not in _FOLDS or _folded_size(op, operands) > most:
        return None
    with np.errstate(all="ignore"):
        folded = _FOLDS[op.name](op, *operands)
        return None if folded is None else np.asarray(folded).astype(value.dtype)


def _folded_size(op: Op, operands: Sequence[np.ndarray]) -> int:
    if op.name == "iota":
        return op.params["shape"][op.params["dimension"]]
    if op.name in ("join", "floor") or (op.name in ("reshape", "squeeze") and operands[0].size > 1):
        return op.outputs[0].size
    return math.prod(max(sizes) for sizes in zip(*(x.shape for x in operands if x.ndim)))


def _iota(op: Op) -> np.ndarray | None:
    shape, dim = op.params["shape"], op.params["dimension"]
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
    return np.broadcast_to(x, op.inputs[0].shape).reshape(result.shape)


def _join(op: Op, *operands: np.ndarray) -> np.ndarray | None:
    (portions, *others), dim = op.params["portions"], op.params["dim"]
    if others or any(p.operand is None for p in portions):
        return None
    whole = [np.broadcast_to(x, value.shape) for x, value in zip(operands, op.inputs)]
    return np.concatenate([whole[i].take(range(s, s + n), dim) for i, s, n in portions], dim)


def _convert(op: Op, x: np.ndarray) -> np.ndarray | None:
    # NumPy and XLA differ on a float that an integer cannot hold.
    dtype = op.outputs[0].dtype
    exact = x.dtype.kind in "biu" or jnp.issubdtype(dtype, np.inexact)
    if not exact and x.dtype.kind == "f" and dtype.kind in "iu":
        exact = bool(((x >= 0) & (x < np.iinfo(dtype).max // 2)).all())
    return x if exact and x.dtype.kind != "c" else None


def _floor(op: Op) -> np.ndarray | None:
    found = certain_floor(op.inputs[0])
    return None if found is None else np.broadcast_to(found, op.outputs[0].shape)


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
    "floor": _floor,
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
