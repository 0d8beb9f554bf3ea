"""Orders a stretch of instructions so that kernels run while collectives do.

It is a list scheduler with two streams. Instructions keep their order, with two exceptions. The
gather of a weight starts as long before its reader as it takes. And while a collective is not done,
whatever does not need it goes first:

    start #0 all_gather w               start #0 all_gather w
    wait #0                             start #1 reduce_scatter g
    y = x @ w                   ->      dx = dy @ v
    start #1 reduce_scatter g           wait #0
    wait #1                             y = x @ w
    dx = dy @ v                         wait #1

XLA's scheduler has the last word, and aims at the same. This order is the model of it, from which
the time and the memory in flight follow.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence

from shardprop.hardware.cluster import Cluster
from shardprop.schedule.buckets import needed_at
from shardprop.schedule.combining import Needs, dependencies
from shardprop.schedule.list_scheduler import ListScheduler
from shardprop.schedule.program import Instruction, Start, Wait
from shardprop.schedule.slack import early, is_product, kernel_seconds, late

_MARGIN = 1.2  # a gather starts so many times its length ahead. A guess, for the estimates' error.
# Where the links cannot keep up, gathers would run ever further ahead. Each may pass others of at
# most its own size, or of so many bytes.
_PASSED_BYTES = 1 << 28


def overlap(stretch: list[Instruction], cluster: Cluster, prefetch: bool) -> list[Instruction]:
    if not any(isinstance(each, Start) for each in stretch) or not any(map(is_product, stretch)):
        return stretch
    seconds = {each: _seconds(each, cluster) for each in stretch}
    # The clock of the old order counts only the kernels that products wait for. The others, such as
    # an optimizer's, may be put off without holding anything up.
    before = early(stretch)
    idle = late(stretch) | before
    pace = {
        each: 0 if each in idle or isinstance(each, Start) else seconds[each] for each in stretch
    }
    times = list(itertools.accumulate(pace.values(), initial=0.0))
    due, needs = dict(zip(stretch, times)), dependencies(stretch)
    if prefetch:
        needed = needed_at(stretch, times)
        _advance_gathers(stretch, before, needed, seconds, times, needs, due)
        waits = [each for each in stretch if isinstance(each, Wait)]
        spare = [wait.start for wait in waits if wait in before and needed[wait] == times[-1]]
        # One that the very first kernel waits for is as urgent as one that follows a kernel.
        urgent = [wait.start for wait in waits if wait not in idle or not needed[wait]]
        _fit_into_gaps(spare, urgent, times[-1], needs, due)
    return ListScheduler(stretch, needs, due, before, seconds, pace, prefetch).run()


def _seconds(instruction: Instruction, cluster: Cluster) -> float:
    return (
        instruction.seconds
        if isinstance(instruction, Start)
        else kernel_seconds(instruction, cluster)
    )


def _advance_gathers(
    stretch: Sequence[Instruction],
    before: set[Instruction],
    needed: dict[Instruction, float],
    seconds: dict[Instruction, float],
    times: Sequence[float],
    needs: Needs,
    due: dict[Instruction, float],
) -> None:
    """Make each early collective `due` in time, and with it all that it needs."""
    waits = [each for each in stretch if isinstance(each, Wait) and each in before]
    earliest = {}
    for index, wait in enumerate(waits):
        room = max(_bytes(wait), _PASSED_BYTES)
        while index and room > 0:
            index -= 1
            room -= _bytes(waits[index])
        earliest[wait] = due[waits[index]] if room <= 0 else 0.0
    links_needed = float("inf")  # by the next one
    for each in reversed(stretch):
        if isinstance(each, Wait) and each in before:
            start = min(needed[each], links_needed) - _MARGIN * seconds[each.start]
            links_needed = min(due[each], max(start, earliest[each]))
            # Nothing starts in the middle of a kernel, so it goes just before that one.
            kernel = times[bisect.bisect_right(times, links_needed, lo=1) - 1]
            due[each.start] = math.nextafter(kernel, -math.inf)
        elif each in before:
            for other in needs[each]:
                due[other] = min(due[other], due[each])


def _fit_into_gaps(
    spare: Sequence[Start],
    urgent: Sequence[Start],
    end: float,
    needs: Needs,
    due: dict[Instruction, float],
) -> None:
    """Collectives run one at a time, so a long one that nothing here waits for would hold up an
    urgent one behind it. Each goes into the longest gap between those that is left."""
    starts = [0.0, *(due[each] for each in urgent)]
    gaps = [later - start for start, later in zip(starts, [*starts[1:], end])]
    for each in spare if urgent else ():
        index = gaps.index(max(gaps))
        gaps[index] -= each.seconds
        if index:
            needs[each].append(urgent[index - 1])
            due[each] = starts[index] * (1 - 1e-9)


def _bytes(wait: Wait) -> int:
    return sum(x.bytes for x in wait.outputs)
