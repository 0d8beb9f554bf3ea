"""Operations whose insides are not ours: callbacks, Refs, kernels and the user's manual regions."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardprop import compat
from shardprop.hardware.cluster import Send
from shardprop.ir.graph import Op
from shardprop.ir.jaxprs import equations
from shardprop.resharding import arrays
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard, bind
from shardprop.rules.vocabulary import Factor, Rule, factors_of, label


@rule("""
    pure_callback io_callback debug_callback debug_print check inspect_sharding dce_sink rng_uniform
""")
def _callback(op: Op) -> Rule:
    """Nothing: it runs once, on whole values, as under `jax.jit`. See `sp.local` for shards."""

    def sends(shard: Shard) -> list[Send]:  # XLA hands the one device's results to the others
        axes = shard.sizes.sharding_axes
        outputs = range(len(op.inputs), len(op.tensors))
        return [shard.send("all_reduce", axes, shard.bytes(t)) for t in outputs if axes]

    returns = op.name in ("pure_callback", "io_callback")
    return Rule(sends=sends, outside=_call_for_words if returns else None)


def _has_words(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, np.inexact) and jnp.finfo(dtype).bits >= 8


def _call_for_words(op: Op, *operands: Any) -> list[Any]:
    """XLA hands results round by adding zeros to them, which only integers survive unchanged."""
    wanted = op.params["result_avals"]
    sent = [jax.eval_shape(arrays.to_words, a) if _has_words(a.dtype) else a for a in wanted]

    def callback(*args: Any) -> list[Any]:
        results = list(op.params["callback"](*args))
        for index, (x, aval, words) in enumerate(zip(results, wanted, sent)):
            if words is not aval:
                x = np.asarray(x)
                found = x.shape, jax.dtypes.canonicalize_dtype(x.dtype)
                if found != (aval.shape, aval.dtype):
                    raise RuntimeError(
                        f"The callback's result {index} is {found[1]}{list(x.shape)}, but it was "
                        f"declared as {aval.dtype}{list(aval.shape)}."
                    )
                results[index] = x.astype(aval.dtype).ravel().view(words.dtype).reshape(words.shape)
        return results

    avals = tuple(compat.ShapedArray(each.shape, each.dtype) for each in sent)
    results = bind(op, *operands, callback=callback, result_avals=avals)
    return [
        arrays.from_words(x, aval.dtype) if _has_words(aval.dtype) else x
        for x, aval in zip(results, wanted)
    ]


def _index_ref(op: Op, ref: Any, *operands: Any) -> Any:
    """XLA reads from a sharded Ref by adding up masked shards, so it is given their bits."""
    indices = operands[op.name == "swap" :]

    def read(x: Any) -> Any:
        bits = jax.new_ref(lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}"))
        return lax.bitcast_convert_type(compat.get_p.bind(bits, *indices, **op.params), x.dtype)

    whole = ref[...]
    old = (
        lax.complex(read(whole.real), read(whole.imag)) if jnp.iscomplexobj(whole) else read(whole)
    )
    if op.name == "swap":
        bind(op, ref, *operands)
    return old


@rule("new_ref empty_ref free_ref freeze get swap addupdate sharding_constraint device_put")
def _stored_elsewhere(op: Op) -> Rule:
    """Every dimension of the value. XLA moves it to where the Ref or the other mesh has it.
    Floats that are added to a Ref at an array of indices stay unsharded."""
    value = (
        op.outputs[0]
        if op.outputs and not op.outputs[0].opaque
        else op.inputs[-1:] and op.inputs[-1]
    )
    if op.name == "addupdate":
        value = op.inputs[1]
    shape = value.shape if value else ()
    factors = label([range(len(shape)) if v.shape == shape else () for v in op.tensors])
    first_index = {"get": 1, "swap": 2, "addupdate": 2}.get(op.name, len(op.inputs))
    if not (value and any(i.shape for i in op.inputs[first_index:]) and _has_words(value.dtype)):
        return Rule(factors)
    # With sharded updates, XLA would add zeros to the rows that none of them touches.
    return Rule() if op.name == "addupdate" else Rule(factors, outside=_index_ref)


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
                found += [send._replace(times=times)] * (shard.sizes.count(axes) > 1)
        return found

    def flops(shard: Shard) -> float:
        return sum(
            2 * times * eqn.outvars[0].aval.size
            * math.prod(eqn.invars[0].aval.shape[d] for d in eqn.params["dimension_numbers"][0][0])
            for eqn, times in equations(op.params["jaxpr"])
            if eqn.primitive.name == "dot_general"
        )  # fmt: skip

    return Rule(sends=sends, flops=flops)
