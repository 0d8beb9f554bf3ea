"""Which trials to make, to come to the fastest one under a limit.

The curve of recomputation tells what a trial would take once it was brought to the limit, so each
way of cutting needs only one. For Llama 8B on 8 devices, in 47 GiB:

    trial                           peak    time    at the limit
    recomputing alone               46      1.98    1.98
    and the loss in 4 pieces        31      1.98    1.88
    and 2 micro-batches             44      1.77    1.77

Only the best is then brought there, with a few more trials.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from shardprop.economy.trials import Cuts, Trial, Trials, maker_of
from shardprop.remat.curve import Choice

LEAST_GAIN = 0.004  # of the step: for less, a graph stays as simple as it is
_LARGE = 1 / 16  # of the limit: a value that takes more may be cut. Each further try is a quarter.
_MOST_TRIALS = 14  # a bound on planning time
_LAST_STEPS = 5  # of those, kept for bringing the best one to the limit
_AIM = 0.995  # of the limit, so that a step which falls a little short still fits


class _Point(NamedTuple):
    """A trial, and what it was made from."""

    cuts: Cuts
    choice: Choice
    trial: Trial

    @property
    def kept(self) -> float:
        """The bytes that wait at once."""
        return self.choice.kept / self.cuts.microbatches


class Approach:
    def __init__(self, trials: Trials, limit: float) -> None:
        self.trials, self.curve, self.limit = trials, trials.curve, limit
        first, given = trials.first, Cuts(trials.allowed.microbatches or 1)
        self._start = _Point(given, self.curve.priced(first.rewrites.recompute), first)
        self._points = [self._start]
        # Recomputed values take memory too. This is the choice past which the peak only rose.
        self._floor: Choice | None = None
        self._may_group = False  # it costs a whole forward scan, so it comes last

    def best(self) -> Trial:
        """The fastest that fits, or else the leanest."""
        best = self._step(self._start)
        tried = {best.cuts}
        while len(self._points) <= _MOST_TRIALS:
            finer = [each for each in self._finer(best) if each not in tried]
            if finer and len(self._points) <= _MOST_TRIALS - _LAST_STEPS:
                tried.update(finer)
                for point in [self._point(cuts, self._at_limit(best, cuts)) for cuts in finer]:
                    best = point if self._is_better(point, best) else best
            elif not self._has_arrived(best):
                best = self._step(best)
            elif self._may_group or self._fits:
                break
            else:
                self._may_group = True
        if self._floor and not self._fits:
            # What one loop hands to the next is whole, unless the second recomputes it.
            finest = min(tried, key=lambda cuts: (cuts.largest, -cuts.microbatches))
            self._point(finest, self.curve.within(0, 0, may_group=False))
        return min(
            (point.trial for point in self._points), key=lambda trial: trial.rank(self.limit)
        )

    @property
    def _fits(self) -> bool:
        return any(point.trial.peak <= self.limit for point in self._points)

    def _point(self, cuts: Cuts, choice: Choice) -> _Point:
        self._points.append(_Point(cuts, choice, self.trials.of(choice.steps, cuts)))
        return self._points[-1]

    def _step(self, old: _Point) -> _Point:
        """Toward the limit, with the same cuts."""
        new = self._point(old.cuts, self._at_limit(old, old.cuts))
        if new.kept < old.kept and new.trial.peak >= old.trial.peak:
            self._floor = old.choice
            return old
        return new

    def _at_limit(self, point: _Point, cuts: Cuts) -> Choice:
        """What to recompute under these cuts, if all else takes the memory that it did."""
        room = (_AIM * self.limit - point.trial.peak + point.kept) * cuts.microbatches
        if room >= self._start.choice.kept:
            return self._start.choice
        if self._floor and room < self._floor.kept:
            return self._floor
        return self.curve.within(room, LEAST_GAIN * point.trial.seconds, self._may_group)

    def _has_arrived(self, point: _Point) -> bool:
        choice = self._at_limit(point, point.cuts)
        if any((each.cuts, each.choice) == (point.cuts, choice) for each in self._points):
            return True
        if choice is self._start.choice:  # there is room to add nothing, which is simpler too
            return False
        gain = point.choice.seconds - choice.seconds
        return point.trial.peak <= self.limit and gain < LEAST_GAIN * point.trial.seconds

    def _expected(self, point: _Point) -> tuple[float, float]:
        """The bytes over the limit and the seconds, once it has been brought there."""
        there = point._replace(choice=self._at_limit(point, point.cuts))
        excess = max(point.trial.peak + there.kept - point.kept - self.limit, 0)
        more = there.choice.seconds - point.choice.seconds
        if point.trial.peak <= self.limit:  # it need not change
            more = min(more, 0)
        return excess, point.trial.seconds + more

    def _is_better(self, point: _Point, other: _Point) -> bool:
        (excess, seconds), (old_excess, old_seconds) = self._expected(point), self._expected(other)
        if excess or old_excess:
            return excess < old_excess
        return seconds < (1 - LEAST_GAIN) * old_seconds

    def _finer(self, point: _Point) -> Iterator[Cuts]:
        """Pieces only save memory, and so time only if something dear is recomputed."""
        cuts, memory = point.cuts, point.trial.proposal.evaluation.memory
        excess, seconds = self._expected(point)
        dear = seconds - point.trial.seconds + point.choice.seconds - self.curve.fastest.seconds
        needs_room = excess or (point.choice.steps and dear > 2 * LEAST_GAIN * seconds)
        if not needs_room or self.trials.allowed.microbatches == 1:
            return
        largest = min(_LARGE * self.limit, cuts.largest / 4)
        if any(each.bytes > largest and maker_of(each) for each in memory.at_peak()):
            yield cuts._replace(largest=largest)
        if self.trials.allowed.microbatches is None:
            counts = [count for count in self.trials.batch_counts if count > cuts.microbatches]
            # Where it is far over the limit, doubling would take many trials.
            times = (point.trial.peak - memory.passed) / max(self.limit - memory.passed, 1)
            enough = [count for count in counts if not excess or count >= times * cuts.microbatches]
            for count in enough[:1] or counts[-1:]:
                yield cuts._replace(microbatches=count)
