"""What a rule is: factors that say which dimensions go together, and how a shard computes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from shardprop.errors import ShardingError
from shardprop.hardware.cluster import Send
from shardprop.ir.graph import Op
from shardprop.sharding.layout import Range

if TYPE_CHECKING:
    from shardprop.rules.shard import Shard

Label = Hashable


class Place(NamedTuple):
    """A dimension that a factor lies in, `runs` times over. Results count after operands."""

    tensor: int
    dim: int
    runs: int = 1


class Terms(enum.Enum):
    """What an operation does to get the terms of a partial result. See `shardprop.sums`."""

    MOVED = enum.auto()  # each is an element of an operand, or zero
    SCALED = enum.auto()  # each is an element of an operand, times a constant
    ADDED = enum.auto()  # each is a sum
    OTHER = enum.auto()  # not known, so the planner reduces its float operands first


class Factor(NamedTuple):
    """One way to divide an operation's work. It never sees the mesh.

    Attributes:
        places: the dimensions that are sharded together.
        partial: the tensors that are then partial sums. With no places, the operation is linear.
        fill: what each listed operand's padding must hold. Others' padding may hold anything.
        divides: if not 0, the number of shards must divide it, so there is no padding.
        ordered: a shard must be one range, because the local form counts from its start.
        exchanges: a shard needs more than its own range: a halo or a small exchange.
        fits: any further condition on the number of shards.
        terms: how the terms of partial results are made.
        fan_in: the most times that a term of a result holds those of one partial operand.
    """

    places: tuple[Place, ...] = ()
    partial: tuple[int, ...] = ()
    fill: tuple[tuple[int, Any], ...] = ()
    divides: int = 0
    ordered: bool = False
    exchanges: bool = False
    fits: Callable[[int], bool] | None = None
    terms: Terms = Terms.OTHER
    fan_in: int = 1


class Work(enum.Enum):
    """How XLA runs an operation, which decides its memory traffic and what it allocates."""

    VIEW = enum.auto()  # only renames or repeats elements
    FUSED = enum.auto()  # one element at a time, inside whatever reads it
    REDUCE = enum.auto()  # computes its operands as it goes, and stores its result
    IN_PLACE = enum.auto()  # overwrites a part of its first operand
    KERNEL = enum.auto()  # reads stored operands and stores its results


@dataclass(frozen=True)
class Rule:
    """How an operation shards. A dimension in no factor stays unsharded.

    Attributes:
        factors: by label.
        local: computes the results' shards, as `local(shard, *operands)`. By default the
            primitive itself is applied to the operands' shards.
        sends: the collectives that `local` launches.
        flops: of one shard's matrix products.
        effort: how many passes over its memory the operation is worth. The built-in rules' figures
            are estimates from their arithmetic for each element, not measurements.
        outside: for an operation that XLA partitions, computes it as `outside(op, *operands)` on
            whole arrays. By default, the primitive itself.
        scratch: the bytes that it needs while it runs, beside its operands and results.
        edges: for each result, the ranges of a shard that halos fill. Empty if it cannot say.
        in_window: computes just a range of each result, as `in_window(shard, range, halos,
            *operands)`. Without `halos`, the edges hold anything.
        convolves: its flops are a convolution's, which has a rate of its own.
        traffic: the bytes that it reads and writes, where `work` would misjudge them.
        staged: the bytes that kernels of their own move, beside its products. By default, its
            `scratch`.
        slowdown: how many times longer its flops take than those of a large plain product.
    """

    factors: Mapping[Label, Factor] = field(default_factory=dict)
    local: Callable[..., Any] | None = None
    sends: Callable[[Shard], list[Send]] | None = None
    flops: Callable[[Shard], float] | None = None
    work: Work = Work.KERNEL
    effort: float = 1.0
    outside: Callable[..., Any] | None = None
    scratch: Callable[[Shard], int] | None = None
    edges: Callable[[Shard], list[list[Range]]] | None = None
    in_window: Callable[..., Any] | None = None
    convolves: bool = False
    slowdown: float = 1.0
    traffic: Callable[[Shard], float] | None = None
    staged: Callable[[Shard], float] | None = None

    @staticmethod
    def einsum(op: Op, notation: str, summed: str = "", **options: Any) -> Rule:
        """A rule from text such as `"m k, k n -> m n"`. See `parse` for the notation."""
        return Rule(parse(op, notation, summed), **options)


def label(
    dims: Iterable[Iterable[Label | None]], traits: Mapping[Any, Factor | None] | None = None
) -> dict[Label, Factor]:
    """Factors from a label for each dimension of each tensor, None where it stays unsharded.

    `traits` gives some labels more than their places, or None to keep them unsharded.
    """
    places: dict[Label, list[Place]] = {}
    for tensor, labels in enumerate(dims):
        for dim, name in enumerate(labels):
            if name is not None:
                places.setdefault(name, []).append(Place(tensor, dim))
    found = {name: (traits or {}).get(name, Factor()) for name in places}
    return {n: f._replace(places=tuple(places[n])) for n, f in found.items() if f is not None}


def can_be_partial(dtype: Any) -> bool:
    if dtype is None or not jnp.issubdtype(dtype, np.number):
        return False
    return dtype.itemsize > 1 or dtype in (np.int8, np.uint8)


def results(op: Op) -> tuple[int, ...]:
    return tuple(range(len(op.inputs), len(op.inputs) + len(op.outputs)))


def summed(op: Op, zeroed: Iterable[int] = (), **traits: Any) -> Factor | None:
    """A factor that is summed away, with zeros in the padding of the `zeroed` operands."""
    if not all(can_be_partial(value.dtype) for value in op.outputs):
        return None
    fill = tuple((i, 0) for i in zeroed)
    return Factor(partial=results(op), fill=fill, terms=Terms.ADDED, **traits)


def read(op: Op, **traits: Any) -> Factor | None:
    """A factor that is indexed away: one shard has each element, and the others give zeros."""
    factor = summed(op, **traits)
    return factor and factor._replace(terms=Terms.MOVED)


def linear(
    op: Op, operands: Iterable[int], terms: Terms = Terms.MOVED, fan_in: int = 1
) -> dict[Label, Factor]:
    """Partial sums in all of `operands` give partial sums in the results."""
    tensors = (*operands, *results(op))
    if not all(can_be_partial(op.tensors[tensor].dtype) for tensor in tensors):
        return {}
    return {"linear": Factor(partial=tensors, terms=terms, fan_in=fan_in)}


def parse(op: Op, notation: str, summed: str = "") -> dict[Label, Factor]:
    """Factors from an einsum-like notation, with spaces between a tensor's dimensions.

    `_` is a dimension that stays unsharded and `...` any leading ones. A factor that some result
    lacks stays unsharded too, unless `summed` lists it: then that result is a sum over it.
    """
    dims = parse_dims(notation, [v.shape for v in op.inputs], [v.shape for v in op.outputs])
    return factors_of(op, dims, summed.split())


def parse_dims(
    notation: str, operands: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]
) -> list[list[str | None]]:
    sides = [side.split(",") for side in notation.split("->")]
    if [len(side) for side in sides] != [len(operands), len(outputs)]:
        raise ShardingError(
            f"{notation!r} does not fit {len(operands)} operands and {len(outputs)} results. "
            'Give one entry for each, as in "b s h, h -> b s h".'
        )
    dims: list[list[str | None]] = []
    sizes: dict[str, int] = {}
    for entry, shape in zip(sides[0] + sides[1], [*operands, *outputs]):
        names = entry.split()
        if names[:1] == ["..."]:
            names[:1] = [f"...{d}" for d in range(len(shape) - len(names) + 1, 0, -1)]
        if len(names) != len(shape):
            raise ShardingError(
                f"{notation!r}: {entry.strip()!r} does not fit the shape {list(shape)}. "
                "Name each dimension, or write _ for one that stays unsharded."
            )
        for name, size in zip(names, shape):
            if name != "_" and (sizes.setdefault(name, size) != size or names.count(name) > 1):
                raise ShardingError(
                    f"{notation!r}: {name!r} must be one dimension of one size, but the shapes are "
                    f"{[list(s) for s in (*operands, *outputs)]}. Name the dimensions apart."
                )
        dims.append([None if name == "_" else name for name in names])
    return dims


def factors_of(op: Op, dims: Sequence[Sequence[Any]], sums: Iterable[Label]) -> dict[Label, Factor]:
    """Factors for code that we cannot see into, so that is never given padding or strides."""
    traits: dict[Label, Factor | None] = {}
    for name, factor in label(dims).items():
        (tensor, dim, _), holders = factor.places[0], {place.tensor for place in factor.places}
        lacking = tuple(result for result in results(op) if result not in holders)
        sound = all(name in sums and can_be_partial(op.tensors[t].dtype) for t in lacking)
        size = op.tensors[tensor].shape[dim]
        known = tensor < len(op.inputs)  # code learns a shard's size only from an operand
        traits[name] = (
            Factor(partial=lacking, divides=size, ordered=True) if sound and known else None
        )
    return label(dims, traits)
