"""Operations that treat the rows along some dimension alone and alike, whatever their order."""

from __future__ import annotations

from shardprop.ir.graph import Op, Value
from shardprop.rules.registry import is_built_in, rule_for
from shardprop.rules.vocabulary import Factor


def factors_at(op: Op, tensor: int, dim: int) -> list[Factor]:
    """Those that cut a dimension into ranges. Not so a user's, which may compute anything."""
    rule = rule_for(op) if is_built_in(op) else None
    return [x for x in rule.factors.values() if (tensor, dim, 1) in x.places] if rule else []


def row_dims(op: Op, tensor: int, dim: int) -> dict[int, int] | None:
    """For each tensor, the dimension that has these rows too. None if their order could matter."""
    operands = len(op.inputs)
    for factor in factors_at(op, tensor, dim):
        dims = {place.tensor: place.dim for place in factor.places}
        plain = not (factor.partial or factor.ordered or factor.exchanges or factor.divides)
        kept = dims.keys() >= set(range(operands, len(op.tensors)))
        # Made of nothing, it could count the rows, as an iota does.
        given = min(dims) < operands or op.name == "broadcast_in_dim"
        if plain and kept and given:
            return dims
    return None


def alongside(op: Op, tensor: int, dim: int) -> list[tuple[Value, int]] | None:
    dims = row_dims(op, tensor, dim)
    return None if dims is None else [(op.tensors[tensor], dim) for tensor, dim in dims.items()]
