"""Value numbering, by which an algorithm checks its guess at what some operations compute.

It traces the guess, and looks for values with the same numbers. Two traces of one function may
differ in the order of their sums and in dimensions of size 1, so numbers ignore both. The number of
a sum is the sum of the numbers, modulo a large prime, and likewise for a product. Numbers do not
say along which of several equally long dimensions an operation works, unless it moves elements.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Sequence

from shardprop.algorithms.indices import maker, outermost, scalar
from shardprop.ir.graph import Op, Value

_PRIME = 2**127 - 1
_RESHAPING = "reshape", "squeeze", "broadcast_in_dim", "reduce_sum"
_MOVING = *_RESHAPING, "transpose", "slice", "pad", "join"
_OF_DIMENSIONS = "shape", "new_sizes", "dimension", "dimensions", "broadcast_dimensions"
_IGNORED = *_OF_DIMENSIONS, "axes", "dimension_numbers", "sharding", "out_sharding", "weak_type"


class Numbering:
    def __init__(self) -> None:
        self._by_key: dict[object, int] = {}
        self._numbers: dict[Value, int] = {}
        self._random = random.Random(0)

    def of(self, value: Value) -> int:
        value = outermost(value)
        if value in self._numbers:
            return self._numbers[value]
        number = scalar(value) if value.size else 0
        return 0 if number == 0 else self._drawn(value if number is None else repr(number))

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
            return self._drawn((op.name, *sorted(operands)))
        return self._drawn((op.name, *operands, shape, _details(op, index)))

    def _drawn(self, key: object) -> int:
        if key not in self._by_key:
            self._by_key[key] = self._random.randrange(_PRIME)
        return self._by_key[key]


def _long(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _details(op: Op, index: int) -> object:
    """Its parameters, with each dimension counted among the long ones."""
    params = op.params

    def place(dim: int) -> int:
        return len(_long(op.inputs[0].shape[:dim]))

    if op.name == "join":
        return place(params["dim"]), params["portions"][index]
    if op.name == "transpose":
        return tuple(place(dim) for dim in params["permutation"] if op.inputs[0].shape[dim] != 1)
    if op.name == "slice":
        return tuple((place(d), start) for d, start in enumerate(params["start_indices"]) if start)
    if op.name == "pad":
        return tuple((place(d), *x) for d, x in enumerate(params["padding_config"]) if any(x))
    return index, *(item for item in params.items() if item[0] not in _IGNORED)
