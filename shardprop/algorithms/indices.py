"""What can be proved of an array of indices, whatever its size."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from shardprop.ir.constants import known
from shardprop.ir.graph import Op, Role, Value

_MOST_DEPTH = 256  # of an expression. It is halved wherever several operands are followed.
_CHOICES = {"argmax": 0, "argmin": 0, "top_k": 1}  # the result that is an index
_MOVING = (
    *("reshape", "squeeze", "broadcast_in_dim", "transpose", "slice", "dynamic_slice", "rev"),
    "constraint",
)


class Bounds(NamedTuple):
    least: float
    most: float

    def within(self, size: int) -> bool:
        return self.least >= 0 and self.most < size


def maker(value: Value, *names: str) -> Op | None:
    """The operation that made a value, if it has one of these names."""
    return value.producer.op if value.producer and value.producer.op.name in names else None


def stacked_source(value: Value) -> Value:
    """For a layer of a stack that another scan wrote, the value in that one's body."""
    port = maker(value, "port")
    writer = maker(port.inputs[0], "port") if port and port.role is Role.SCANNED else None
    return stacked_source(writer.inputs[0]) if writer and writer.role is Role.STACKED else value


def outermost(value: Value) -> Value:
    """Also through the constants of loops, out of which JAX moves what it can."""
    port = maker(value := stacked_source(value), "port")
    return (
        outermost(port.inputs[0]) if port and port.role in (Role.CONSTANT, Role.BARRIER) else value
    )


def scalar(value: Value) -> float | None:
    """The number that fills a constant."""
    contents = known(outermost(value))
    return None if contents is None or contents.size != 1 else contents.item()


def _of_type(value: Value) -> Bounds:
    if jnp.issubdtype(value.dtype, np.integer):
        return Bounds(int(jnp.iinfo(value.dtype).min), int(jnp.iinfo(value.dtype).max))
    return Bounds(-math.inf, math.inf)


def bounds(value: Value, depth: int = _MOST_DEPTH) -> Bounds:
    """Of an integer's elements."""
    value = outermost(value)
    widest = _of_type(value)
    if widest.most == math.inf:
        return widest
    if (contents := known(value)) is not None and contents.size:
        return Bounds(int(contents.min()), int(contents.max()))
    found = _computed_bounds(value, depth - 1) if depth > 0 and value.producer else None
    return found if found and widest.least <= found.least and found.most <= widest.most else widest


def _computed_bounds(value: Value, depth: int) -> Bounds | None:
    assert value.producer
    op, index = value.producer.op, value.producer.index - len(value.producer.op.inputs)
    if op.name in (*_MOVING, "convert_element_type", "sort"):
        return bounds(op.inputs[index], depth)
    if op.name == "iota":
        return Bounds(0, value.shape[op.params["dimension"]] - 1)
    if _CHOICES.get(op.name) == index:
        (dim,) = op.params.get("axes") or [op.params["axis"]]
        return Bounds(0, op.inputs[0].shape[dim] - 1)
    if same := _unchanged(op, depth):
        return bounds(same, depth)
    of = partial(bounds, depth=depth // 2)
    if op.name in ("select_n", "join") or (op.name == "scatter" and not op.params["update_jaxpr"]):
        sources = {"select_n": op.inputs[1:], "join": op.inputs}.get(op.name, op.inputs[::2])
        lows, highs = zip(*map(of, sources))
        return Bounds(min(lows), max(highs))
    if op.name in ("max", "min"):
        return Bounds(*map(max if op.name == "max" else min, *map(of, op.inputs)))
    if op.name in ("div", "rem") and (by := int(scalar(op.inputs[1]) or 0)) > 0:
        least, most = bounds(op.inputs[0], depth)
        return Bounds(0, most // by if op.name == "div" else by - 1) if least >= 0 else None
    return None


def _is_false(test: Value, depth: int) -> bool:
    """For the tests with which JAX corrects negative indices, quotients and remainders."""
    if (contents := scalar(test)) is not None or not (op := maker(test, "lt", "and", "ne")):
        return contents is False
    x, y = op.inputs
    if op.name == "lt":
        return scalar(y) == 0 and bounds(x, depth).least >= 0
    if op.name == "ne":
        return _is_false(x, depth) and _is_false(y, depth)
    return _is_false(x, depth) or _is_needless_correction(x, y, depth)


def _is_needless_correction(differ: Value, inexact: Value, depth: int) -> bool:
    """Whether they are `sign(x) != 1` and `x % c != 0`, for an `x` that is never negative."""
    signs, rest = maker(differ, "ne"), maker(inexact, "ne")
    if not (signs and rest and scalar(signs.inputs[1]) == 1 and scalar(rest.inputs[1]) == 0):
        return False
    sign, remainder = maker(signs.inputs[0], "sign"), maker(rest.inputs[0], "rem")
    if not (sign and remainder and sign.inputs[0] is remainder.inputs[0]):
        return False
    return (scalar(remainder.inputs[1]) or 0) > 0 and bounds(sign.inputs[0], depth).least >= 0


def _unchanged(op: Op, depth: int) -> Value | None:
    """The operand that a selection always chooses."""
    is_choice = op.name == "select_n" and op.inputs[0].dtype == bool
    return op.inputs[1] if is_choice and _is_false(op.inputs[0], depth // 2) else None


def plain(value: Value) -> Value:
    """The earliest value that has the same elements in the same order, in any shape."""
    while (value := stacked_source(value)).producer:
        op, earlier = value.producer.op, None
        if op.name in ("reshape", "squeeze", "constraint"):
            earlier = op.inputs[0]
        elif op.name == "broadcast_in_dim":
            dims = list(op.params["broadcast_dimensions"])
            earlier = op.inputs[0] if dims == sorted(dims) else None
        elif op.name == "convert_element_type":
            (least, most), widest = bounds(op.inputs[0]), _of_type(value)
            is_exact = -math.inf < widest.least <= least and most <= widest.most
            earlier = op.inputs[0] if is_exact else None
        else:
            earlier = _unchanged(op, _MOST_DEPTH)
        if earlier is None or earlier.size != value.size:
            break
        value = earlier
    return value


class Counting(NamedTuple):
    """Indices that go `0, 1, ... size - 1`, each so many times in a row, and then start again."""

    repeats: int
    size: int


def counting(value: Value) -> Counting | None:
    """How an array's elements count, taken in order."""
    value = plain(value)
    if (outer := outermost(value)) is not value:
        return counting(outer)
    if op := maker(value, "iota"):
        dim = op.params["dimension"]
        return Counting(math.prod(value.shape[dim + 1 :]), value.shape[dim])
    if op := maker(value, "broadcast_in_dim"):
        (x,), dims = op.inputs, op.params["broadcast_dimensions"]
        long = [dim for dim, size in zip(dims, x.shape) if size > 1]
        inner = counting(x) if len(long) == 1 else None
        repeats = math.prod(value.shape[long[0] + 1 :]) if inner else 0
        return Counting(repeats, x.size) if inner == (1, x.size) else None
    if (op := maker(value, "div", "rem")) and (by := int(scalar(op.inputs[1]) or 0)) > 0:
        inner = counting(op.inputs[0])
        if inner and inner.size % by == 0:
            is_quotient = op.name == "div"
            return (
                Counting(inner.repeats * by, inner.size // by)
                if is_quotient
                else Counting(inner.repeats, by)
            )
    return None
