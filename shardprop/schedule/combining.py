"""When collectives launch: small ones together on CPUs, and large ones in time elsewhere."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from shardprop.hardware.cluster import Cluster
from shardprop.rules.vocabulary import can_be_partial
from shardprop.schedule.build import Program, ShardedValue, Task
from shardprop.schedule.deadlines import pace

_KINDS = "all_reduce", "all_gather", "reduce_scatter"
_SMALL = 4  # launches: a collective that takes less time than so many is worth two more copies
_MOST_MEMBERS, _MOST_BYTES = 64, 1 << 22


def order(program: Program, cluster: Cluster) -> None:
    """Arrange a program's collectives for XLA's back end. Only on accelerators does that merge
    small ones by itself, and only there does it move large ones to hide their time."""
    if not cluster.backend.combines_collectives:
        _batch(program, cluster)
    if cluster.backend.delays_reductions:
        pace(program)


def _batch(program: Program, cluster: Cluster) -> None:
    """Launch as one the small collectives that do not depend on each other."""
    needs = _dependencies(program.tasks)
    depth: dict[Task, int] = {}  # the most small collectives on any path to a task's end
    open_batches: dict[Hashable, list[Task]] = {}
    batch_of: dict[Task, list[Task]] = {}
    for task in program.tasks:
        for body in task.bodies:
            _batch(body, cluster)
        depth[task] = max([depth[other] for other in needs[task]], default=0)
        if task.step and _is_small(task, cluster):
            depth[task] += 1
            operand = task.inputs[0]
            exact = operand.read and task.step.adds
            key = depth[task], task.step.kind, task.step.axes, operand.dtype, exact
            members = open_batches.setdefault(key, [])
            if len(members) == _MOST_MEMBERS or sum(map(_bytes, members)) > _MOST_BYTES:
                open_batches[key] = []
            batch_of[task] = open_batches[key]
            batch_of[task].append(task)
    if any(len(batch) > 1 for batch in batch_of.values()):
        program.tasks = _ordered(program.tasks, needs, batch_of)


def _bytes(task: Task) -> int:
    return max(task.inputs[0].bytes, task.outputs[0].bytes)


def _is_small(task: Task, cluster: Cluster) -> bool:
    step, value = task.step, task.inputs[0].value
    if not step or step.kind not in _KINDS or not can_be_partial(value.dtype):
        return False
    (send,) = step.sends(value.shape, task.inputs[0].itemsize, cluster.sizes)
    latency, _ = cluster.rates(send.kind, send.axes)
    return cluster.seconds(send) < _SMALL * latency and _bytes(task) < _MOST_BYTES


def _dependencies(tasks: Sequence[Task]) -> dict[Task, list[Task]]:
    makers: dict[ShardedValue, Task] = {}
    needs: dict[Task, list[Task]] = {}
    latest_effect: list[Task] = []
    for task in tasks:
        needs[task] = [makers[copy] for copy in task.inputs if copy in makers]
        if task.op.has_effects and not task.step:
            needs[task] += latest_effect
            latest_effect = [task]
        makers |= dict.fromkeys(task.outputs, task)
    return needs


def _ordered(
    tasks: Sequence[Task], needs: dict[Task, list[Task]], batch_of: dict[Task, list[Task]]
) -> list[Task]:
    """The old order, but with each batch, and all that it needs, where its first member was."""
    done: dict[Task, None] = {}
    position = {task: index for index, task in enumerate(tasks)}
    for first in tasks:
        pending = [first]
        while pending:
            members = batch_of.get(pending[-1], pending[-1:])
            if missing := [each for task in members for each in needs[task] if each not in done]:
                pending += sorted(missing, key=position.__getitem__, reverse=True)
                continue
            pending.pop()
            done |= dict.fromkeys(members)
            for task in members[1:]:
                task.batched = True
    return list(done)
