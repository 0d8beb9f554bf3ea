"""Value numbering, by which an algorithm checks its guess at what some operations compute.

It traces the guess, and looks for values with the same numbers. Two traces of one function may
differ in the order of their sums, in dimensions of size 1, and in which way round a matrix product
is made. So numbers ignore those. The number of a sum is the sum of the numbers, modulo a large
prime, and likewise for a product of elements.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Sequence

from shardprop.algorithms.indices import maker, outermost, scalar
from shardprop.ir.graph import Block, Op, Value

_PRIME = 2**127 - 1
_RESHAPING = "reshape", "squeeze", "broadcast_in_dim", "reduce_sum"
_MOVING = *_RESHAPING, "transpose", "slice", "pad", "join"
_IGNORED = "shape", "new_sizes", "sharding", "out_sharding", "weak_type"


class Numbering:
    def __init__(self) -> None:
        self._by_key: dict[object, int] = {}
        self._numbers: dict[Value, int] = {}
        self._made: dict[Block, dict[object, Value]] = {}
        self._random = random.Random(0)

    def of(self, value: Value) -> int:
        value = outermost(value)
        if value in self._numbers:
            return self._numbers[value]
        number = scalar(value) if value.size else 0
        return 0 if number == 0 else self._drawn(value if number is None else repr(number))

    def equate(self, stand_ins: Iterable[Value], values: Iterable[Value]) -> None:
        self._numbers.update(zip(stand_ins, map(self.of, values), strict=True))

    def find(self, block: Block, value: Value) -> Value | None:
        """The earliest of a block's results that is the same. Zeros are too common to be."""
        if block not in self._made:
            ops = [op for op in reversed(block.ops) if len(op.outputs) == 1 and not op.ports]
            self._made[block] = {self._key(op.outputs[0]): op.outputs[0] for op in ops}
        return self._made[block].get(self._key(value)) if self.of(value) else None

    def _key(self, value: Value) -> object:
        return self.of(value), value.shape, value.dtype

    def add(self, ops: Iterable[Op]) -> None:
        """Producers must come first."""
        for op in ops:
            if not (op.role or op.ports or op.has_effects or op.outside):
                operands = [self.of(value) for value in op.inputs]
                for index, value in enumerate(op.outputs):
                    self._numbers[value] = self._result(op, index, operands) % _PRIME

    def _result(self, op: Op, index: int, operands: Sequence[int]) -> int:
        shape = _long(op.outputs[index].shape)
        if op.name in ("add", "add_any"):
            return sum(operands)
        if op.name == "mul":
            return math.prod(operands)
        if op.name in _MOVING and not any(operands):
            return 0
        if op.name in _RESHAPING and shape == _long(op.inputs[0].shape):
            return operands[0]
        if op.name == "transpose" and maker(op.inputs[0], "dot_general"):  # it may have been folded
            return operands[0]
        if op.name == "dot_general":
            contracted = map(_places, op.inputs, op.params["dimension_numbers"][0])
            return self._drawn((op.name, *sorted(zip(operands, contracted))))
        return self._drawn((op.name, *operands, shape, _details(op, index)))

    def _drawn(self, key: object) -> int:
        if key not in self._by_key:
            self._by_key[key] = self._random.randrange(_PRIME)
        return self._by_key[key]


def _long(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _place(value: Value, dim: int) -> int:
    """A dimension's place among the long ones."""
    return len(_long(value.shape[:dim]))


def _places(value: Value, dims: Iterable[int]) -> tuple[int, ...]:
    return tuple(_place(value, dim) for dim in dims if value.shape[dim] != 1)


def _details(op: Op, index: int) -> object:
    """Its parameters, as far as they can be given without the dimensions of size 1."""
    params, x = op.params, op.tensors[0]
    if op.name == "join":
        return _place(x, params["dim"]), params["portions"][index]
    if op.name == "transpose" or (op.name.startswith("reduce_") and "axes" in params):
        return _places(x, params["permutation" if op.name == "transpose" else "axes"])
    if op.name == "broadcast_in_dim":
        kept = [dim for dim, size in zip(params["broadcast_dimensions"], x.shape) if size != 1]
        return _places(op.outputs[0], kept)
    if op.name == "slice":
        return tuple(
            (_place(x, d), start) for d, start in enumerate(params["start_indices"]) if start
        )
    if op.name == "pad":
        return tuple(
            (_place(x, d), *ends) for d, ends in enumerate(params["padding_config"]) if any(ends)
        )
    return index, *(item for item in params.items() if item[0] not in _IGNORED)
