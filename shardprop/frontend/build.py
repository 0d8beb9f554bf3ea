"""From a jaxpr and what the user asked of its arguments and results to a `Graph`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from shardprop import compat
from shardprop.frontend import calls, decompose, lookups, regions, slices, stencils, updates
from shardprop.frontend.builder import Builder, Context
from shardprop.ir.graph import Graph, Use, Value, port
from shardprop.ir.origin import Origin
from shardprop.passes.casts import hoist_casts
from shardprop.passes.tidy import tidy
from shardprop.sharding.layout import Pin, Sizes

REWRITES = {
    name: rewrite
    for module in (calls, decompose, lookups, regions, slices, stencils, updates)
    for name, rewrite in module.REWRITES.items()
}


class ArgumentSpec(NamedTuple):
    """What the caller asks of an argument, or of a result."""

    path: str = ""
    pin: Pin | None = None
    distributed: bool = False  # a DistTensor, which can be stored uneven or partial


def build_graph(
    closed: Any,
    sizes: Sizes,
    platform: str,
    ruled: Collection[str],
    arguments: Sequence[ArgumentSpec],
    results: Sequence[ArgumentSpec],
    state: Mapping[int, int],
    captured: Mapping[int, ArgumentSpec],
) -> Graph:
    """`state` maps a result to the argument whose layout it shares.

    `captured` lists the jaxpr's constants that become further arguments, after the others.
    """
    jaxpr, consts = compat.without_dead_code(closed)
    variables = [*jaxpr.invars, *(jaxpr.constvars[index] for index in captured)]
    ports = [port([], [Value(var.aval)], Origin(), "boundary") for var in variables]
    context = Context(REWRITES, ruled, sizes, platform)
    builder = Builder(context, [each.outputs[0] for each in ports], Origin())
    values = []
    for each, spec in zip(ports, [*arguments, *captured.values()], strict=True):
        (value,) = each.outputs
        value.name = spec.path
        if spec.pin:
            stored = (
                spec.pin.layout
                if spec.distributed
                else spec.pin.layout.storable(value.shape, sizes)
            )
            each.pins = [Pin(stored, spec.pin.open)]
            if stored != spec.pin.layout:  # it enters replicated and is cut inside
                value = calls.constrain(builder, value, spec.pin)
        values.append(value)
    hoisted = dict(zip(captured, values[len(arguments) :]))
    constants = [
        hoisted.get(index) or context.constant(const, var.aval)
        for index, (const, var) in enumerate(zip(consts, jaxpr.constvars))
    ]
    outputs = builder.read(jaxpr, constants + values[: len(arguments)])
    exits = []
    for index, (value, spec) in enumerate(zip(outputs, results, strict=True)):
        each = ports[state[index]] if index in state else port([], [], Origin(), "boundary")
        each.pins = [spec.pin] if spec.pin else each.pins
        builder.block.results.append(Use(each, len(each.inputs)))
        each.inputs.append(value)
        exits.append(each.adopt_outputs())
    hoist_casts(builder.block)
    tidy(builder.block)
    return Graph(builder.block, ports, exits)
