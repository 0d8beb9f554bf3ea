"""A shape with a layout, in the notations of JAX, Paddle and ColossalAI."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from shardprop.errors import ShardingError
from shardprop.sharding.layout import Axes, Layout, Pin, Shape, Sizes, axes_of, check_axes, spans
from shardprop.sharding.mesh import AnyMesh, check_mesh


class TensorSpec:
    """How a tensor lies on a mesh. Replicated by default; sizes need not divide.

    Args:
        spec: a `PartitionSpec`.
        dims_mapping: instead, a mesh axis's index per dimension: -1 for none, a tuple for several.
        partial: the axes, by name or index, over which the tensor is an unreduced sum.
    """

    __slots__ = ("_hash", "dtype", "layout", "mesh", "shape")

    def __init__(
        self,
        shape: Sequence[int],
        mesh: AnyMesh,
        spec: PartitionSpec | None = None,
        *,
        dims_mapping: Sequence[int | Sequence[int]] | None = None,
        partial: Sequence[str | int] | str = (),
        dtype: Any = np.float32,
    ) -> None:
        self.shape: Shape = tuple(map(int, shape))
        self.mesh = check_mesh(mesh)
        self.dtype: Any = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
        if min(self.shape, default=0) < 0:
            raise ShardingError(f"TensorSpec: the shape {list(self.shape)} has a negative size.")
        if spec is not None and dims_mapping is not None:
            raise ShardingError(
                f"TensorSpec: give {spec} or dims_mapping={dims_mapping}, not both."
            )
        layout = self._from_spec(spec) if dims_mapping is None else self._from_mapping(dims_mapping)
        summed = [
            *layout.partial,
            *map(self._axis, [partial] if isinstance(partial, str) else partial),
        ]
        given = f"{spec}" if dims_mapping is None else f"dims_mapping={dims_mapping}"
        where = f"TensorSpec: {given}" + (f" with partial={partial}" if partial else "")
        check_axes([*layout.cut_axes, *summed], self.sizes, where)
        if summed and not jax.dtypes.issubdtype(self.dtype, np.number):
            raise ShardingError(f"{where}: {self.dtype} cannot be summed. Use a numeric dtype.")
        self.layout = Layout(layout.dims, tuple(sorted(summed)))
        self._hash = hash(self._key())

    def _from_spec(self, spec: PartitionSpec | None) -> Layout:
        if not isinstance(spec, PartitionSpec | None):
            raise ShardingError(
                f"TensorSpec: {spec!r} is not a PartitionSpec. Pass a list as dims_mapping=."
            )
        pin = Pin.parse(spec or PartitionSpec(), self.shape, self.sizes, "TensorSpec")
        if pin.open:
            raise ShardingError(
                f"TensorSpec: {spec} leaves a dimension open. Name its axes, or None."
            )
        return pin.layout

    def _from_mapping(self, mapping: Sequence[Any]) -> Layout:
        if len(mapping) != len(self.shape):
            raise ShardingError(
                f"TensorSpec: dims_mapping={mapping} has {len(mapping)} entries, but the shape "
                f"{list(self.shape)} has {len(self.shape)} dimensions. Give one each, -1 for "
                "replicated."
            )
        entries = ([e] if np.ndim(e) == 0 else e for e in mapping)
        return Layout.plain([self._axis(index) for index in e if index != -1] for e in entries)

    def _axis(self, axis: str | int) -> str:
        names = self.mesh.axis_names
        if not isinstance(axis, str) and not 0 <= axis < len(names):
            raise ShardingError(
                f"TensorSpec: the mesh {names} has no axis {axis}. Use 0 to {len(names) - 1}."
            )
        return axis if isinstance(axis, str) else names[axis]

    @staticmethod
    def of(shape: Sequence[int], dtype: Any, mesh: AnyMesh, layout: Layout) -> TensorSpec:
        return TensorSpec(shape, mesh, layout.partition_spec(), partial=layout.partial, dtype=dtype)

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.mesh.shape)

    @property
    def partition_spec(self) -> PartitionSpec:
        return PartitionSpec(*(axes_of(cuts) or None for cuts in self.layout.dims))

    def _indices(self) -> list[Shape]:
        return [tuple(map(self.mesh.axis_names.index, axes_of(cuts))) for cuts in self.layout.dims]

    @property
    def dims_mapping(self) -> list[int | Shape]:
        """Paddle's notation."""
        return [each if len(each) > 1 else each[0] if each else -1 for each in self._indices()]

    @property
    def sharding_sequence(self) -> list[str]:
        """ColossalAI's notation."""
        return ["S" + "".join(map(str, each)) if each else "R" for each in self._indices()]

    @property
    def partial(self) -> Axes:
        return self.sizes.ordered(self.layout.partial)

    def local_shape(self, rank: int = 0) -> Shape:
        """What the device at this position of the flattened mesh holds, without padding."""
        sizes = self.sizes
        if not 0 <= rank < math.prod(sizes.values()):
            raise ShardingError(
                f"The mesh {sizes} has no rank {rank}. Use 0 to {self.mesh.size - 1}."
            )
        at = sizes.coordinates(tuple(sizes), rank)
        held = (spans(size, cuts, sizes, at) for size, cuts in zip(self.shape, self.layout.dims))
        return tuple(sum(length for _, length, _ in runs) for runs in held)

    def _key(self) -> tuple[object, ...]:
        return self.shape, self.dtype, self.layout, self.mesh

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and self._key() == other._key()

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"TensorSpec({self.layout.show(self.shape, str(self.dtype))} on {self.sizes})"


def is_broadcastable(a: Sequence[int], b: Sequence[int]) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(reversed(a), reversed(b)))


def broadcast_shape(a: Sequence[int], b: Sequence[int]) -> Shape:
    if not is_broadcastable(a, b):
        raise ShardingError(
            f"The shapes {list(a)} and {list(b)} do not broadcast. Counted from the last, each "
            "pair of sizes must be equal, or one of them 1."
        )
    return np.broadcast_shapes(tuple(a), tuple(b))


def unbroadcast(spec: TensorSpec, shape: Sequence[int]) -> TensorSpec:
    """An operand's spec, from that of the result that it is broadcast to."""
    if broadcast_shape(spec.shape, shape) != spec.shape:
        raise ShardingError(f"The shape {list(shape)} does not broadcast to {list(spec.shape)}.")
    skipped = len(spec.shape) - len(shape)
    aligned = zip(shape, spec.shape[skipped:], spec.layout.dims[skipped:])
    dims = tuple(cuts if size == whole else () for size, whole, cuts in aligned)
    return TensorSpec.of(shape, spec.dtype, spec.mesh, Layout(dims, spec.layout.partial))
