"""The planner's result, as plain data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from shardprop.economy.rewrites import Rewrites
from shardprop.hardware.rates import Hardware
from shardprop.sharding.layout import Axes, Layout, Shape, Sizes


class Tensor(NamedTuple):
    """A value in a layout. `name` is the path of the argument or result that it is, or is from."""

    name: str
    shape: Shape
    dtype: str
    layout: Layout
    bytes: int  # on one device

    @property
    def type(self) -> str:
        return self.layout.show(self.shape, self.dtype)


class Collective(NamedTuple):
    """One device sends `wire_bytes` in `seconds`, `trips` times in a call. Each time, its kernels
    wait for `exposed` seconds."""

    kind: str
    axes: Axes
    wire_bytes: float
    trips: int
    source: str = ""
    reason: str = ""
    seconds: float = 0.0
    exposed: float = 0.0


class Operation(NamedTuple):
    """A node of the graph, and the decisions for it."""

    name: str
    source: str
    operands: tuple[str, ...]  # types
    results: tuple[Tensor, ...]
    seconds: float  # of computing, over all trips
    claims: tuple[tuple[str, int, str], ...]  # a factor's label, its runs and an axis
    repeated: tuple[int, ...]  # the operands that are resharded again rather than kept
    chunked: tuple[int, ...]  # the tensors whose collectives run in chunks


class Held(NamedTuple):
    """A value that is in memory at the peak."""

    tensor: Tensor
    source: str


class Saving(NamedTuple):
    """What one source line gives up to save memory.

    Attributes:
        kind: "recomputed", or "pieces" for a loop, or "microbatches" for that over the batch.
        what: the operations, or the largest value in one piece.
        times: how often they run again in a call, or the number of pieces.
        seconds: of the kernels that run again, or of all that the loop runs.
    """

    kind: str
    source: str
    what: str
    times: int
    flops: float
    seconds: float


class Repeat(NamedTuple):
    """A source line whose work is the same on so many devices, its `copies`.

    Attributes:
        what: its dearest such operation.
        seconds: how much less its kernels would take if they were spread.
        gathered_bytes: of the largest operand that is gathered for it, or 0.
    """

    source: str
    what: str
    copies: int
    seconds: float
    gathered_bytes: int


class Stack(NamedTuple):
    """A pass over layers that runs as a pipeline. A backward pass is in `reverse`."""

    source: str
    layers: int
    reverse: bool


class Span(NamedTuple):
    """A time in the step, in which each loop runs one trip."""

    what: str  # "kernels", a kind of collective, or "loop"
    start: float
    seconds: float
    source: str
    trips: int  # how often a loop really runs


class Details(NamedTuple):
    """What is only worked out when a report or a file needs it."""

    graph: str  # a digest of it as written, which ignores source lines
    operations: Sequence[Operation]
    unroll: Sequence[int | bool]  # of each scan, in program order
    replicated: Sequence[Held]  # values that are passed or computed replicated, largest first
    at_peak: Sequence[Held]  # largest first
    memory: Sequence[int]  # the bytes held over the program's course
    timeline: Sequence[Span]
    prefetch: int  # these two are as in `Decisions`
    interior_first: bool
    rewrites: Rewrites
    savings: Sequence[Saving]  # dearest first
    stacks: Sequence[Stack]
    repeats: Sequence[Repeat] | None  # dearest first. None in a file from before version 8.

    @property
    def interior(self) -> list[Operation]:
        """The operations other than the ports of arguments and results."""
        return [op for op in self.operations if op.name != "port:boundary"]


@dataclass(frozen=True, eq=False, repr=False)
class PlanData:
    """The layout of every value of one function on one mesh. Figures are modelled, for one device
    and one call. Users get it as an `sp.Plan`, which adds the reports."""

    function: str
    mesh: Sizes
    fine_mesh: Sizes  # with the sub-axes that the planner split its axes into
    hardware: Hardware
    memory_limit: int | None
    arguments: Sequence[Tensor]
    results: Sequence[Tensor]
    in_shardings: Any
    out_shardings: Any
    collectives: Sequence[Collective]
    flops: float
    recomputed_flops: float
    microbatches: int
    stages: int
    peak_bytes: int
    compute_seconds: float
    unruled: Sequence[str]
    versions: dict[str, str]
    compiler_options: dict[str, Any]
    describe: Callable[[], Details] = field(kw_only=True)

    @cached_property
    def details(self) -> Details:
        return self.describe()

    @property
    def wire_bytes(self) -> float:
        return math.fsum(each.wire_bytes * each.trips for each in self.collectives)

    @property
    def communication_seconds(self) -> float:
        return math.fsum(each.seconds * each.trips for each in self.collectives)

    @property
    def exposed_seconds(self) -> float:
        """The time spent waiting for communication."""
        return math.fsum(each.exposed * each.trips for each in self.collectives)

    @property
    def seconds(self) -> float:
        """The step, with communication overlapping computation."""
        return self.compute_seconds + self.exposed_seconds
