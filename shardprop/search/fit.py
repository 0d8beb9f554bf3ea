"""The search's outer loop: the solver proposes, `evaluate` judges, and prices on memory rise until
a proposal fits."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from shardprop.cost.evaluate import Evaluation, evaluate
from shardprop.ir.graph import Graph, Op, Use
from shardprop.resharding.resharder import USUAL_SHARES, Resharder
from shardprop.search import exposed, hiding
from shardprop.search.candidates import CostTables
from shardprop.search.descent import Descent
from shardprop.search.formulate import formulate
from shardprop.search.known import Known
from shardprop.search.launches import corrected_shares
from shardprop.search.penalty import BytePrices, memory_penalty, penalty_seconds
from shardprop.search.prices import FREE, MemoryPrices, raised, repeated_reshards
from shardprop.search.problem import Problem, State
from shardprop.search.unroll import unrolled_scans
from shardprop.sharding.layout import Sizes
from shardprop.strategies.decisions import Decisions
from shardprop.strategies.propagate import propagate
from shardprop.strategies.strategy import Strategy, StrategySpace
from shardprop.strategies.table import StrategyTable, strategy_table
from shardprop.sums.count import is_maskable, partial_operands

# With no explicit limit, the peak that is allowed, over the propagated plan's. It is the margin
# within which a user who comes from `jax.jit` should not be surprised, and 256 KiB for tiny
# programs.
_SPARE = 1.2
_SPARE_BYTES = 1 << 18
_SPARE_SHARE = 0.001  # or so much of a device's memory, which nobody would trade time for
# The first prices make the whole peak cost this share of the step, and each rise is so many times
# the last. The ninth then outweighs the step a thousandfold, and the fourth about equals it, which
# is as far as a limit that nobody asked for is worth pursuing.
_FIRST_PRICE = 0.02
_GROWTH = 4.0
_MOST_RISES = 9
_MOST_SOFT_RISES = 4
# These bound planning time: each try is one `evaluate`. Three halvings find a price to within 1.4x.
_HALVINGS = 3
_MOST_FILLS = 10
_MOST_CORRECTIONS = 1
# Of the step. Where trips are guessed, a smaller gain could as well be a loss. Itself a guess.
_SURE_GAIN = 0.2
# Of the step: overlap that gains less is not worth its barriers, nor the longer compilation.
_LEAST_GAIN = 0.002
# Between two prices for hidden collectives, twice the peak must gain 2 ** _THRIFT, or 1.4%. That is
# about how well the timeline knows what is hidden.
_THRIFT = 0.02
_INTERIOR_GAIN = 0.1  # what a stencil's edges cost in kernels of their own is only a guess


@dataclass(frozen=True)
class Proposal:
    """`state` was found under `prices`. `penalty` gives the memory penalty of any decisions."""

    state: State
    prices: MemoryPrices
    evaluation: Evaluation
    penalty: Callable[[Decisions], float]

    @cached_property
    def score(self) -> float:
        """What plans are compared by."""
        return self.evaluation.seconds + self.penalty(self.evaluation.decisions)

    @property
    def peak(self) -> int:
        return self.evaluation.peak

    @property
    def price(self) -> float:
        """What a byte is worth where memory is short. To recompute every product takes about a
        quarter of a step, and saves most of the peak."""
        return self.evaluation.seconds / 4 / max(self.peak, 1)


def _better(one: Proposal, other: Proposal) -> Proposal:
    return other if other.score < one.score else one


@dataclass(repr=False)
class Search:
    """Unless asked to `spend` spare memory, it tries to stay near the peak of the plan that
    propagation gives, which is much like `jax.jit`'s. `tick` is called before each solve.

    Attributes:
        finer: see `strategy_table`.
        start: a state in place of a first sweep.
        price: of a byte that is held throughout, where memory is short and has other uses.
        known, costs: the strategies and the tables of a search on a graph like this one.
    """

    graph: Graph
    resharder: Resharder
    donated: Collection[int]
    spend: bool
    tick: Callable[[], None]
    prefetch: int  # see `Decisions`
    finer: bool
    start: State | None = None
    price: float = 0.0
    known: Known | None = None
    costs: CostTables | None = None
    _spaces: dict[Sizes, dict[object, StrategySpace]] = field(default_factory=dict)

    @cached_property
    def table(self) -> StrategyTable:
        sizes, backend = self.resharder.sizes, self.resharder.cluster.backend
        return strategy_table(
            self.graph, sizes, backend, self.finer, self._spaces.setdefault(sizes, {})
        )

    def at_price(self, price: float, start: State) -> Search:
        """The same search, but with a price on memory, of which none is spare."""
        priced = replace(self, price=price, spend=False, start=start)
        priced.problem, priced._hidden = replace(self.problem), self._hidden
        return priced

    def of(self, graph: Graph, known: Known) -> Search:
        """The same search on a rewritten graph."""
        other = replace(self, graph=graph, known=known, costs=self.problem.costs, start=None)
        other.problem.hidden_share = self.problem.hidden_share
        other.start = other.problem.propagated
        return other

    def from_known(self) -> Proposal:
        """A quick plan: the known strategies, after one pass over them."""
        self.charge(FREE)
        state = self.descent.mend(self.problem.propagated)
        if self.problem.cost(state) == math.inf:  # it puts a sum off, which is not safe here
            state = self.descent.from_sketch(self.problem.unsharded)
        best = self.judge(state, FREE)
        return replace(best, evaluation=self._with_remedies(best.evaluation, math.inf))

    @property
    def usual(self) -> Proposal:
        """The best plan before any limit."""
        return self._usual[0]

    def on(self, sizes: Sizes) -> Search:
        """The same search on a finer mesh."""
        problem = self.problem.on(sizes)
        finer = replace(self, resharder=problem.costs.resharder, start=None)
        finer.problem, finer._hidden, finer._penalty = problem, self._hidden, self._penalty
        return finer

    def run(self, limit: float | None) -> Proposal:
        """The fastest plan that was found under `limit`, or else the leanest."""
        usual, prices = self._usual
        limit = math.inf if limit is None else limit
        best, _ = self._fit(usual, prices, limit, _MOST_RISES)
        if self.prefetch and best.peak > limit:
            with self._without_prefetch():
                best, _ = self._fit(self.judge(usual.state, prices), prices, limit, _MOST_RISES)
        best = self._plainest([best] if best is usual else [best, usual], limit)
        return replace(best, evaluation=self._with_remedies(best.evaluation, limit))

    def _with_remedies(self, best: Evaluation, limit: float) -> Evaluation:
        """Keep each remedy for exposed collectives that pays."""
        if not self.resharder.cluster.backend.overlaps or best.peak > limit:
            return best
        chunks = partial(exposed.with_chunks, self.graph, self._hidden)
        for remedy, gain in (exposed.with_interior_first, _INTERIOR_GAIN), (chunks, _LEAST_GAIN):
            decisions = remedy(best.decisions, best.timeline)
            if decisions is not best.decisions:
                tried = self._evaluate(decisions)
                if tried.peak <= limit and tried.seconds < (1 - gain) * best.seconds:
                    best = tried
        return best

    def _plainest(self, proposals: Sequence[Proposal], limit: float) -> Proposal:
        """The first, unless one of them fits without prefetching and is then as fast."""
        best = proposals[0]
        for each in proposals if best.evaluation.decisions.prefetch else ():
            decisions = replace(each.evaluation.decisions, prefetch=0)
            plain = replace(each, evaluation=self._evaluate(decisions))
            if plain.peak <= limit and plain.score <= (1 + _LEAST_GAIN) * best.score:
                best = plain
        return best

    @contextlib.contextmanager
    def _without_prefetch(self) -> Iterator[None]:
        saved, self.prefetch = self.prefetch, 0
        yield
        self.prefetch = saved

    def _evaluate(self, decisions: Decisions) -> Evaluation:
        return evaluate(self.graph, decisions, self.resharder, self.donated)

    @cached_property
    def problem(self) -> Problem:
        given = self.graph, self.table, self.resharder, self._propagated, self._hidden
        return formulate(*given, self.costs)

    @cached_property
    def fastest(self) -> Proposal:
        """The best plan if memory has no price but the penalty."""
        self.charge(FREE)
        if self.problem.costs.shares is not USUAL_SHARES:  # those were found on a coarser mesh
            self.problem.costs.assume(USUAL_SHARES)
        self.problem.hidden_share, *others = hiding.SHARES
        sketch = self.start or self.descent.sketch()
        # With no budget to solve again, the thorough solves must get the likeliest price.
        one_try = self._hidden and self.descent.is_tight
        if one_try and hiding.is_saturated(self.judge(sketch, FREE).evaluation.timeline):
            self.problem.hidden_share, *others = reversed(hiding.SHARES)
        best = self.judge(self.descent.from_sketch(sketch), FREE)
        return self._with_true_shares(self._with_true_hiding(best, others))

    def _with_true_hiding(self, best: Proposal, shares: Sequence[float]) -> Proposal:
        """Try other prices for hidden collectives: higher ones only for as long as they show."""
        latest, chosen = best, self.problem.hidden_share
        for share in shares:
            is_higher = share > self.problem.hidden_share
            if is_higher and not hiding.shows(self._hidden, latest.evaluation.timeline):
                break
            self.problem.hidden_share = share
            latest = self._refined(latest)
            if self.spend and latest.peak > 2 * best.peak and latest.score > best.score:
                # It keeps whole stacks gathered, to no gain. There may be another way to send less.
                cluster = self.resharder.cluster
                self.problem.charge(memory_penalty(self.graph, cluster, False, best.price))
                latest = self._refined(best)
                self.charge(FREE)
                if latest.score > (1 - _LEAST_GAIN) * best.score:
                    break
            if latest.score * latest.peak**_THRIFT <= best.score * best.peak**_THRIFT:
                best, chosen = latest, share
        self.problem.hidden_share = chosen
        return best

    def _refined(self, start: Proposal) -> Proposal:
        state = self.descent.refine([start.state, self.problem.propagated], passes=2)
        return start if state == start.state else self.judge(state, FREE)

    def _with_true_shares(self, best: Proposal) -> Proposal:
        """Solve again if the collectives share fewer launches than the tables assumed."""
        costs = self.problem.costs
        for solves in range(_MOST_CORRECTIONS + 1):
            shares = corrected_shares(
                costs.shares, best.evaluation.timeline, self.resharder.cluster
            )
            if shares is None:
                break
            assumed = self.problem.cost(best.state)
            costs.assume(shares)
            # A plan that is cheaper than the solver thought has only gained on the others.
            if solves == _MOST_CORRECTIONS or self.problem.cost(best.state) < assumed:
                break
            state = self.descent.refine([best.state], passes=1)
            if state != best.state:
                best = _better(best, self.judge(state, FREE))
        return best

    @cached_property
    def _usual(self) -> tuple[Proposal, MemoryPrices]:
        """The best plan before any limit, and the prices that led to it."""
        memory = self.resharder.cluster.hardware.memory_bytes or 0
        spare = max(_SPARE_BYTES, _SPARE_SHARE * memory)
        best = self._baseline if self._is_a_gamble(self.fastest) else self.fastest
        if self.spend or self.price or best.peak <= spare:
            return best, FREE
        usual = _SPARE * self._baseline.peak + spare
        leaner, prices = self._fit(best, FREE, usual, _MOST_SOFT_RISES)
        return (leaner, prices) if leaner.peak <= usual else (best, FREE)

    def _is_a_gamble(self, proposal: Proposal) -> bool:
        """Whether it sends more than propagation does, for a small gain that rests on a guess of
        a loop's length. Say it gathers a value so that an inner loop needs no collective: that
        only loses if the loop seldom runs."""
        if all(block.trips is not None for block in self.graph.body.blocks()):
            return False
        ours, theirs = proposal.evaluation, self._baseline.evaluation
        return (
            self._baseline_fits(math.inf)
            and ours.timeline.wire_bytes > theirs.timeline.wire_bytes
            and proposal.score > (1 - _SURE_GAIN) * self._baseline.score
        )

    @cached_property
    def _baseline(self) -> Proposal:
        return self.judge(self.problem.propagated, FREE)

    @cached_property
    def _propagated(self) -> dict[Op, Strategy]:
        allowed = partial(_reduces_at_once, self.graph)
        if self.known:
            return self.known.carried(self.graph, self.table, allowed)
        return propagate(self.graph, self.table, {}, allowed, by_size=True)

    @cached_property
    def _hidden(self) -> set[Use]:
        overlaps = self.resharder.cluster.backend.overlaps
        return hiding.hidden_uses(self.graph, self.table) if overlaps else set()

    @cached_property
    def descent(self) -> Descent:
        return Descent(self.problem, self.resharder.sizes.sharding_axes, self.tick)

    @cached_property
    def _penalty(self) -> BytePrices:
        return memory_penalty(self.graph, self.resharder.cluster, self.spend, self.price)

    def charge(self, prices: MemoryPrices) -> None:
        self.problem.charge(self._penalty, prices.of_tensors)

    def judge(self, state: State, prices: MemoryPrices) -> Proposal:
        """Make the decisions that follow from the solver's, and evaluate them."""
        graph, solved = self.graph, Decisions(self.problem.strategies(state))
        shares = dict.fromkeys(self._hidden, self.problem.hidden_share) if self.price else {}
        held = prices.and_throughout(self.price, graph)
        repeated = repeated_reshards(held, graph, solved, self.resharder, shares)
        unroll = unrolled_scans(graph, solved)
        decisions = Decisions(solved.strategies, repeated, unroll, self.prefetch)
        penalty = partial(penalty_seconds, graph, self._penalty)
        return Proposal(state, prices, self._evaluate(decisions), penalty)

    def _fit(
        self, start: Proposal, prices: MemoryPrices, limit: float, rises: int
    ) -> tuple[Proposal, MemoryPrices]:
        if start.peak <= limit:
            return start, prices
        over = leanest = start
        rise = _FIRST_PRICE * start.score / start.peak
        paid = 0.0  # for a byte that is held at every moment over the limit
        for _ in range(rises):
            prices = raised(prices, self.graph, over.evaluation.memory, limit, rise)
            paid += rise
            self.charge(prices)
            state = self.descent.from_states([over.state, start.state], passes=1)
            proposal = self.judge(state, prices)
            if proposal.peak <= limit:
                best = self._relax(proposal, over, prices, limit)
                if self._baseline_fits(limit):
                    best = _better(best, self._baseline)
                return best, prices
            leanest = min(leanest, proposal, key=lambda each: each.peak)
            over = proposal
            rise *= _GROWTH
        # Prices see only the moments of the plans that were tried, and can miss a leaner one.
        baseline = self._baseline
        worth = paid * (start.peak - baseline.peak)
        if self._baseline_fits(limit) and baseline.score - start.score <= worth:
            return baseline, prices
        return leanest, prices

    def _baseline_fits(self, limit: float) -> bool:
        return self._baseline.peak <= limit and self.problem.cost(self._baseline.state) < math.inf

    def _relax(
        self, fitting: Proposal, over: Proposal, prices: MemoryPrices, limit: float
    ) -> Proposal:
        """The last rise may have overshot: bisect for lower prices that still fit."""
        best, low, high = fitting, 1 / _GROWTH**2, 1.0
        for _ in range(_HALVINGS):
            middle = (low * high) ** 0.5
            lower = prices.scaled(middle)
            self.charge(lower)
            state, _ = self.problem.solve(self.problem.among([fitting.state, over.state]))
            proposal = self.judge(state, lower)
            if proposal.peak <= limit:
                fitting, high = proposal, middle
                best = _better(best, proposal)
            else:
                over, low = proposal, middle
        return _better(best, self._fill(fitting, over, prices.scaled(high), limit))

    def _fill(
        self, fitting: Proposal, over: Proposal, prices: MemoryPrices, limit: float
    ) -> Proposal:
        """At one price, all savings of equal worth are taken or none. Take as many as fit."""

        def tried(state: State, prices: MemoryPrices) -> Proposal:
            proposal = self.judge(state, prices)
            return _better(fitting, proposal) if proposal.peak <= limit else fitting

        self.charge(FREE)
        seen = set()
        for richer in self.fastest, over:
            for change in self.problem.savings(fitting.state, richer.state)[:_MOST_FILLS]:
                state = [change.get(index, old) for index, old in enumerate(fitting.state)]
                if tuple(state) not in seen:
                    seen.add(tuple(state))
                    fitting = tried(state, prices)
        if fitting.evaluation.decisions.repeated:
            return tried(fitting.state, FREE)
        return fitting


def _reduces_at_once(graph: Graph, op: Op, strategy: Strategy) -> bool:
    """Whether the operation may start a partial sum, but takes none."""
    return all(
        factor.places and all(is_maskable(graph, use) for use in partial_operands(op, factor))
        for factor in strategy.summing
    )
