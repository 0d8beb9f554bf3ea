"""Operations whose insides are not ours: kernels, and the user's manual regions."""

from __future__ import annotations

import math

from shardprop.hardware.cluster import Send
from shardprop.ir.graph import Op
from shardprop.ir.jaxprs import equations
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import Factor, Rule, factors_of, label


@rule("local_call")
def _local_call(op: Op) -> Rule:
    """The factors that its `sp.local` notation names."""
    fn, dims, sums = (op.params[key] for key in ("fn", "dims", "summed"))
    return Rule(factors_of(op, dims, sums), lambda shard, *operands: fn(*operands), effort=4)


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


@rule("dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper")
def _cudnn_attention(op: Op) -> Rule:
    """The batch, and the heads if there is no bias. Its own partitioning runs."""
    query, key, _, bias = op.inputs[:4]
    heads = 2 if op.params["layout"] == 0 else 1  # BTNH or BNTH
    dims = []
    for value in op.tensors:
        names: list[str | None] = [None] * len(value.shape)
        if value.size and value.shape[:1] == query.shape[:1]:
            names[0] = "batch"
        if len(value.shape) > 2 and not bias.size:
            names[heads if len(value.shape) == 4 else 1] = "heads"
        dims.append(names)

    def flops(shard: Shard) -> float:
        products = 2 if op.name.endswith("fwd_wrapper") else 5
        return 2 * products * math.prod(shard.shapes[0]) * key.shape[3 - heads]

    return Rule(label(dims, {"heads": Factor(divides=key.shape[heads])}), flops=flops)


_COLLECTIVES = {
    **dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin"), "all_reduce"),
    **dict.fromkeys(("all_gather", "all_gather_invariant"), "all_gather"),
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "all_to_all",
    "ppermute": "permute",
}


@rule("shard_map")
def _shard_map(op: Op) -> Rule:
    """As its specs say."""

    def sends(shard: Shard) -> list[Send]:
        found = []
        for eqn, times in equations(op.params["jaxpr"]):
            if kind := _COLLECTIVES.get(eqn.primitive.name):
                names = eqn.params.get("axes") or eqn.params["axis_name"]
                axes = shard.sizes.ordered(names if isinstance(names, tuple) else [names])
                size = sum(var.aval.size * var.aval.dtype.itemsize for var in eqn.invars)
                send = Send(kind, axes, size) if kind == "permute" else shard.send(kind, axes, size)
                if shard.sizes.count(axes) > 1:
                    found.append(send._replace(times=times))
        return found

    def flops(shard: Shard) -> float:
        return sum(
            2 * times * eqn.outvars[0].aval.size
            * math.prod(eqn.invars[0].aval.shape[d] for d in eqn.params["dimension_numbers"][0][0])
            for eqn, times in equations(op.params["jaxpr"])
            if eqn.primitive.name == "dot_general"
        )  # fmt: skip

    return Rule(sends=sends, flops=flops)
