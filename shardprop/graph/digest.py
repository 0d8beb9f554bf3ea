"""A fingerprint of what a graph computes, the same wherever and whenever it is traced."""

from __future__ import annotations

import enum
import hashlib
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import PartitionSpec

from shardprop import compat
from shardprop.graph.ir import Block, Graph, Value
from shardprop.routes.arrays import is_key


def digest(graph: Graph, contents: bool = False) -> str:
    """Scalar constants always count; the `contents` of constant arrays only if asked."""
    hasher, numbers = hashlib.sha256(), dict[Value, int]()

    def name(value: Value) -> object:
        if value in numbers:
            return numbers[value]
        numbers[value] = len(numbers)
        if value.producer is None and not value.opaque and (contents or not value.shape):
            data = jax.random.key_data(value.constant) if is_key(value.dtype) else value.constant
            hasher.update(np.asarray(data).tobytes())
        return value.shape, str(value.dtype)

    def add(block: Block) -> None:
        hasher.update(repr([*map(name, block.params)]).encode())
        for op in block.ops:
            line = op.name, _stable(op.params), [*map(name, op.tensors)], len(op.inputs)
            hasher.update(repr(line).encode())
            for inner in op.blocks:
                add(inner)
        hasher.update(repr([name(use.value) for use in block.results]).encode())

    add(graph.body)
    return hasher.hexdigest()[:32]


def _stable(param: Any) -> object:
    """A parameter without addresses, source lines or the order of sets."""
    if isinstance(param, enum.Enum | np.dtype | np.generic | PartitionSpec):
        return str(param)
    if isinstance(param, int | float | complex | str | None):
        return param
    if isinstance(param, dict):
        return [(key, _stable(value)) for key, value in sorted(param.items())]
    if isinstance(param, tuple | list):
        return [*map(_stable, param)]
    if isinstance(param, frozenset):
        return sorted(map(str, param))
    if isinstance(param, core.Jaxpr | core.ClosedJaxpr):
        return [
            (
                eqn.primitive.name,
                _stable(eqn.params),
                [str(a.val) for a in eqn.invars if isinstance(a, core.Literal)],
            )
            for eqn in compat.open_jaxpr(param)[0].eqns
        ]
    return param.name if isinstance(param, core.Primitive) else type(param).__name__
