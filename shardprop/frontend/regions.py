"""Rewrites that turn loops, branches and barriers into regions with a port for each value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from shardprop import compat
from shardprop.frontend.branches import count_shares, guess_shares, start_and_step
from shardprop.frontend.builder import Builder, Rewrite, is_empty
from shardprop.ir.constants import known
from shardprop.ir.graph import Block, Op, Role, Use, Value, port

VIEWS = "transpose", "reshape", "squeeze", "broadcast_in_dim"


def add_region(
    builder: Builder,
    name: str,
    fed: Sequence[Op],
    yielding: Sequence[Op],
    blocks: Sequence[Block] = (),
    **params: Any,
) -> list[Value]:
    """Add a region. `fed` ports take its inputs first; `yielding` ones give its outputs last."""
    outputs = [each.outputs[-1] for each in yielding]
    op = Op(name, [each.inputs[0] for each in fed], outputs, params, builder.origin)
    op.ports, op.blocks = list(dict.fromkeys([*fed, *yielding])), blocks
    op.feeds = [Use(each, 0) for each in fed]
    inner = [each for block in blocks for each in block.ops]
    op.has_effects = any(each.has_effects for each in inner)
    op.outside = any(each.outside for each in inner) or any(v.opaque for v in op.inputs)
    if op.ports:
        builder.block.ops.append(op)
    return outputs


def add_results(block: Block, ports: Sequence[Op], values: Sequence[Value]) -> None:
    for each, value in zip(ports, values, strict=True):
        block.results.append(Use(each, len(each.inputs)))
        each.inputs.append(value)
        each.adopt_outputs()


def _entries(builder: Builder, values: Sequence[Value], role: Role, copies: int = 1) -> list[Op]:
    return [port([v], [v.like() for _ in range(copies)], builder.origin, role) for v in values]


def _hoist(builder: Builder, blocks: Sequence[Block], consts: Sequence[Op]) -> list[Op]:
    """Move out of a loop's last block what is the same on every trip, unless that takes more
    memory. XLA would, collectives and all. Returns the ports that now bring those values in."""
    body, ports = blocks[-1], []
    outer = {each.outputs[-1]: each.inputs[0] for each in consts}
    moved: dict[Value, Op] = {}
    for op in body.ops:
        large = [value for value in op.inputs if value.producer]
        movable = not (op.ports or op.has_effects or op.outside or op.pins)
        if movable and large and all(value in outer or value in moved for value in large):
            sizes = [max(v.bytes for v in side) for side in (large, op.outputs)]
            if sizes[1] <= sizes[0]:
                moved |= dict.fromkeys(op.outputs, op)

    # A view costs nothing inside, and would have to be stored outside.
    body.ops = [
        op for op in body.ops if not op.outputs or op.outputs[0] not in moved or op.name in VIEWS
    ]
    read = [value for op in body.ops for value in op.inputs] + [use.value for use in body.results]
    needed = [v for v in dict.fromkeys(read) if v in moved and moved[v].name not in VIEWS]
    for op in dict.fromkeys(moved.values()):  # those that nothing needs are dropped later
        inputs = [outer.get(value, value) for value in op.inputs]
        twin = op.with_tensors(inputs, [each.like() for each in op.outputs])
        outer.update(zip(op.outputs, builder.add(twin)))
    for value in needed:
        copies = [*(value.like() for _ in blocks[:-1]), value]
        value.folded = ...
        ports.append(port([outer[value]], copies, builder.origin, Role.CONSTANT))
    for index, block in enumerate(blocks):
        block.params[len(consts) : len(consts)] = [each.outputs[index] for each in ports]
    return ports


def barrier(builder: Builder, values: Sequence[Value]) -> list[Value]:
    ports = _entries(builder, values, Role.BARRIER)
    return add_region(builder, "barrier", ports, ports)


def _scan(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value]:
    params, origin = eqn.params, builder.origin
    fixed, carried = compat.scan_counts(params)
    if not params["length"]:
        empty = [var.aval for var in eqn.outvars[carried:]]
        return inputs[fixed : fixed + carried] + builder.call(
            lambda: [jnp.zeros(a.shape, a.dtype) for a in empty]
        )
    consts = _entries(builder, inputs[:fixed], Role.CONSTANT)
    carries = _entries(builder, inputs[fixed : fixed + carried], Role.CARRY, 2)
    slices = [
        port([x], [x.like(x.shape[1:])], origin, Role.SCANNED) for x in inputs[fixed + carried :]
    ]
    stacks = [port([], [Value(var.aval)], origin, Role.STACKED) for var in eqn.outvars[carried:]]
    body = builder.nested([each.outputs[0] for each in consts + carries + slices])
    layers = _unless_empty(builder, body.block.params)
    add_results(body.block, carries + stacks, body.inline(params["jaxpr"], layers))
    body.block.trips = params["length"]
    count_shares(body.block, carries + slices)
    consts += _hoist(builder, [body.block], consts)
    fed = consts + carries + slices
    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    counts = {"consts": len(consts), "carries": carried}
    outputs = add_region(builder, "scan", fed, carries + stacks, [body.block], **counts, **options)
    return _unless_empty(builder, outputs)


def _unless_empty(builder: Builder, values: Sequence[Value]) -> list[Value]:
    """An empty array becomes a constant, so that its port is dropped. It would keep a scan from
    being rotated, and cuDNN's attention has one among its residuals."""
    return [builder.empty(value.aval) if is_empty(value.aval) else value for value in values]


def _while(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value]:
    params = eqn.params
    tests, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    consts = _entries(builder, inputs[:fixed], Role.CONSTANT, 2)
    carries = _entries(builder, inputs[fixed:], Role.CARRY, 3)
    test, body = (builder.nested([p.outputs[i] for p in consts + carries]) for i in (0, 1))

    def predicate(inside: Builder) -> Value:
        values = inside.block.params
        return inside.inline(params["cond_jaxpr"], values[:tests] + values[fixed:])[0]

    going, decision = predicate(test), port([], [], builder.origin, Role.PREDICATE)
    add_results(test.block, [decision], [going])
    updated = body.inline(params["body_jaxpr"], body.block.params[tests:])
    if going.shape:  # a vmapped loop: those that have finished keep their state
        active = predicate(body)
        pairs = zip(updated, body.block.params[fixed:])
        updated = [body.call(_select_rows, active, new, old)[0] for new, old in pairs]
    add_results(body.block, carries, updated)
    consts += _hoist(builder, [test.block, body.block], consts)
    test.block.trips = body.block.trips = _counted_trips(going)
    count_shares(body.block, carries)
    outputs = add_region(
        builder, "while", consts + carries, carries, [test.block, body.block], consts=len(consts)
    )
    builder.block.ops[-1].ports = [*consts, *carries, decision]
    return outputs


def _select_rows(active: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(active, new.shape, range(active.ndim)), new, old)


def _counted_trips(going: Value) -> int | None:
    """The trips of `while i < limit: i += step`, which XLA counts too."""
    test = going.producer and going.producer.op
    if going.shape or not test or test.name != "lt" or not test.inputs[0].producer:
        return None
    carry = test.inputs[0].producer.op
    counts = carry.role is Role.CARRY and start_and_step(carry, carry.outputs[1])
    limit = known(test.inputs[1])
    if not counts or limit is None or counts[1] <= 0:
        return None
    return len(range(counts[0], int(limit), counts[1]))


def _cond(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value]:
    branches, (index, *operands) = eqn.params["branches"], inputs
    if platforms := eqn.params.get("branches_platforms"):
        return builder.inline(branches[_platform_index(builder, platforms)], operands)
    fed = _entries(builder, operands, Role.CONSTANT, len(branches))
    results = [port([], [Value(var.aval)], builder.origin, Role.BRANCH) for var in eqn.outvars]
    blocks = []
    for number, branch in enumerate(branches):
        inside = builder.nested([each.outputs[number] for each in fed])
        add_results(inside.block, results, inside.inline(branch, inside.block.params))
        blocks.append(inside.block)
    guess_shares(index, blocks)
    chooser = port([index], [], builder.origin, Role.PREDICATE)
    return add_region(builder, "cond", [chooser, *fed], results, blocks)


def _platform_index(builder: Builder, platforms: Sequence[Sequence[str] | None]) -> int:
    backend = builder.context.backend
    ours = {backend.platform, *backend.aliases}
    return next(i for i, names in enumerate(platforms) if names is None or ours & set(names))


REWRITES: dict[str, Rewrite] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "optimization_barrier": lambda builder, eqn, inputs: barrier(builder, inputs),
    "platform_index": lambda builder, eqn, inputs: [
        builder.constant(_platform_index(builder, eqn.params["platforms"]), np.int32)
    ],
}
