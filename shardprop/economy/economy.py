"""From a graph and a limit to a plan: by layouts alone if they will do, and else by rewriting."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from shardprop.economy.approach import LEAST_GAIN, Approach
from shardprop.economy.costs import blind_costs
from shardprop.economy.rewrites import Rewrites
from shardprop.economy.staging import Staging
from shardprop.economy.trials import Allowed, Trial, Trials
from shardprop.errors import ShardingError
from shardprop.hardware.cluster import Cluster
from shardprop.ir.graph import Graph
from shardprop.pieces.choose import Batch
from shardprop.pieces.part import Finder
from shardprop.pieces.rewrite import in_pieces
from shardprop.pipeline.stacks import NoPipeline
from shardprop.remat.curve import Curve
from shardprop.remat.gaps import gaps_of, scan_gaps
from shardprop.remat.rewrite import recomputing
from shardprop.search.fit import Search
from shardprop.search.refine import Found
from shardprop.search.splits import repeated_work
from shardprop.sharding.layout import Sizes

# With no need of memory, cheap values are recomputed only if so many bytes, and this share of what
# the scans keep, need then not be stored. A guess: less is not worth the time to plan it.
_LEAST_BYTES = 1 << 22
_LEAST_SHARE = 0.1
_DEAR = 0.05  # of the step: rewrites that cost less are not worth another search. A guess.
# Pipelines are looked at only if waiting and repeated work take this share of the step, and as long
# as so many launches. Both are guesses, which keep most plans from paying for the look.
_LOST = 0.15
_LAUNCHES = 1000
_PIPELINE_GAIN = 0.02  # of the step: for less, a plan is better simple


@dataclass(repr=False)
class Economy:
    """`search_of` sets up the search for a graph's layouts on a mesh. `layouts` runs one, under a
    limit, and on finer meshes too if it `may_split` their axes."""

    graph: Graph
    cluster: Cluster
    allowed: Allowed
    may_split: bool
    search_of: Callable[[Graph, Sizes], Search]
    layouts: Callable[[Search, float | None], Found]

    def run(self, limit: float | None) -> Trial:
        """The fastest that was found under `limit`, or else the leanest."""
        stages = self.allowed.stages
        if stages and stages > 1:
            try:
                return self._staging.forced(limit or math.inf)
            except NoPipeline as refusal:
                raise ShardingError(f"{stages=} is not possible: {refusal}") from None
        if stages == 1 or self.allowed.microbatches == 1:
            return self._without_stages(limit)
        # What beats the plan under no limit saves the search for one that fits.
        if self._needs_room(limit) and (found := self._pipeline(self._roomy, limit, excess=0)):
            return found
        found = self._without_stages(limit)
        return self._pipeline(found, limit, found.rank(limit or math.inf)[0]) or found

    def _needs_room(self, limit: float | None) -> bool:
        may_rewrite = self.allowed.remat or self.allowed.microbatches != 1
        return limit is not None and may_rewrite and self._first[1].usual.peak > limit

    def _pipeline(self, rival: Trial, limit: float | None, excess: float) -> Trial | None:
        """One that clearly beats a rival which is so many bytes over the limit."""
        timeline, least = (
            rival.proposal.evaluation.timeline,
            _LAUNCHES * self.cluster.hardware.latency,
        )
        if rival.seconds <= least:
            return None
        repeated = math.fsum(each.seconds for each in repeated_work(rival.proposal.evaluation))
        computing = timeline.compute_seconds - repeated
        if timeline.seconds - computing <= max(_LOST * timeline.seconds, least):
            return None
        seconds = (1 - _PIPELINE_GAIN) * rival.seconds
        found = self._staging.likely_under(seconds, computing, limit or math.inf)
        return found if found and found.rank(limit or math.inf) < (excess, seconds) else None

    @cached_property
    def _staging(self) -> Staging:
        return Staging(self.graph, self.cluster, self.allowed, self.may_split, self.search_of)

    def _without_stages(self, limit: float | None) -> Trial:
        rewrites, search = self._first
        if limit is None or not self._needs_room(limit):
            return Trial(rewrites, *self.layouts(search, limit))
        roomy = self._roomy
        if roomy.peak <= limit:  # on a finer mesh
            return roomy
        found = []
        if self._trials.first.peak <= limit:
            found.append(Trial(rewrites, *self.layouts(roomy.search, limit)))
            if found[0].rank(limit) <= (0, (1 + LEAST_GAIN) * roomy.seconds):
                return found[0]
        best = Approach(self._trials, limit).best()
        if best.peak > limit and best.rewrites != rewrites:  # what is left to save is in layouts
            best = Trial(best.rewrites, *self.layouts(best.search, limit))
        is_dear = best.seconds > (1 + _DEAR) * roomy.seconds and self._trials.first.peak < 2 * limit
        if not found and (is_dear or best.peak > limit):  # layouts alone may still do better
            found.append(Trial(rewrites, *self.layouts(search, limit)))
        return min([*found, best], key=lambda trial: trial.rank(limit))

    def least_limit(self, leanest: Trial) -> float:
        """A limit that `run` does meet, as near the leanest plan as was found."""
        limit = leanest.peak * 1.01
        while (peak := self.run(limit).peak) > limit:
            limit = max(peak, limit * 1.05)
        return limit

    @cached_property
    def _first(self) -> tuple[Rewrites, Search]:
        """The graph as it is if memory is no object. A scan's values may be faster to recompute
        than to stack. Within a block, XLA sees to that."""
        graph, backend = self.graph, self.cluster.backend
        gaps = scan_gaps(graph) if self.allowed.remat else []
        curve, rewrites = Curve(gaps, blind_costs(self.cluster)), Rewrites()
        least = max(_LEAST_BYTES, _LEAST_SHARE * curve.plain.kept)
        if curve.plain.kept > least and curve.plain.kept - curve.fastest.kept > least:
            rewrites = Rewrites(curve.fastest.steps)
            graph = recomputing(graph, gaps, rewrites.recompute)
        if (count := self.allowed.microbatches or 1) > 1:
            if not (batch := Batch.of(Finder(self.graph, backend))):
                raise ShardingError(
                    f"microbatches={count} is not possible: the function has no batch to cut. "
                    "Leave it to sp.AUTO."
                )
            loops = batch.loops(Finder(graph, backend), count, is_forced=True)
            rewrites, graph = rewrites._replace(batch=loops), in_pieces(graph, loops, backend)
        return rewrites, self.search_of(graph, self.cluster.sizes)

    @cached_property
    def _roomy(self) -> Trial:
        """The first graph's plan under no limit."""
        rewrites, search = self._first
        return Trial(rewrites, *self.layouts(search, None))

    @cached_property
    def _trials(self) -> Trials:
        """They start from layouts that pay for memory what it would cost to recompute."""
        rewrites, search, roomy = self._roomy
        gaps = gaps_of(self.graph) if self.allowed.remat else []
        price = Trials(self.graph, gaps, self.allowed, self._roomy).curve.price
        search = search.at_price(max(price, roomy.price), roomy.state)
        return Trials(self.graph, gaps, self.allowed, Trial(rewrites, search, search.run(None)))
