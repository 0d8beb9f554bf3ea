"""The search for a rewritten graph that fits, and is fastest.

Layouts are found once, with a price on memory. A *trial* then rewrites the graph, starts from those
layouts, and is evaluated. The curve of recomputation tells what any trial would take at the limit,
so each way of cutting needs only one. For Llama 8B on 8 devices, in 57 GiB:

    trial                           peak    time    at the limit
    cheap values recomputed         75      1.70    1.83
    and the loss in 4 pieces        70      1.71    1.80
    and 2 micro-batches             44      1.73    1.73

Only the best is then brought to the limit, with a few more trials.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from shardprop.cost.memory import Buffer
from shardprop.economy.costs import blind_costs, known_costs, shard_bytes
from shardprop.economy.rewrites import Rewrites
from shardprop.hardware.cluster import Cluster
from shardprop.ir.graph import Graph, Op
from shardprop.pieces.choose import Batch, loops_around
from shardprop.pieces.part import Finder, Loop
from shardprop.pieces.rewrite import in_pieces
from shardprop.remat.curve import Choice, Curve, Recompute
from shardprop.remat.gaps import Gap, gaps_of, scan_gaps
from shardprop.remat.rewrite import recomputing
from shardprop.search.fit import Proposal, Search
from shardprop.search.known import Known, kin
from shardprop.search.refine import Found

# With no need of memory, cheap values are recomputed only if so many bytes, and this share of what
# the scans keep, need then not be stored. A guess: less is not worth the time to plan it.
_LEAST_BYTES = 1 << 22
_LEAST_SHARE = 0.1
_LEAST_GAIN = 0.004  # of the step: for less, a graph stays as simple as it is
_LARGE = 1 / 16  # of the limit: a value that takes more may be cut. Each further try is a quarter.
_MOST_CUTS = 8  # ways of cutting that are tried. Both bound planning time.
_MOST_STEPS = 4  # toward the limit
_AIM = 0.995  # of the limit, so that a step which falls a little short still fits


class Allowed(NamedTuple):
    """`sp.jit`'s options. `microbatches` is None if it is the planner's to choose."""

    remat: bool = True
    microbatches: int | None = None


class Cuts(NamedTuple):
    """So many micro-batches, and loops round the values of more than `largest` bytes a device."""

    microbatches: int = 1
    largest: float = math.inf


class Trial(NamedTuple):
    rewrites: Rewrites
    search: Search
    proposal: Proposal

    @property
    def seconds(self) -> float:
        return self.proposal.evaluation.seconds

    @property
    def peak(self) -> int:
        return self.proposal.peak


class _Point(NamedTuple):
    """A trial, and what it was made from."""

    cuts: Cuts
    choice: Choice
    trial: Trial


def _known(trial: Trial) -> Known:
    return Known(trial.search.graph, trial.proposal.evaluation.decisions.strategies)


def _rank(limit: float, trial: Trial) -> tuple[float, float]:
    return max(trial.peak - limit, 0), trial.seconds


@dataclass(repr=False)
class Economy:
    """`search_of` sets up the search for a graph's layouts. `layouts` runs one, under a limit."""

    graph: Graph
    cluster: Cluster
    allowed: Allowed
    search_of: Callable[[Graph], Search]
    layouts: Callable[[Search, float | None], Found]
    _trials: dict[tuple[Cuts, tuple[Recompute, ...]], Trial] = field(default_factory=dict)

    def run(self, limit: float | None) -> Trial:
        """The fastest that was found under `limit`, or else the leanest."""
        rewrites, search = self._first
        may_rewrite = self.allowed.remat or self.allowed.microbatches != 1
        if limit is None or not may_rewrite or search.usual.peak <= limit:
            return Trial(rewrites, *self.layouts(search, limit))
        roomy = self._roomy
        if roomy.peak <= limit:  # on a finer mesh
            return roomy
        found = []
        if self._thrifty.peak <= limit:
            found.append(Trial(rewrites, *self.layouts(roomy.search, limit)))
            if _rank(limit, found[0]) <= (0, (1 + _LEAST_GAIN) * roomy.seconds):
                return found[0]
        best = self._fit(limit)
        if best.peak > limit and best.rewrites != rewrites:  # what is left to save is in layouts
            best = Trial(best.rewrites, *self.layouts(best.search, limit))
        if best.peak > limit and not found:
            found.append(Trial(rewrites, *self.layouts(search, limit)))
        return min([*found, best], key=partial(_rank, limit))

    def least_limit(self, leanest: Trial) -> float:
        """A limit that `run` does meet, as near the leanest plan as was found."""
        limit = leanest.peak * 1.01
        while (peak := self.run(limit).peak) > limit:
            limit = max(peak, limit * 1.05)
        return limit

    @cached_property
    def _first(self) -> tuple[Rewrites, Search]:
        """The graph as it is if memory is no object."""
        steps, gaps = self._cheap_steps()
        rewrites, graph = self._rewritten(steps, gaps, Cuts(self.allowed.microbatches or 1))
        return rewrites, self.search_of(graph)

    def _cheap_steps(self) -> tuple[tuple[Recompute, ...], list[Gap]]:
        """What is faster to recompute than to stack. Within a block, XLA sees to that."""
        gaps: list[Gap] = [*scan_gaps(self.graph)] if self.allowed.remat else []
        curve = Curve(gaps, blind_costs(self.cluster))
        least = max(_LEAST_BYTES, _LEAST_SHARE * curve.plain.kept)
        pays = curve.plain.kept > least and curve.plain.kept - curve.fastest.kept > least
        return curve.fastest.steps if pays else (), gaps

    @cached_property
    def _roomy(self) -> Trial:
        """The first graph's plan under no limit."""
        rewrites, search = self._first
        return Trial(rewrites, *self.layouts(search, None))

    @cached_property
    def _thrifty(self) -> Trial:
        """The first graph again, with layouts that pay for memory what recomputing it would."""
        rewrites, search, roomy = self._roomy
        price = self._curve_for(_known(self._roomy)).price
        search = search.at_price(max(price, roomy.price), roomy.state)
        return Trial(rewrites, search, search.run(None))

    @cached_property
    def _known(self) -> Known:
        return _known(self._thrifty)

    @cached_property
    def _curve(self) -> Curve:
        return self._curve_for(self._known)

    @cached_property
    def _gaps(self) -> list[Gap]:
        return gaps_of(self.graph) if self.allowed.remat else []

    def _curve_for(self, known: Known) -> Curve:
        return Curve(self._gaps, known_costs(self.graph, known, self._roomy.search.resharder))

    def _fit(self, limit: float) -> Trial:
        given = Cuts(self.allowed.microbatches or 1)
        start = _Point(given, self._curve.priced(self._thrifty.rewrites.recompute), self._thrifty)
        self._trials[start.cuts, start.choice.steps] = start.trial
        best = self._toward(start, start.cuts, limit)
        points = [start, best]
        refused: set[Cuts] = set()
        while len(points) < _MOST_CUTS and self._can_gain(best, limit):
            cuts = next((each for each in self._finer(best, limit) if each not in refused), None)
            if cuts is None:
                break
            points.append(point := self._toward(best, cuts, limit))
            if self._is_better(point, best, limit):
                best = point
            else:
                refused.add(cuts)
        for _ in range(_MOST_STEPS):
            gain = best.choice.seconds - self._at_limit(best, best.cuts, limit).seconds
            if best.trial.peak <= limit and gain < _LEAST_GAIN * best.trial.seconds:
                break
            points.append(best := self._toward(best, best.cuts, limit))
        return min((point.trial for point in points), key=partial(_rank, limit))

    def _at_limit(self, point: _Point, cuts: Cuts, limit: float) -> Choice:
        """What to recompute under these cuts, if all else takes the memory that it did."""
        others = point.trial.peak - point.choice.kept / point.cuts.microbatches
        room = (_AIM * limit - others) * cuts.microbatches
        return self._curve.within(room, _LEAST_GAIN * point.trial.seconds)

    def _toward(self, point: _Point, cuts: Cuts, limit: float) -> _Point:
        choice = self._at_limit(point, cuts, limit)
        if (cuts, choice.steps) not in self._trials:
            rewrites, graph = self._rewritten(choice.steps, self._gaps, cuts)
            search = self._thrifty.search.of(graph, self._known)
            self._trials[cuts, choice.steps] = Trial(rewrites, search, search.from_known())
        return _Point(cuts, choice, self._trials[cuts, choice.steps])

    def _expected(self, point: _Point, limit: float) -> tuple[float, float]:
        """The bytes over the limit and the seconds, once it has been brought there."""
        choice, trial = self._at_limit(point, point.cuts, limit), point.trial
        peak = trial.peak + (choice.kept - point.choice.kept) / point.cuts.microbatches
        return max(peak - limit, 0), trial.seconds + choice.seconds - point.choice.seconds

    def _is_better(self, point: _Point, other: _Point, limit: float) -> bool:
        (excess, seconds), (old_excess, old_seconds) = (
            self._expected(x, limit) for x in (point, other)
        )
        if excess or old_excess:
            return excess < old_excess
        return seconds < (1 - _LEAST_GAIN) * old_seconds

    def _can_gain(self, point: _Point, limit: float) -> bool:
        """Pieces only save memory, and so time only if something dear is recomputed."""
        dear = self._at_limit(point, point.cuts, limit).seconds - self._curve.fastest.seconds
        return self._expected(point, limit)[0] > 0 or dear > 2 * _LEAST_GAIN * point.trial.seconds

    def _finer(self, point: _Point, limit: float) -> Iterator[Cuts]:
        if self.allowed.microbatches == 1:
            return
        cuts, memory = point.cuts, point.trial.proposal.evaluation.memory
        largest = min(_LARGE * limit, cuts.largest / 4)
        held = (each for each in memory.at_peak() if _maker_of(each))
        if any(each.bytes > largest for each in held):
            yield cuts._replace(largest=largest)
        if self.allowed.microbatches is None:
            counts = [count for count in self._batch_counts if count > cuts.microbatches]
            # Where it is far over the limit, doubling would take many trials.
            others = point.trial.peak - memory.passed
            needed = (others - point.choice.kept / cuts.microbatches) / max(
                limit - memory.passed, 1
            )
            enough = [count for count in counts if count >= needed * cuts.microbatches]
            for count in enough[:1] or counts[-1:]:
                yield cuts._replace(microbatches=count)

    @cached_property
    def _batch_counts(self) -> list[int]:
        batch = Batch(Finder(self.graph, self.cluster.backend))
        return batch.counts(self._known.shards) if batch.is_separable else []

    def _rewritten(
        self, steps: tuple[Recompute, ...], gaps: Sequence[Gap], cuts: Cuts
    ) -> tuple[Rewrites, Graph]:
        backend, graph = self.cluster.backend, recomputing(self.graph, gaps, steps)
        batch: list[Loop] = []
        if cuts.microbatches > 1:
            batch = Batch(Finder(graph, backend)).loops(
                cuts.microbatches, bool(self.allowed.microbatches)
            )
            graph = in_pieces(graph, batch, backend)
        parts: list[Loop] = []
        if cuts.largest < math.inf:
            wanted = self._too_large(graph, cuts.largest)
            parts = loops_around(Finder(graph, backend), wanted, self._known.shards)
            graph = in_pieces(graph, parts, backend)
        return Rewrites(steps, tuple(batch), tuple(parts)), graph

    def _too_large(self, graph: Graph, largest: float) -> dict[Op, int]:
        """The operations whose results are stored, and how many times too large those are."""
        devices, found = math.prod(self.cluster.sizes.values()), {}
        for op in graph.ops:
            if not op.role and kin(op) in self._stored:
                size = shard_bytes(graph, self._known, devices, op.outputs[0])
                if size > largest:
                    found[op] = math.ceil(size / largest)
        return found

    @cached_property
    def _stored(self) -> set[object]:
        buffers = self._thrifty.proposal.evaluation.memory.buffers
        return {kin(op) for op in map(_maker_of, buffers) if op}


def _maker_of(buffer: Buffer) -> Op | None:
    """The operation whose result it holds, unless that is only a port."""
    producer = buffer.contents.value.producer
    return producer.op if producer and not producer.op.role else None
