"""Passes over a built block: dead code, shared broadcasts and trip counts."""

from __future__ import annotations

import dataclasses
from collections import Counter

from shardprop.ir.graph import Block, Op, Use, Value

UNKNOWN_TRIPS = 10  # what planning assumes of a loop whose length is only known when it runs


def tidy(block: Block, trips: float = 1.0) -> None:
    _drop_dead(block)
    _unshare_broadcasts(block)
    for value in block.params:
        value.trips = trips
    for op in block.ops:
        for value in op.outputs:
            value.trips = trips
        for inner in op.blocks:
            # Each branch is as likely as another, so a reshard that only one needs stays inside it.
            share = 1 / len(op.blocks) if op.name == "cond" else 1
            tidy(inner, trips * share * (UNKNOWN_TRIPS if inner.trips is None else inner.trips))


def _drop_dead(block: Block) -> None:
    live, kept = {use.value for use in block.results}, []
    for op in reversed(block.ops):
        used = [value in live for value in op.outputs]
        if not op.has_effects and not any(used):
            continue
        if op.name == "join" and not all(used):
            op.outputs = [value for value in op.outputs if value in live]
            pieces = tuple(each for each, needed in zip(op.params["pieces"], used) if needed)
            op.params = op.params | {"pieces": pieces}
            op.adopt_outputs()
        live.update(op.inputs)
        kept.append(op)
    block.ops = kept[::-1]


def _unshare_broadcasts(block: Block) -> None:
    """Each user makes its own broadcast, which is free, in the layout that it wants."""
    users = Counter(value for op in block.ops for value in op.inputs)
    users.update(use.value for use in block.results)
    ops: list[Op] = []

    def serve(use: Use) -> Value:
        value = use.value
        maker = value.producer and value.producer.op
        if maker and users[value] > 1 and _expands(maker):
            users[value] -= 1
            twin = dataclasses.replace(maker, inputs=list(maker.inputs), outputs=[value.like()])
            ops.append(twin.adopt_outputs())
            use.op.inputs[use.index] = twin.outputs[0]
        return use.value

    for op in block.ops:
        if any(users[value] > 1 for value in op.inputs):
            op.inputs = [serve(use) for use in op.operands()]
        ops.append(op)
    for use in block.results:
        serve(use)
    block.ops = ops


def _expands(op: Op) -> bool:
    grows = op.name == "broadcast_in_dim" and op.outputs[0].size > op.inputs[0].size
    return grows or op.name == "iota"
