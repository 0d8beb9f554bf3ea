"""The user's own `shard_map`, as a region whose operations are planned like any others.

Its body works on blocks: `x[64, 8]` under `P("a")`, with `a` = 4, is a value of `[16, 8]` inside.
Nothing there may claim `a`, so the planner never reshards over it, and the body's collectives run
as written. The other axes stay the planner's:

    outside         port        inside
    [64@a@b, 8]     enter       [16@b, 8]

A plan is lowered with all axes manual, where both sides of such a port are the same shard.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from shardprop.frontend.builder import Builder, Rewrite
from shardprop.frontend.calls import parse_spec
from shardprop.frontend.regions import VIEWS, add_region, add_results
from shardprop.ir.graph import Block, Op, Role, Value, port
from shardprop.rules.collectives import COLLECTIVES, SUMS, named_axes
from shardprop.rules.vocabulary import can_be_partial
from shardprop.sharding.layout import Axes, Layout, Pin, Sizes

# They only change what JAX's types say of a block.
_CASTS = (
    "pvary preduced vary_unreduced_cast vary_unreduced_cast_p reduced_vary_cast reduced_vary_cast_p"
)


def _shard_map(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value]:
    params, sizes = eqn.params, builder.context.sizes
    if Sizes(params["mesh"].shape) != sizes:
        return builder.keep(eqn, inputs)
    outputs = [Value(var.aval) for var in eqn.outvars]
    if any(value.opaque for value in inputs + outputs):
        return _as_written(builder, eqn, inputs)

    axes = sizes.ordered(params["newly_manual_axes"])
    body = builder.nested([Value(var.aval) for var in params["jaxpr"].invars], axes)
    entries = []
    for value, block, spec in zip(inputs, body.block.params, params["in_specs"]):
        entries.append(port([value], [block], builder.origin, Role.ENTER))
        entries[-1].pins = [
            at_least(parse_spec(builder, value, spec).layout),
            Pin.free(len(block.shape)),
        ]
    results = body.inline(params["jaxpr"], body.block.params, "shard_map")
    if any(op.outside or op.has_effects for op in body.block.ops):
        return _as_written(builder, eqn, inputs)  # each device has its own, so none can be left

    readers = Counter([*results, *(value for op in body.block.ops for value in op.inputs)])
    exits = []
    for index, (value, spec) in enumerate(zip(outputs, params["out_specs"])):
        layout = parse_spec(builder, value, spec).layout
        unnamed = set(axes) - {*layout.cut_axes, *layout.partial}
        results[index], summed = _without_last_sum(results[index], readers, unnamed)
        layout = Layout(layout.dims, tuple(sorted(layout.partial + summed)))
        exits.append(port([], [value], builder.origin, Role.EXIT))
        exits[-1].pins = [Pin.free(len(value.shape)), at_least(layout)]
    add_results(body.block, exits, results)
    if not builder.manual and body.free_axes:  # the outermost does so for all inside it
        bar_divergent_regions(body.block, body.free_axes)
    return add_region(builder, "manual", entries, exits, [body.block], barred=axes)


def at_least(layout: Layout) -> Pin:
    return Pin(layout, tuple(range(len(layout.dims))))


def _as_written(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value]:
    """One operation that XLA partitions, with its specs as pins."""
    outputs = builder.keep(eqn, inputs)
    op, specs = builder.block.ops[-1], (*eqn.params["in_specs"], *eqn.params["out_specs"])
    op.pins = [
        Pin.free(0) if value.opaque else parse_spec(builder, value, spec)
        for value, spec in zip(op.tensors, specs)
    ]
    return outputs


def _without_last_sum(
    result: Value, readers: Counter[Value], unnamed: set[str]
) -> tuple[Value, Axes]:
    """If a result is only a `psum`, it leaves as a partial sum over those axes instead. Whoever
    reads it may then want a reduce-scatter, as the gradient of a sharded weight does."""
    value, reader = result, None
    while value.producer and readers[value] == 1:
        op = value.producer.op
        if op.name in SUMS:
            axes = named_axes(op.params)
            if op.params.get("axis_index_groups") or not unnamed.issuperset(axes):
                break
            if not value.size or not can_be_partial(value.dtype):
                break
            if reader is None:
                return op.inputs[0], axes
            reader.inputs = op.inputs[:1]
            return result, axes
        if op.name not in VIEWS or op.inputs[0].size != value.size:
            break
        value, reader = op.inputs[0], op
    return result, ()


def bar_divergent_regions(body: Block, free: Axes) -> None:
    """Shard nothing in a branch or a loop that only some blocks' devices may enter. A permute
    there would wait for the others for ever."""
    divergent: set[Op] = set()  # such regions' ports
    for region in body.regions():
        predicates = [each.inputs[0] for each in region.ports if each.role is Role.PREDICATE]
        if predicates and _may_differ(predicates[0], body, divergent):
            region.params = region.params | {"barred": free}
            divergent.update(region.ports)


def _may_differ(value: Value, body: Block, divergent: set[Op]) -> bool:
    """Between one block's devices and another's. To be safe, what a collective gives may."""
    pending, seen = [value], set[Op]()
    while pending:
        maker = pending.pop().producer
        if maker is None or maker.op in seen:
            continue
        op = maker.op
        seen.add(op)
        if op in divergent or op.name in COLLECTIVES or op.name == "axis_index":
            return True
        if op.role is Role.ENTER and (op.pins[0].layout.cut_axes or op.pins[0].layout.partial):
            return True
        if op.role is not Role.ENTER or op.outputs[0] not in body.params:
            pending += op.inputs
    return False


REWRITES: dict[str, Rewrite] = {
    "shard_map": _shard_map,
    **dict.fromkeys(_CASTS.split(), lambda builder, eqn, inputs: inputs),
}
