"""Callbacks, Refs and transfers, which XLA partitions between our manual regions."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardprop import compat
from shardprop.hardware.cluster import Send
from shardprop.ir.graph import Op
from shardprop.resharding import arrays
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard, bind
from shardprop.rules.vocabulary import Rule, label

RETURNING = "pure_callback", "io_callback"  # the callbacks that have results


@rule("""
    pure_callback io_callback debug_callback debug_print check inspect_sharding dce_sink rng_uniform
""")
def _callback(op: Op) -> Rule:
    """Nothing: it runs once, on unsharded values, as under `jax.jit`. See `sp.local` for shards."""

    def sends(shard: Shard) -> list[Send]:  # XLA hands the one device's results to the others
        axes = shard.sizes.sharding_axes
        unsent = op.params.get("unsent", ())
        outputs = [len(op.inputs) + i for i in range(len(op.outputs)) if i not in unsent]
        return [shard.send("all_reduce", axes, shard.bytes(t)) for t in outputs if axes]

    return Rule(sends=sends, outside=_call_for_words if op.name in RETURNING else None)


def _has_words(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, np.inexact) and jnp.finfo(dtype).bits >= 8


def _call_for_words(op: Op, *operands: Any) -> list[Any]:
    """XLA hands results round by adding zeros to them, which only integers survive unchanged."""
    params = dict(op.params)
    wanted, unsent = params["result_avals"], params.pop("unsent", ())
    sent = [
        jax.eval_shape(arrays.to_words, aval)
        if _has_words(aval.dtype) and i not in unsent
        else aval
        for i, aval in enumerate(wanted)
    ]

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
    results = compat.bind(
        op.primitive, operands, params | {"callback": callback, "result_avals": avals}
    )
    return [
        x if words is aval else arrays.from_words(x, aval.dtype)
        for x, aval, words in zip(results, wanted, sent)
    ]


def _index_ref(op: Op, ref: Any, *operands: Any) -> Any:
    """XLA reads from a sharded Ref by adding up masked shards, so it is given their bits."""
    indices = operands[1:] if op.name == "swap" else operands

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
