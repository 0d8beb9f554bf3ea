"""`sp.Plan`: a plan's data, with the reports on it as methods."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from shardprop.plan import file
from shardprop.plan.data import PlanData
from shardprop.report import check, diff, html, text


class Plan(PlanData):
    """The layout of every value of one function on one mesh. Figures are modelled, for one device
    and one call."""

    def __str__(self) -> str:
        return text.summary_text(self)

    __repr__ = __str__

    def __rich__(self) -> Any:
        return text.summary(self)

    def program(self) -> str:
        """Every operation, with the layouts of its operands and results and its source line."""
        return text.program_text(self)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained page, which is also written to `path` if that is given."""
        return html.to_html(self, path)

    def _repr_html_(self) -> str:
        return html.notebook_view(self)

    def check(
        self,
        *,
        max_wire_bytes: int | str | None = None,
        max_peak_bytes: int | str | None = None,
        max_replicated_bytes: int | str | None = None,
        forbid: Iterable[str] | str = (),
    ) -> None:
        """Raise `ShardingError`, naming the offenders, if the plan breaks any of these bounds.

        `max_replicated_bytes` bounds each value that is passed or computed replicated. `forbid`
        lists kinds of collective, and may hold "unruled", "repeated" for work that the report names
        as not spread, and "gathered" for such work on a gathered operand.
        """
        check.check(self, max_wire_bytes, max_peak_bytes, max_replicated_bytes, forbid)

    def diff(self, other: Plan) -> str:
        """What changes from this plan to `other`, one line each. Empty if nothing does."""
        return diff.diff(self, other)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON, atomically. `sp.jit(plan=...)` replays it without solving."""
        file.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        return file.load(path, Plan)
