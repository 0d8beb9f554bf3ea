"""The graph's nouns: values, operations and the blocks that hold them."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from shardprop import compat
from shardprop.ir.origin import Origin
from shardprop.sharding.layout import Axes, Pin, Shape

# What planning assumes of a loop whose length is only known when it runs. It is a guess: enough
# trips that a reshard is worth hoisting, and few enough that the code around the loop still counts.
UNKNOWN_TRIPS = 10


class Role(enum.StrEnum):
    """What a port does. Plan files hold these names."""

    BOUNDARY = "boundary"  # an argument or a result of the program, or both if it is state
    CONSTANT = "constant"  # enters a loop or a branch, and does not change there
    CARRY = "carry"  # a loop's state: its operands are the first value and the next
    SCANNED = "scanned"  # a stack, of which each trip of a scan reads one layer
    STACKED = "stacked"  # a stack, of which each trip writes one
    PREDICATE = "predicate"  # says whether a loop goes on, or which branch runs
    BRANCH = "branch"  # a result of whichever branch runs
    BARRIER = "barrier"  # passes through a checkpoint, or another optimisation barrier
    ENTER = "enter"  # from a value to its block in the user's `shard_map`
    EXIT = "exit"  # and back
    KEPT = "kept"  # a holder: how a value waits for its several readers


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
        opaque = not isinstance(aval, compat.ShapedArray)
        self.shape: Shape = () if opaque else aval.shape
        self.dtype: Any = None if opaque else aval.dtype
        self.itemsize: int = 0 if opaque else aval.dtype.itemsize
        self.producer: Use | None = None
        self.folded: Any = ...  # filled in by `constants.known`
        self.name = ""  # an argument's path
        self.trips = 1.0  # how often it is computed in one call

    @property
    def opaque(self) -> bool:
        """Whether this is a Ref, a token or another type that has no layout."""
        return self.dtype is None

    @property
    def offloaded(self) -> bool:
        return getattr(self.aval, "memory_space", None) is jax.memory.Space.Host

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        """Of the whole array."""
        return self.size * self.itemsize

    def like(self, shape: Sequence[int] | None = None) -> Value:
        if shape is None:
            return Value(self.aval)
        return Value(compat.ShapedArray(tuple(shape), self.dtype))


class Portion(NamedTuple):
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
    role: Role | None = None  # only a port has one
    ports: Sequence[Op] = ()
    blocks: Sequence[Block] = ()
    feeds: Sequence[Use] = ()  # the ports that take a region's inputs
    recomputed: bool = False  # the planner added it, so that an earlier result need not be kept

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
        return self.outputs[0].trips if self.outputs and not self.role else 1.0

    def with_tensors(self, inputs: list[Value], outputs: list[Value]) -> Op:
        """The same operation on other values. A region's ports and blocks are left out."""
        traits = self.primitive, self.has_effects, self.outside, self.pins, self.role
        op = Op(self.name, inputs, outputs, self.params, self.origin, *traits)
        op.recomputed = self.recomputed
        return op

    def adopt_outputs(self) -> Op:
        for index, value in enumerate(self.outputs, len(self.inputs)):
            value.producer = Use(self, index)
        return self

    def walk(self) -> Iterator[Op]:
        """Itself, or of a region, every port and operation at any depth, producers first."""
        if not self.ports:
            yield self
            return
        fed = dict.fromkeys(use.op for use in self.feeds)
        yield from fed
        for block in self.blocks:
            yield from block.walk()
        yield from (port for port in self.ports if port not in fed)

    def operands(self) -> Sequence[Use]:
        return self.feeds if self.ports else [Use(self, i) for i in range(len(self.inputs))]


@dataclass(eq=False)
class Block:
    params: list[Value]
    ops: list[Op] = field(default_factory=list)
    results: list[Use] = field(default_factory=list)
    trips: int | None = 1  # each time its region runs; None if only known then
    share: float = 1.0  # of a branch: how likely it is to be the one that runs

    def walk(self) -> Iterator[Op]:
        """Every operation that has a layout to choose, at any depth, producers first."""
        for op in self.ops:
            if op.ports:
                yield from op.walk()
            else:
                yield op

    @property
    def expected_trips(self) -> float:
        """How often it runs each time that its region does, as far as planning can tell."""
        return self.share * (UNKNOWN_TRIPS if self.trips is None else self.trips)

    def values(self) -> list[Value]:
        """Those that it defines."""
        return self.params + [value for op in self.ops for value in op.outputs]

    def readers(self) -> dict[Value, list[Op]]:
        """The operations and result ports that read each value, once for each use."""
        readers: dict[Value, list[Op]] = defaultdict(list)
        for op in self.ops:
            for value in op.inputs:
                readers[value].append(op)
        for use in self.results:
            readers[use.value].append(use.op)
        return readers

    def count_trips(self, trips: float = 1.0) -> None:
        """Tell each value how often it is computed, if this block runs `trips` times."""
        for value in self.values():
            value.trips = trips
        for op in self.ops:
            for inner in op.blocks:
                inner.count_trips(trips * inner.expected_trips)

    def blocks(self) -> Iterator[Block]:
        """This one, and those at any depth inside it."""
        yield self
        for op in self.ops:
            for block in op.blocks:
                yield from block.blocks()

    def regions(self) -> Iterator[Op]:
        for op in self.ops:
            if op.ports:
                yield op
            for block in op.blocks:
                yield from block.regions()


@dataclass(frozen=True, eq=False)
class Graph:
    """A whole program. It never changes once it has been read: a pass makes a new one.

    Attributes:
        arguments, results: a port for each. An argument and its next state share one.
        alike: pairs of an argument's and a result's ports that should match, if that is free.
    """

    body: Block
    arguments: Sequence[Op]
    results: Sequence[Op]
    alike: Sequence[tuple[Op, Op]]

    @cached_property
    def ops(self) -> list[Op]:
        """Every operation and port at any depth, in program order."""
        return list(dict.fromkeys([*self.arguments, *self.body.walk(), *self.results]))

    @cached_property
    def uses(self) -> dict[Value, list[Use]]:
        """The readers of each value."""
        uses: dict[Value, list[Use]] = {}
        for op in self.ops:
            for index, value in enumerate(op.inputs):
                uses.setdefault(value, []).append(Use(op, index))
        return uses

    def is_scanned(self, value: Value) -> bool:
        """Whether a scan takes it as a stack of layers."""
        return any(use.op.role is Role.SCANNED for use in self.uses.get(value, ()))

    @cached_property
    def operands(self) -> dict[Op, Sequence[Use]]:
        """Those of each operation and region in any block, made once for the many schedules."""
        return {op: op.operands() for block in self.body.blocks() for op in block.ops}

    @cached_property
    def holders(self) -> dict[Value, Op]:
        """For each value with several readers, a port that chooses how it is kept for them. A
        reshard to that layout is then made, and paid for, once."""
        holders = {}
        for op in self.ops:
            for value in op.outputs:
                uses = self.uses.get(value, ())
                if len(uses) > 1 and uses[0].op is not uses[-1].op:
                    holders[value] = port([value], [value.like()], op.origin, Role.KEPT)
        return holders

    @cached_property
    def nodes(self) -> list[Op]:
        """All that has a strategy to choose: `ops`, each followed by its results' holders."""
        nodes = []
        for op in self.ops:
            nodes.append(op)
            nodes += [self.holders[value] for value in op.outputs if value in self.holders]
        return nodes

    @cached_property
    def position(self) -> dict[Op, int]:
        """Each node's index."""
        return {op: index for index, op in enumerate(self.nodes)}

    @cached_property
    def barred(self) -> dict[Op, Axes]:
        """The axes that a node may not claim, because a region around it has taken them."""
        barred: dict[Op, Axes] = {}
        for region in self.body.regions():
            if axes := region.params.get("barred"):
                nodes = [*region.ports, *(op for block in region.blocks for op in block.walk())]
                inside = [block for each in region.blocks for block in each.blocks()]
                values = [value for block in inside for value in block.values()]
                nodes += [self.holders[value] for value in values if value in self.holders]
                for op in nodes:
                    barred[op] = (*barred.get(op, ()), *axes)
        return barred

    @cached_property
    def staged(self) -> list[Op]:
        """The regions that run a pipeline's ticks. Their `stack` is its layers and direction."""
        return [region for region in self.body.regions() if "stack" in region.params]

    @cached_property
    def scans(self) -> list[Op]:
        return [region for region in self.body.regions() if region.name == "scan"]

    @cached_property
    def regions(self) -> dict[Op, Op]:
        """The loop, branch, barrier or `shard_map` that each port inside the program belongs to."""
        return {each: region for region in self.body.regions() for each in region.ports}


def port(inputs: list[Value], outputs: list[Value], origin: Origin, role: Role) -> Op:
    return Op("port", inputs, outputs, {}, origin, role=role).adopt_outputs()


def kin(op: Op) -> object:
    """The same for an operation, its twins and its pieces, which all share its very origin."""
    return id(op.origin), op.name, *(len(value.shape) for value in op.tensors)


def is_float(value: Value) -> bool:
    """Real or complex."""
    return _is_inexact(value.dtype)


@cache
def _is_inexact(dtype: Any) -> bool:
    return dtype is not None and jax.dtypes.issubdtype(dtype, np.inexact)


def needs_x64(dtype: Any) -> bool:
    """Not so for a key or a `complex64`, though they take 8 bytes too."""
    return isinstance(dtype, np.dtype) and dtype.itemsize == (16 if dtype.kind == "c" else 8)
