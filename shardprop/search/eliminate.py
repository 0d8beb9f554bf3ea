"""Exact minimisation of a sum of cost tables over discrete variables.

Variables are eliminated one at a time, which solves most programs outright: a training step is a
narrow ladder. Where that would need tables too large, HiGHS gets what chains and trees leave.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardprop.search.programme import Solution, solve_programme

_MOST_ENTRIES = 1 << 19  # in one table: 4 MiB, which bounds a solve's memory

Scope = tuple[int, ...]


class _Entry(NamedTuple):
    """The bucket that a table falls in, and how to align it with that bucket's axes."""

    bucket: int
    flipped: bool
    index: tuple[slice | None, ...]  # type: ignore[assignment]


class Eliminator(NamedTuple):
    """Solves any costs on one structure of tables, each of one variable or of two.

    Attributes:
        axes: of each bucket, in order: the variable that it eliminates, then its neighbours.
        chains: how many buckets come first that have at most two neighbours.
        entries: where each table goes.
        messages: where each bucket's minimum goes.
    """

    axes: Sequence[Scope]
    chains: int
    entries: Sequence[_Entry]
    messages: Sequence[_Entry | None]

    @staticmethod
    def of(scopes: Sequence[Scope], typical_sizes: Sequence[int]) -> Eliminator:
        order, rests, chains = _order(scopes, typical_sizes)
        rank = {variable: index for index, variable in enumerate(order)}
        axes = [(variable, *rest) for variable, rest in zip(order, rests)]

        def entry(scope: Scope) -> _Entry:
            bucket = min([rank[variable] for variable in scope])
            index = tuple([slice(None) if each in scope else None for each in axes[bucket]])
            return _Entry(bucket, rank[scope[0]] != bucket, index)

        messages = [entry(rest) if rest else None for rest in rests]
        return Eliminator(axes, chains, [entry(scope) for scope in scopes], messages)

    def work(self, sizes: Sequence[int]) -> list[int]:
        """The entries of each table that elimination would build."""
        return [math.prod([sizes[variable] for variable in axes]) for axes in self.axes]

    def solve(
        self, tables: Sequence[np.ndarray], sizes: Sequence[int], current: Sequence[int]
    ) -> tuple[list[int], Solution]:
        """The value of each variable in a cheapest assignment, and how HiGHS fared with its part.
        Ties go to the lowest. What is too entangled even for HiGHS keeps its `current` value."""
        fits = max(self.work(sizes), default=0) <= _MOST_ENTRIES
        count = len(self.axes) if fits else self.chains
        buckets: list[list[np.ndarray]] = [[] for _ in self.axes]
        for table, (bucket, flipped, index) in zip(tables, self.entries):
            buckets[bucket].append((table.T if flipped else table)[index])
        totals = []
        for parts, message in zip(buckets[:count], self.messages):
            total = parts[0]
            for part in parts[1:]:
                total = total + part
            totals.append(total)
            if message:
                buckets[message.bucket].append(np.minimum.reduce(total)[message.index])
        values = [0] * len(self.axes)
        costs = self._core(buckets, count)
        core = solve_programme(costs, sizes, current) if costs else Solution({}, True, 0)
        for variable, value in core.values.items():
            values[variable] = value
        for axes, total in zip(reversed(self.axes[:count]), reversed(totals)):
            values[axes[0]] = int(total[(slice(None), *[values[v] for v in axes[1:]])].argmin())
        return values, core

    def _core(self, buckets: list[list[np.ndarray]], first: int) -> dict[Scope, np.ndarray]:
        """The tables that are left once the variables before `first` are eliminated."""
        costs: dict[Scope, np.ndarray] = {}
        for axes, parts in zip(self.axes[first:], buckets[first:]):
            for part in parts:
                scope = tuple(v for v, size in zip(axes, part.shape) if size > 1)
                costs[scope] = costs.get(scope, 0) + part.squeeze()
        costs.pop((), None)
        return costs


def _order(scopes: Sequence[Scope], sizes: Sequence[int]) -> tuple[list[int], list[Scope], int]:
    """An order, each variable's neighbours when it goes, and how many go with at most two."""
    near: list[set[int]] = [set() for _ in sizes]
    for scope in scopes:
        if len(scope) == 2:
            near[scope[0]].add(scope[1])
            near[scope[1]].add(scope[0])

    def priority(variable: int) -> tuple[int, int, int]:
        others = near[variable]
        if len(others) <= 2:
            return 0, len(others), variable
        missing = (
            sum([len(others - near[other]) - 1 for other in others])
            if len(others) < 24
            else 1 << 20
        )
        return 1 + missing, math.prod([sizes[other] for other in others]), variable

    current = {variable: priority(variable) for variable in range(len(sizes))}
    order: list[int] = []
    heap, chains = sorted(current.values()), None
    while heap:
        entry = heapq.heappop(heap)
        if current.get(variable := entry[2]) != entry:
            continue
        del current[variable]
        chains = len(order) if chains is None and entry[0] else chains
        order.append(variable)
        for other in near[variable]:
            near[other] |= near[variable]
            near[other] -= {other, variable}
        for other in near[variable]:
            current[other] = priority(other)
            heapq.heappush(heap, current[other])
    rank = {variable: index for index, variable in enumerate(order)}
    rests = [tuple(sorted(near[variable], key=rank.__getitem__)) for variable in order]
    return order, rests, len(order) if chains is None else chains
