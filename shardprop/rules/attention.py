"""cuDNN's fused attention, and the ways in which one long sequence can keep many devices busy.

factor      queries       keys and values     what is exchanged
heads       sharded       sharded             nothing, but there may be few KV heads
group       sharded       replicated          nothing: the query heads of one KV head part
queries     by position   replicated          under a causal mask, half of the queries
keys        replicated    by position         the softmax's sums, and the result
"""

from __future__ import annotations

import math
from typing import Any

from jax import Array

from shardprop.hardware.arithmetic import ATTENTION_SLOWDOWN
from shardprop.hardware.cluster import Send
from shardprop.ir.graph import Op
from shardprop.rules.attention_kernel import KEY, QUERY, TABLES, Attention
from shardprop.rules.long_attention import CausalQueries, merge_sends, merged_over_keys
from shardprop.rules.registry import ATTENTION, rule
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import Factor, Label, Place, Rule


@rule(" ".join(ATTENTION))
def _cudnn_attention(op: Op) -> Rule:
    """The batch, the KV heads, and the query heads of each. Also the queries' positions, with no
    mask but a bias or a causal one; and for decoding the keys', with none but a bias or lengths."""
    attention = Attention(op)

    def in_blocks(shard: Shard) -> CausalQueries | None:
        is_unequal = shard.axes("queries") and attention.is_causal
        return CausalQueries(attention, shard) if is_unequal else None

    def local(shard: Shard, *operands: Array) -> Any:
        if blocks := in_blocks(shard):
            return blocks.run(operands)
        if shard.axes("keys"):
            return merged_over_keys(attention, shard, operands)
        return attention.kernel(operands)

    def sends(shard: Shard) -> list[Send]:
        if blocks := in_blocks(shard):
            return blocks.sends()
        return merge_sends(shard) if shard.axes("keys") else []

    def flops(shard: Shard) -> float:
        products = 2 if attention.is_forward else 5
        seen = 0.5 if attention.is_causal else 1  # masked blocks are skipped
        keys = shard.shapes[KEY][attention.position]
        return 2 * products * seen * math.prod(shard.shapes[QUERY]) * keys

    return Rule(
        # A score function may look at the number of a batch, a head or a position.
        {} if op.params.get("score_mod") else _factors(attention),
        local,
        sends,
        flops,
        slowdown=ATTENTION_SLOWDOWN,
        scratch=lambda shard: blocks.scratch() if (blocks := in_blocks(shard)) else 0,
        staged=lambda shard: blocks.staged() if (blocks := in_blocks(shard)) else 0,
    )


def _factors(attention: Attention) -> dict[Label, Factor]:
    op, head, position = attention.op, attention.head, attention.position
    query, key = op.inputs[QUERY].shape, op.inputs[KEY].shape

    def in_queries(dim: int, in_statistics: int) -> list[Place]:
        return [
            *(Place(tensor, dim) for tensor in attention.like_queries),
            *(Place(tensor, in_statistics) for tensor in attention.statistics),
        ]

    def in_keys(dim: int) -> list[Place]:
        return [Place(tensor, dim) for tensor in attention.like_keys]

    def in_bias(dim: int) -> list[Place]:
        return [Place(t, dim) for t in attention.like_bias if op.tensors[t].shape[dim] > 1]

    def factor(places: list[Place], size: int, **traits: Any) -> Factor:
        """The gradient of what the shards share is their sum."""
        holders = {place.tensor for place in places}
        gradients = [] if attention.is_forward else range(len(op.inputs), len(op.tensors))
        shared = tuple(tensor for tensor in gradients if tensor not in holders)
        return Factor(tuple(places), shared, divides=size, **traits)

    tables = [Place(t, 0) for t in TABLES if op.inputs[t].size]
    pool = [] if attention.is_paged else in_keys(0)
    heads = in_queries(head, 1) + in_bias(1)
    factors: dict[Label, Factor] = {
        "batch": factor(in_queries(0, 0) + pool + in_bias(0) + tables, query[0]),
        "heads": factor(heads + in_keys(head), key[head]),
    }
    if op.params["dropout_rate"] or attention.mask == "ALIBI":  # they depend on a head's number
        return factors
    if query[head] > key[head]:
        within = [place._replace(runs=key[head]) for place in heads]
        factors["group"] = factor(within, query[head] // key[head])
    if op.params["sliding_window_length"] or attention.is_paged or attention.is_packed:
        return factors
    # A kernel wants even lengths, and a causal shard is used in halves.
    queries, length = in_queries(position, 2) + in_bias(2), query[position]
    is_square = length == key[position] and not attention.like_bias
    if attention.mask == "NO_MASK" and length % 2 == 0:
        factors["queries"] = factor(queries, length // 2)
    elif attention.mask == "CAUSAL" and is_square and length % 2 == 0:
        factors["queries"] = factor(queries, length // 2, exchanges=True)
    if attention.is_forward and not attention.is_causal and key[position] % 2 == 0:
        factors["keys"] = factor(in_keys(position) + in_bias(3), key[position] // 2, exchanges=True)
    return factors
