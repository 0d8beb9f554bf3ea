"""Deadlines for reduce-scatters, on accelerators.

Left free, XLA puts them off and merges them into one at the program's end. It then holds every
layer's whole gradient, or the logits all through a loop.
"""

from __future__ import annotations

from collections.abc import Sequence

from shardprop.schedule.build import Program, ShardedValue, Task

_IN_FLIGHT = 1 << 28  # bytes of operands that may wait, so that small ones are merged
_LARGE = 1 << 20


def pace(program: Program) -> None:
    for task in program.tasks:
        for body in task.bodies:
            pace(body)
    if sum(task.inputs[0].bytes for task in program.tasks if _scatters(task)) > _IN_FLIGHT:
        _finish_between_products(program)
    _finish_before_loops(program)


def _scatters(task: Task) -> bool:
    return bool(task.step and task.step.kind == "reduce_scatter")


def _is_product(task: Task) -> bool:
    return bool(task.strategy and task.strategy.space.rule.flops and not task.outside)


def _outlook(tasks: Sequence[Task]) -> tuple[set[Task], dict[Task, int]]:
    """The products that lead the longest chain of those left, so that XLA cannot put them off;
    and for each task, the position of the first that needs it and must not be moved."""
    ahead: dict[ShardedValue, tuple[int, int]] = {}
    critical, needed, longest, outside = set(), {}, 0, len(tasks)
    for index in reversed(range(len(tasks))):
        task = tasks[index]
        after = [ahead[copy] for copy in task.outputs if copy in ahead]
        chain = max([length for length, _ in after], default=0) + _is_product(task)
        needed[task] = min([first for _, first in after] + [outside])
        if _is_product(task) or task.bodies or task.outside or task.op.has_effects:
            needed[task], outside = index, index if task.outside else outside
        if _is_product(task) and chain > longest:
            critical.add(task)
            longest = chain
        for copy in task.inputs:
            length, first = ahead.get(copy, (0, len(tasks)))
            ahead[copy] = max(length, chain), min(first, needed[task])
    return critical, needed


def _finish_between_products(program: Program) -> None:
    """Each is listed at its deadline, so that the memory model holds its operand until then.
    Its readers go after that, because XLA drops a wait whose result nothing reads."""
    critical, needed = _outlook(program.tasks)
    places: dict[Task, float] = {task: index for index, task in enumerate(program.tasks)}
    ripe: list[Task] = []
    fresh: list[Task] = []
    ready: dict[ShardedValue, float] = {}
    for index, task in enumerate(program.tasks):
        if _scatters(task):
            fresh.append(task)
        elif task in critical:
            ripe = [each for each in ripe if needed[each] > index]
            if sum(each.inputs[0].bytes for each in ripe) > _IN_FLIGHT:
                task.after = [each.outputs[0] for each in ripe]
                places |= dict.fromkeys(ripe, index - 0.5)
                ready |= dict.fromkeys(task.after, index + 0.5)
                ripe = []
            ripe, fresh = ripe + fresh, []
    for task in program.tasks:
        if waits := [ready[copy] for copy in task.inputs if copy in ready]:
            places[task] = max(places[task], *waits)
            ready |= {copy: max(places[task], ready.get(copy, 0)) for copy in task.outputs}
    made = {copy: places[task] for task in program.tasks for copy in task.outputs}
    for task in critical:  # one that reads another of its own deadline has just moved past it
        task.after = [copy for copy in task.after if made[copy] < places[task]]
    program.tasks.sort(key=places.__getitem__)


def _finish_before_loops(program: Program) -> None:
    """Make each loop wait for the reductions that precede it."""
    last_read = {copy: index for index, task in enumerate(program.tasks) for copy in task.inputs}
    last_read |= dict.fromkeys(program.results, len(program.tasks))
    summed: list[ShardedValue] = []
    small: list[ShardedValue] = []
    for index, task in enumerate(program.tasks):
        if task.outside:
            summed, small = [], []
        elif task.op.name == "scan" and task.bodies and task.inputs:
            task.after = summed + [copy for copy in small if last_read.get(copy, 0) > index]
            summed, small = [], []
        elif _scatters(task):
            summed += task.outputs
        else:
            small += [copy for copy in task.outputs if 0 < copy.bytes < _LARGE]
