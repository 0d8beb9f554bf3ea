"""Making `while` loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from shardprop.frontend.regions import add_region, add_results
from shardprop.ir.graph import UNKNOWN_TRIPS, Block, Op, Role, Value, port
from shardprop.passes.edit import new_builder
from shardprop.passes.scans import close_over
from shardprop.passes.scope import Scope


def new_while(
    scope: Scope,
    test: Callable[..., Value],
    body: Callable[..., Sequence[Value]],
    firsts: Sequence[Value],
    expected_trips: float,
) -> list[Value]:
    """Both functions take a scope and the state. They may read values from outside the loop."""
    origin, builder = scope.origin, new_builder()
    carries = [port([x], [x.like() for _ in range(3)], origin, Role.CARRY) for x in firsts]
    decision = port([], [], origin, Role.PREDICATE)
    blocks = [
        Block([x.outputs[i] for x in carries], trips=None, share=expected_trips / UNKNOWN_TRIPS)
        for i in (0, 1)
    ]
    testing, running = blocks
    add_results(testing, [decision], [test(Scope(origin, testing.ops), *testing.params)])
    add_results(running, carries, body(Scope(origin, running.ops), *running.params))

    constants: dict[Value, Op] = {}
    for index, block in enumerate(blocks):

        def enter(value: Value, index: int = index) -> Value:
            if value not in constants:
                constants[value] = port(
                    [value], [value.like(), value.like()], origin, Role.CONSTANT
                )
            return constants[value].outputs[index]

        close_over(block, enter, block.params)
    for index, block in enumerate(blocks):
        block.params[:0] = [each.outputs[index] for each in constants.values()]
    builder.origin, fed = origin, [*constants.values(), *carries]
    results = add_region(builder, "while", fed, carries, blocks, consts=len(constants))
    builder.block.ops[-1].ports = [*fed, decision]
    scope.ops += builder.block.ops
    return results
