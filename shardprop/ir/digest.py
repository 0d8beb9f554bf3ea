"""A fingerprint of what a graph computes, the same wherever and whenever it is traced."""

from __future__ import annotations

import hashlib

from shardprop import compat
from shardprop.ir.fingerprint import Fingerprint
from shardprop.ir.graph import Block, Graph, Value


def digest(graph: Graph, contents: bool = False) -> str:
    """Scalar constants always count; the `contents` of constant arrays only if asked."""
    hasher, numbers, fingerprint = hashlib.sha256(), dict[Value, int](), Fingerprint(contents)

    def name(value: Value) -> object:
        if value in numbers:
            return numbers[value]
        numbers[value] = len(numbers)
        constant = value.producer is None and not value.opaque
        return value.shape, str(value.dtype), constant and fingerprint.array(value.constant)

    def add(block: Block) -> None:
        hasher.update(repr([*map(name, block.params)]).encode())
        for op in block.ops:
            line = op.name, fingerprint.of(op.params), [*map(name, op.tensors)], len(op.inputs)
            draws = op.name.startswith("random_") and compat.is_partitionable(op.origin.eqn)
            hasher.update(repr((line, draws)).encode())
            for inner in op.blocks:
                add(inner)
        hasher.update(repr([name(use.value) for use in block.results]).encode())

    add(graph.body)
    return hasher.hexdigest()[:32]
