"""Adding operations to a new block, mostly by tracing JAX functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from shardprop import compat
from shardprop.frontend.builder import traced_on
from shardprop.ir.graph import Op, Value
from shardprop.ir.origin import Origin
from shardprop.passes.edit import new_builder, reshaped


@dataclass
class Scope:
    """Attributes:
    trip: in a loop over pieces, gives the number of the piece. It is what `axis_index` reads.
    """

    origin: Origin
    ops: list[Op] = field(default_factory=list)
    trip: Callable[[], Value] | None = None
    recomputed: bool = False

    def inline(self, closed: Any, *operands: Value) -> list[Value]:
        """Its operations all get this scope's origin. The builder is new, so none is merged."""
        builder = new_builder()
        if trip := self.trip:
            rewrites = {"axis_index": lambda *_: [trip()]}
            builder.context.rewrites = {**builder.context.rewrites, **rewrites}
        results = builder.inline(closed, operands)
        for each in builder.block.walk():
            each.origin, each.recomputed = self.origin, self.recomputed
        self.ops += builder.block.ops
        return results

    def call(self, fn: Callable[..., Any], *operands: Value, like: Sequence[Value] = ()) -> Value:
        return self.results(fn, *operands, like=like)[0]

    def results(
        self, fn: Callable[..., Any], *operands: Value, like: Sequence[Value] = ()
    ) -> list[Value]:
        return self.inline(traced_on(fn, operands, like), *operands)

    def emit(self, name: str, inputs: list[Value], result: Value, **params: Any) -> Value:
        """Add an operation that is not one of JAX's."""
        self.ops.append(Op(name, inputs, [result], params, self.origin).adopt_outputs())
        return result

    def read_slot(self, buffer: Value, *indices: Value) -> Value:
        return self.emit("read_slot", [buffer, *indices], buffer.like(buffer.shape[len(indices) :]))

    def write_slot(self, buffer: Value, value: Value, *indices: Value) -> Value:
        return self.emit("write_slot", [buffer, value, *indices], buffer.like())

    def add_to_slot(self, buffer: Value, value: Value, wanted: Value, *indices: Value) -> Value:
        """Unless the value is not `wanted`."""
        return self.emit("add_to_slot", [buffer, value, wanted, *indices], buffer.like())

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        return value if value.shape == tuple(shape) else self.define(value.like(shape), value)

    def define(self, old: Value, new: Value) -> Value:
        """Give an old value's readers the new one, by way of a reshape."""
        self.ops.append(reshaped(old, new, self.origin))
        return old

    def zeros(self, like: Value) -> Value:
        return self.call(partial(jnp.zeros, like.shape, like.dtype), like=[like])

    def cast(self, value: Value, dtype: Any) -> Value:
        if value.dtype == dtype:
            return value
        convert = partial(lax.convert_element_type, new_dtype=dtype)
        return self.call(convert, value, like=[typed((), dtype)])


def typed(shape: Sequence[int], dtype: Any) -> Value:
    return Value(compat.ShapedArray(tuple(shape), dtype))


def integers(contents: Any) -> Value:
    """A constant."""
    array = np.asarray(contents, np.int32)
    return Value(compat.ShapedArray(array.shape, array.dtype), array)
