"""Which rule belongs to which primitive."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardprop.errors import ShardingError
from shardprop.ir.graph import Op
from shardprop.rules.vocabulary import Factor, Place, Rule

RuleMaker = Callable[[Op], Rule]

RULES: dict[str, RuleMaker] = {}
# cuDNN's. They take an empty array for each operand that is not given.
ATTENTION = "dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"


def register_rule(primitive: Any, rule: RuleMaker | str) -> None:
    """Say how a primitive, or the primitive of that name, shards.

    `rule` takes an operation (its `inputs`, `outputs` and `params`) and returns an `sp.Rule`.
    Text such as `"b _ -> b _"` stands for `sp.Rule.einsum` of it.
    """
    name = getattr(primitive, "name", primitive)
    if not isinstance(name, str) or not (callable(rule) or isinstance(rule, str)):
        raise ShardingError(
            "register_rule takes a primitive, and a function from an operation to an sp.Rule or "
            f'text such as "b _ -> b _". It got {primitive!r} and {rule!r}.'
        )
    RULES[name] = (lambda op: Rule.einsum(op, rule)) if isinstance(rule, str) else rule


def rule(names: str) -> Callable[[RuleMaker], RuleMaker]:
    """Register a built-in rule. Its docstring is its entry in the table of primitives."""

    def register(maker: RuleMaker) -> RuleMaker:
        for name in names.split():
            register_rule(name, maker)
        return maker

    return register


def is_built_in(op: Op) -> bool:
    """A user's rule may compute anything from a shard's positions."""
    return getattr(RULES.get(op.name), "__module__", "").startswith("shardprop.")


def rule_for(op: Op) -> Rule | None:
    """None for a primitive without a rule, which runs replicated."""
    maker = RULES.get(op.name)
    sizes = [value.size for value in (op.tensors if maker else op.outputs)]
    is_plain = op.primitive and not op.outside and op.name not in ATTENTION
    if is_plain and (0 in sizes if maker else set(sizes) == {0}):
        return Rule()  # an empty value has nothing to divide, and collectives refuse it
    return maker(op) if maker else None


def is_elementwise(op: Op) -> bool:
    """Whether each element of the one result depends only on the operands' elements in its place.

    That follows if the primitive itself can run on any shard of every dimension, of any size and
    whatever its padding holds. Operands must be scalars, or have the result's shape.
    """
    if len(op.outputs) != 1 or op.outside or op.has_effects:
        return False
    shape, found = op.outputs[0].shape, rule_for(op)
    arrays = [index for index, value in enumerate(op.tensors) if value.shape]
    if found is None or found.local or any(op.tensors[i].shape != shape for i in arrays):
        return False
    plain = [Factor(tuple(Place(index, dim) for index in arrays)) for dim in range(len(shape))]
    return all(factor in found.factors.values() for factor in plain)
