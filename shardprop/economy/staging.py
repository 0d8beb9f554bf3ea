"""Which pipeline to run, and how to fit it in memory: first by more rounds, which cost next to
nothing, and then by recomputing."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from shardprop.economy.costs import even_costs
from shardprop.economy.rewrites import Rewrites
from shardprop.economy.timetables import Timetables
from shardprop.economy.trials import Allowed, Trial
from shardprop.hardware.cluster import Cluster
from shardprop.ir.graph import Graph
from shardprop.pipeline.rewrite import in_stages, stacked
from shardprop.pipeline.rounds import pairs_of
from shardprop.pipeline.stacks import NoPipeline, Stacks
from shardprop.pipeline.timetable import Pipeline
from shardprop.remat.curve import Choice, Curve
from shardprop.remat.gaps import scan_gaps
from shardprop.remat.rewrite import recomputing
from shardprop.search.fit import Search
from shardprop.sharding.layout import Sizes

# These bound planning time. The next likeliest is searched only if its estimate is near the
# first's, or if the best so far took so many times that.
_MOST_SEARCHES = 3
_NEAR = 1.02
_MISJUDGED = 1.2
_MOST_STEPS = 4
# A first guess at the memory beside the waiting values: so many times the arguments, for their
# copies and gradients, and this share of the limit.
_ARGUMENTS = 1.5
_WORKING = 0.15
_AIM = 0.99  # of the limit


@dataclass(repr=False)
class Staging:
    """Its attributes are `Economy`'s."""

    written: Graph
    cluster: Cluster
    allowed: Allowed
    may_split: bool
    search_of: Callable[[Graph, Sizes], Search]
    _made: dict[tuple[Pipeline, float], Trial] = field(default_factory=dict)

    def forced(self, limit: float) -> Trial:
        """With the stages that were asked for, or raise `NoPipeline`."""
        self._stacks.check(self.allowed.microbatches or self._stacks.fewest)
        return self._best(limit, math.inf)

    def likely_under(self, seconds: float, computing: float, limit: float) -> Trial | None:
        """The best of any that might take so long. Without one, kernels take `computing`."""
        try:
            self._stacks.check(self.allowed.microbatches or self._stacks.fewest)
            # At least half of what is not in the stacks is taken to stay.
            elsewhere = max(computing - self._timetables.even_seconds, 0)
            return self._best(limit, seconds - elsewhere / 2)
        except NoPipeline:
            return None

    def _best(self, limit: float, slowest: float) -> Trial:
        """Of those whose stacks are estimated to take less than `slowest`."""
        ranked = self._timetables.likeliest(self.allowed.stages, self.allowed.microbatches)
        trials, refusal = list[Trial](), NoPipeline("none would be faster")
        for seconds, pipeline in ranked:
            if seconds > slowest or len(trials) == _MOST_SEARCHES:
                break
            try:
                trials.append(self._cached(pipeline, limit))
            except NoPipeline as failure:  # a kernel may not take so few rows
                refusal = failure
                continue
            if trials[-1].peak <= limit:
                slowest = min(slowest, max(_NEAR * ranked[0][0], trials[-1].seconds / _MISJUDGED))
        if not trials:
            raise refusal
        if all(trial.peak > limit for trial in trials):  # the estimate knows nothing of memory
            alike = [each for _, each in ranked if each.stages == ranked[0][1].stages]
            finest = max(alike, key=lambda each: each.microbatches)
            with contextlib.suppress(NoPipeline):
                trials.append(self._cached(finest._replace(chunks=1, lag=1), limit))
        return min(trials, key=lambda trial: trial.rank(limit))

    def _cached(self, pipeline: Pipeline, limit: float) -> Trial:
        if (pipeline, limit) not in self._made:
            self._made[pipeline, limit] = self._fitted(pipeline, limit)
        return self._made[pipeline, limit]

    @cached_property
    def _stacks(self) -> Stacks:
        return stacked(self.written, self.cluster)

    @cached_property
    def _timetables(self) -> Timetables:
        return Timetables(self._stacks, self.cluster, self.may_split)

    @cached_property
    def _curve(self) -> Curve:
        gaps = scan_gaps(self._stacks.finder.graph)
        return Curve(gaps, even_costs(self.cluster, self._stacks))

    def _fitted(self, pipeline: Pipeline, limit: float) -> Trial:
        """Each trial tells what room there is for the values that wait, and so the next."""
        counts, devices = self._rounds(pipeline), math.prod(self.cluster.sizes.values())
        passed = sum(port.outputs[0].bytes for port in self.written.arguments) / devices
        room = (1 - _WORKING) * limit - _ARGUMENTS * passed
        trials: dict[tuple[Rewrites, float], Trial] = {}
        price = 0.0
        for _ in range(_MOST_STEPS):
            pipeline, choice = self._in_room(pipeline, counts, room)
            if trials and not price and choice != self._richest:  # layouts may save it for less
                price, choice = next(iter(trials.values())).proposal.price, self._richest
            rewrites = Rewrites(choice.steps, pipeline=pipeline)
            if (rewrites, price) in trials:
                break
            trial = trials[rewrites, price] = self._trial(rewrites, price)
            if trial.peak <= limit and choice == self._richest:
                break
            room = _AIM * limit - trial.peak + choice.kept * pipeline.alive / pipeline.microbatches
        best = min(trials.values(), key=lambda trial: trial.rank(limit))
        return best if best.peak <= limit else best._replace(proposal=best.search.run(limit))

    def _rounds(self, pipeline: Pipeline) -> list[int]:
        way, parts = self._stacks.check(pipeline.microbatches)
        counts = pipeline.possible_rounds
        can_turn = way and counts[-1] > 1 and pairs_of(self._stacks.finder, parts, way, counts[-1])
        return counts if can_turn else [1]

    @cached_property
    def _richest(self) -> Choice:
        return self._curve.fastest if self.allowed.remat else self._curve.plain

    def _in_room(
        self, pipeline: Pipeline, counts: list[int], room: float
    ) -> tuple[Pipeline, Choice]:
        for rounds in counts:
            pipeline = pipeline._replace(rounds=rounds)
            if self._richest.kept * pipeline.alive / pipeline.microbatches <= room:
                return pipeline, self._richest
        if not self.allowed.remat:
            return pipeline, self._richest
        # All layers must stay alike, so no gain is worth cutting a scan in two.
        kept = room * pipeline.microbatches / pipeline.alive
        return pipeline, self._curve.within(kept, math.inf, may_group=False)

    def _trial(self, rewrites: Rewrites, price: float) -> Trial:
        """With this price on a byte that is held throughout."""
        assert rewrites.pipeline
        graph = recomputing(self._stacks.finder.graph, self._curve.gaps, rewrites.recompute)
        graph = in_stages(graph, rewrites.pipeline, self.cluster)
        search = self.search_of(graph, self._timetables.mesh(rewrites.pipeline))
        if price:
            search = replace(search, price=price, spend=False)
        return Trial(rewrites, search, search.run(None))
