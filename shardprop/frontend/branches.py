"""How often each branch of a `cond` runs, which weighs what it costs.

Take a snapshot on every hundredth step. If that branch counted as half of the steps, gathering the
state for it would cost as much as keeping the state replicated all through the loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from shardprop.ir.constants import known, known_indices, over_trips
from shardprop.ir.graph import Block, Op, Role, Value
from shardprop.rules.effects import RETURNING

# The share of a branch that calls back to the host, beside one that does not. A guess: a program
# that did so often would be bound by the host, whatever its layouts.
_RARE = 0.01
# That of a branch that is never seen to run, so that its layouts are still sound.
_NEVER = 1e-4
_MOST_TRIPS = 1 << 16  # that are counted
_CALLBACKS = *RETURNING, "debug_callback", "debug_print"


def guess_shares(index: Value, branches: Sequence[Block]) -> None:
    if (taken := known(index)) is not None:
        _count(taken, branches)
        return
    weights = [_RARE if any(op.name in _CALLBACKS for op in b.walk()) else 1.0 for b in branches]
    for branch, weight in zip(branches, weights):
        branch.share = weight / sum(weights)


def count_shares(body: Block, ports: Sequence[Op]) -> None:
    """Correct the guesses for a loop's branches that depend only on which trip it is."""
    conds = [op for op in body.ops if op.name == "cond"]
    if conds and body.trips:
        values = over_trips(body.ops, _counters(body, ports, min(body.trips, _MOST_TRIPS)))
        for cond in conds:
            if cond.inputs[0] in values:
                _count(values[cond.inputs[0]], cond.blocks)


def _count(taken: np.ndarray, branches: Sequence[Block]) -> None:
    taken = np.clip(taken.astype(int), 0, len(branches) - 1)
    for number, branch in enumerate(branches):
        branch.share = max(float((taken == number).mean()), _NEVER)


def _counters(body: Block, ports: Sequence[Op], trips: int) -> Mapping[Value, np.ndarray]:
    counters = {}
    for port in ports:
        inside = next(value for value in port.outputs if value in body.params)
        if inside.shape or inside.opaque:
            continue
        if port.role is Role.SCANNED and (stack := known_indices(port.inputs[0])) is not None:
            counters[inside] = np.broadcast_to(stack, port.inputs[0].shape)[:trips]
        elif port.role is Role.CARRY and (found := start_and_step(port, inside)):
            counters[inside] = (found[0] + found[1] * np.arange(trips)).astype(inside.dtype)
    return counters


def start_and_step(carry: Op, inside: Value) -> tuple[int, int] | None:
    """Of a carry that counts. `inside` is its value in the loop's body."""
    increment = carry.inputs[1].producer and carry.inputs[1].producer.op
    if not increment or increment.name != "add" or increment.inputs[0] is not inside:
        return None
    start, step = known(carry.inputs[0]), known(increment.inputs[1])
    if start is None or step is None or step.dtype.kind not in "iu":
        return None
    return int(start), int(step)
