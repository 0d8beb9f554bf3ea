"""The planner's result, as plain data."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from shardprop.hardware.presets import Hardware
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
    """One device sends `wire_bytes` in `seconds`, `trips` times in a call."""

    kind: str
    axes: Axes
    wire_bytes: float
    trips: int
    source: str = ""
    reason: str = ""
    seconds: float = 0.0


class Operation(NamedTuple):
    """A node of the graph, and the decision for it, which is all that a saved plan replays."""

    name: str
    source: str
    operands: tuple[str, ...]  # types
    results: tuple[Tensor, ...]
    seconds: float  # of computing, over all trips
    claims: tuple[tuple[int, int, str], ...]
    repeated: tuple[int, ...]  # the operands that are moved again rather than kept


class Held(NamedTuple):
    """A value that is in memory at the peak."""

    tensor: Tensor
    source: str


class Details(NamedTuple):
    """What is only worked out when a report or a file needs it."""

    graph: str  # a digest that ignores source lines
    operations: Sequence[Operation]
    replicated: Sequence[Held]  # values that are passed or computed whole, largest first
    at_peak: Sequence[Held]  # largest first
    memory: Sequence[int]  # the bytes held over the program's course


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The layout of every value of one function on one mesh. Figures are modelled, for one device
    and one call."""

    function: str
    mesh: Sizes
    hardware: Hardware
    memory_limit: int | None
    arguments: Sequence[Tensor]
    results: Sequence[Tensor]
    in_shardings: Any
    out_shardings: Any
    collectives: Sequence[Collective]
    flops: float
    peak_bytes: int
    compute_seconds: float
    unruled: Sequence[str]
    versions: dict[str, str]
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
    def seconds(self) -> float:
        """Computing and communicating, with no overlap."""
        return self.compute_seconds + self.communication_seconds

    # The modules behind these methods read a Plan, so they are imported only when called.

    def __str__(self) -> str:
        from shardprop.report.text import summary_text

        return summary_text(self)

    __repr__ = __str__

    def __rich__(self) -> Any:
        from shardprop.report.text import summary

        return summary(self)

    def program(self) -> str:
        """Every operation, with the layouts of its operands and results and its source line."""
        from shardprop.report.text import program_text

        return program_text(self)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained page, which is also written to `path` if that is given."""
        from shardprop.report.html import to_html

        return to_html(self, path)

    def _repr_html_(self) -> str:
        from shardprop.report.html import notebook_view

        return notebook_view(self)

    def check(
        self,
        *,
        max_wire_bytes: int | str | None = None,
        max_peak_bytes: int | str | None = None,
        max_replicated_bytes: int | str | None = None,
        forbid: Iterable[str] | str = (),
    ) -> None:
        """Raise `ShardingError`, naming the offenders, if the plan breaks any of these bounds.

        `max_replicated_bytes` bounds each value that is passed or computed whole. `forbid` lists
        kinds of collective, and may hold "unruled".
        """
        from shardprop.report.check import check

        check(self, max_wire_bytes, max_peak_bytes, max_replicated_bytes, forbid)

    def diff(self, other: Plan) -> str:
        """What changes from this plan to `other`, one line each. Empty if nothing does."""
        from shardprop.report.diff import diff

        return diff(self, other)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON, atomically. `sp.jit(plan=...)` replays it without solving."""
        from shardprop.plan.file import save

        save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        from shardprop.plan.file import load

        return load(path)
