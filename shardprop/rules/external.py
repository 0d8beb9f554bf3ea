"""Operations whose insides are not ours: kernels, and the user's manual regions."""

from __future__ import annotations

from typing import Any

from shardprop.hardware.cluster import Send
from shardprop.ir.graph import Op
from shardprop.ir.jaxprs import equations, flops_of
from shardprop.rules.collectives import COLLECTIVES, sends_of
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import Rule, factors_of
from shardprop.sharding.layout import Sizes


@rule("local_call")
def _local_call(op: Op) -> Rule:
    """The factors that its `sp.local` notation names."""
    fn, dims, sums, declared = (op.params[key] for key in ("fn", "dims", "summed", "flops"))
    factors, whole = factors_of(op, dims, sums), flops_of(op.params["jaxpr"])

    def flops(shard: Shard) -> float:
        if declared:
            return declared(*shard.shapes[: len(op.inputs)])
        return whole / shard.count(*factors)

    def local(shard: Shard, *operands: Any) -> Any:
        return fn(*operands)

    return Rule(factors, local, flops=flops if declared or whole else None, effort=4)


@rule("custom_partitioning")
def _custom_partitioning(op: Op) -> Rule:
    """The factors of its `sharding_rule` that reach every result; its own `partition` runs."""
    given = op.params["sharding_rule"]
    if not hasattr(given, "operand_mappings"):  # none, or a function of MLIR types
        return Rule()
    whole = (*given.need_replication_factors, *given.permutation_factors)
    dims = []
    for mapping, value in zip((*given.operand_mappings, *given.result_mappings), op.tensors):
        names = list(mapping)
        if names and str(names[0]).startswith("…"):
            names[:1] = [(names[0], d) for d in range(len(value.shape) - len(names) + 1)]
        compound = [name for name in mapping if not isinstance(name, str)]
        dims.append([None if name in whole or name in compound else name for name in names])
    return Rule(factors_of(op, dims, ()), effort=4)


@rule("shard_map")
def _shard_map(op: Op) -> Rule:
    """As its specs say. This is only for one on another mesh, or with effects or callbacks. Any
    other is planned as its operations, over the axes that it leaves automatic."""

    def sends(shard: Shard) -> list[Send]:
        found, sizes = [], Sizes(op.params["mesh"].shape)
        for eqn, times in equations(op.params["jaxpr"]):
            if eqn.primitive.name in COLLECTIVES:
                size = eqn.invars[0].aval.size * eqn.invars[0].aval.dtype.itemsize
                for send in sends_of(eqn.primitive.name, eqn.params, size, sizes):
                    axes = send.axes if sizes == shard.sizes else shard.sizes.sharding_axes
                    found.append(send._replace(axes=axes, times=times))
        return found

    return Rule(sends=sends, flops=lambda shard: flops_of(op.params["jaxpr"]))
