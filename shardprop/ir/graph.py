"""The graph's nouns: values, operations and the blocks that hold them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from shardprop import compat
from shardprop.ir.origin import Origin
from shardprop.sharding.layout import Pin, Shape


class Use(NamedTuple):
    """An operand or a result of an operation. Results are numbered after the operands."""

    op: Op
    index: int  # type: ignore[assignment]

    @property
    def value(self) -> Value:
        return self.op.tensors[self.index]


class Value:
    """An array. One with no `producer` is a constant, which is replicated."""

    __slots__ = (
        "aval", "constant", "dtype", "folded", "itemsize", "name", "producer", "shape", "trips"
    )  # fmt: skip

    def __init__(self, aval: Any, constant: Any = None) -> None:
        self.aval, self.constant = aval, constant
        self.shape: Shape = () if self.opaque else aval.shape
        self.dtype: Any = None if self.opaque else aval.dtype
        self.itemsize: int = 0 if self.opaque else aval.dtype.itemsize
        self.producer: Use | None = None
        self.folded: Any = ...  # filled in by `constants.known`
        self.name = ""  # an argument's path
        self.trips = 1.0  # how often it is computed in one call

    @property
    def opaque(self) -> bool:
        """Whether this is a Ref, a token or another type that has no layout."""
        return not isinstance(self.aval, compat.ShapedArray)

    @property
    def offloaded(self) -> bool:
        return getattr(self.aval, "memory_space", None) is jax.memory.Space.Host

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def like(self, shape: Sequence[int] | None = None) -> Value:
        if shape is None:
            return Value(self.aval)
        return Value(compat.ShapedArray(tuple(shape), self.dtype))


class Piece(NamedTuple):
    """Part of a `join`'s result: a range of an operand, or with None, `length` fill values."""

    operand: int | None
    start: int
    length: int


@dataclass(eq=False, slots=True)
class Op:
    """A primitive, a region such as a loop, or a port.

    A port is where values enter or leave a region or the program. All its tensors share one
    layout, as a loop's carry must. A region is only its `ports` and `blocks`.
    """

    name: str
    inputs: list[Value]
    outputs: list[Value]
    params: dict[str, Any]
    origin: Origin
    primitive: Any = None
    has_effects: bool = False
    outside: bool = False  # it has no local form, so XLA partitions it, between manual regions
    pins: Sequence[Pin] = ()  # for each tensor, or one for all
    ports: Sequence[Op] = ()
    blocks: Sequence[Block] = ()
    feeds: Sequence[Use] = ()  # the ports that take a region's inputs

    @property
    def tensors(self) -> list[Value]:
        return self.inputs + self.outputs

    @property
    def tensor_pins(self) -> Sequence[Pin]:
        """A pin for each tensor, or none at all."""
        return [*self.pins] * len(self.tensors) if len(self.pins) == 1 else self.pins

    @property
    def trips(self) -> float:
        """How often it runs in one call. A port only renames, so it counts once."""
        return self.outputs[0].trips if self.outputs and self.name != "port" else 1.0

    def adopt_outputs(self) -> Op:
        for index, value in enumerate(self.outputs, len(self.inputs)):
            value.producer = Use(self, index)
        return self

    def operands(self) -> Sequence[Use]:
        return self.feeds if self.ports else [Use(self, i) for i in range(len(self.inputs))]


@dataclass(eq=False)
class Block:
    params: list[Value]
    ops: list[Op] = field(default_factory=list)
    results: list[Use] = field(default_factory=list)
    trips: int | None = 1  # each time its region runs; None if only known then

    def walk(self) -> Iterator[Op]:
        """Every operation that has a layout to choose, at any depth, producers first."""
        for op in self.ops:
            if op.ports:
                fed = dict.fromkeys(use.op for use in op.feeds)
                yield from fed
                for block in op.blocks:
                    yield from block.walk()
                yield from (port for port in op.ports if port not in fed)
            else:
                yield op

    def regions(self) -> Iterator[Op]:
        for op in self.ops:
            if op.ports:
                yield op
            for block in op.blocks:
                yield from block.regions()


class Graph:
    """A whole program.

    Attributes:
        arguments, results: a port for each. An argument and its next state share one.
        alike: pairs of ports that should match, where that costs nothing.
        uses: the readers of each value.
        holders: for each value with several readers, a port that chooses how it is kept for them.
            A reshard to that layout is then made, and paid for, once.
        regions: the loop, branch or barrier that each port inside the program belongs to.
        nodes: every operation and port that has a layout to choose, in program order.
    """

    def __init__(self, body: Block, arguments: list[Op], results: list[Op]) -> None:
        self.body, self.arguments, self.results = body, arguments, results
        self.alike: list[tuple[Op, Op]] = []
        self.uses: dict[Value, list[Use]] = {}
        ops = list(dict.fromkeys([*arguments, *body.walk(), *results]))
        for op in ops:
            for index, value in enumerate(op.inputs):
                self.uses.setdefault(value, []).append(Use(op, index))
        self.regions = {each: region for region in body.regions() for each in region.ports}
        self.holders: dict[Value, Op] = {}
        self.nodes: list[Op] = []
        for op in ops:
            self.nodes.append(op)
            for value in op.outputs:
                uses = self.uses.get(value, ())
                if len(uses) > 1 and uses[0].op is not uses[-1].op:
                    self.holders[value] = port([value], [value.like()], op.origin, "kept")
                    self.nodes.append(self.holders[value])


def port(inputs: list[Value], outputs: list[Value], origin: Origin, role: str) -> Op:
    return Op("port", inputs, outputs, {"role": role}, origin).adopt_outputs()
