"""Where a plan's arguments and results lie, and getting a call's arguments there."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from shardprop.frontend.build import ArgumentSpec
from shardprop.ir.graph import Op, Value
from shardprop.resharding.arrays import is_key
from shardprop.sharding.layout import Layout, Sizes
from shardprop.sharding.mesh import AnyMesh, sharding_for
from shardprop.sharding.storage import store, stored_shape, stored_spec, unstore
from shardprop.tensor.dist_tensor import DistTensor, reshard
from shardprop.tensor.spec import TensorSpec


class Placement(NamedTuple):
    """An argument or a result. Only a DistTensor has a `spec`, and a Ref has no `sharding`."""

    path: str
    value: Value
    layout: Layout
    sharding: Any
    spec: TensorSpec | None

    @staticmethod
    def of(
        asked: ArgumentSpec, port: Op, chosen: Layout, kind: str | None, mesh: AnyMesh
    ) -> Placement:
        value, sizes = port.tensors[0], Sizes(mesh.shape)
        layout = chosen = chosen.merged(sizes)
        if port.pins:  # a pin may name axes of one device, which the planner ignores
            pinned, open_dims, _ = port.pins[0]
            dims = [chosen.dims[d] if d in open_dims else c for d, c in enumerate(pinned.dims)]
            layout = Layout(tuple(dims), pinned.partial)
        parts = Layout(layout.dims).partition_spec() if asked.unreduced else stored_spec(layout)
        parts = parts.update(unreduced={*asked.unreduced}, reduced={*asked.reduced})
        sharding, spec = sharding_for(parts, mesh, memory_kind=kind), None
        if asked.distributed:
            on_mesh = layout.expanded(Sizes(sharding.mesh.shape))
            spec = TensorSpec.of(value.shape, value.dtype, sharding.mesh, on_mesh)
        return Placement(asked.path, value, layout, None if value.opaque else sharding, spec)

    def holds(self, leaf: Any, is_state: bool) -> bool:
        """Whether `jax.jit` can be given the leaf as it is. It moves those on the host itself, but
        state is moved first, so that one compilation serves the first call and the later ones."""
        wanted = self.sharding
        if self.spec:
            return leaf.spec == self.spec and getattr(leaf.data(), "sharding", None) == wanted
        if wanted is None:
            return True
        if isinstance(leaf, jax.Array) and leaf.committed:
            on_mesh = getattr(leaf.sharding, "mesh", None) == wanted.mesh
            return on_mesh and leaf.sharding.is_equivalent_to(wanted, leaf.ndim)
        return not is_state and (wanted.is_fully_addressable or wanted.is_fully_replicated)

    def stand_in(self, weak_type: bool) -> Any:
        """The shape of a leaf that lies here."""
        shape, spec = self.value.shape, self.spec
        shape = stored_shape(shape, spec.layout, spec.sizes) if spec else shape
        options = {"sharding": self.sharding, "weak_type": weak_type}
        return self.wrap(jax.ShapeDtypeStruct(shape, self.value.dtype, **options))

    @property
    def inner_spec(self) -> PartitionSpec:
        """How the program holds it. An unreduced array has its terms along one more dimension."""
        sizes = Sizes(self.sharding.mesh.shape)
        if self.spec or sizes.count(self.layout.partial) > 1:
            return stored_spec(self.layout)
        return self.layout.partition_spec()

    def from_typed(self, leaf: Any) -> Any:
        """Without the unreduced or reduced type that it may have. No data moves."""
        if not self._is_marked():
            return leaf
        has_terms = Sizes(self.sharding.mesh.shape).count(self.layout.partial) > 1
        run = partial(store, layout=self.layout) if has_terms else lambda x: x
        return self._on_shards(run, self.sharding.spec, self.inner_spec)(leaf)

    def to_typed(self, x: Any) -> Any:
        if not self._is_marked():
            return x
        run = (
            partial(unstore, layout=self.layout) if x.ndim > len(self.value.shape) else lambda x: x
        )
        return self._on_shards(run, self.inner_spec, self.sharding.spec)(x)

    def _is_marked(self) -> bool:
        return bool(self.sharding and (self.sharding.spec.unreduced or self.sharding.spec.reduced))

    def _on_shards(self, run: Callable[[Any], Any], before: Any, after: Any) -> Any:
        mesh = self.sharding.mesh
        return jax.shard_map(run, mesh=mesh, in_specs=before, out_specs=after, check_vma=False)

    def unwrap(self, leaf: Any) -> Any:
        """The array that the program takes. It has an empty value whole, without padding, and a
        sum of one term as a plain value."""
        if not (spec := self.spec):
            return leaf
        if not leaf.size:
            return jnp.zeros(leaf.shape, leaf.dtype)
        one_term = spec.sizes.count(spec.layout.partial) == 1
        return unstore(leaf.storage, spec.layout) if one_term else leaf.storage

    def stored(self, x: Any) -> Any:
        """The array that holds the program's result."""
        if not (spec := self.spec):
            return x
        shape = stored_shape(spec.shape, spec.layout, spec.sizes)
        return x.reshape(shape) if x.size else jnp.zeros(shape, x.dtype)

    def wrap(self, stored: Any) -> Any:
        return DistTensor.tree_unflatten(self.spec, [stored]) if self.spec else stored


def place(
    leaves: Sequence[Any], placements: Sequence[Placement], which: Collection[int]
) -> list[Any]:
    """The leaves, with those at these indices moved to their placements."""
    plain = [index for index in which if not placements[index].spec]
    # JAX spreads one process's array over the others' devices, unless that is of keys.
    keys = {i for i in plain if isinstance(leaves[i], jax.Array) and is_key(leaves[i].dtype)}
    data = [jax.random.key_data(leaves[i]) if i in keys else leaves[i] for i in plain]
    arrays = [
        jax.random.wrap_key_data(x, impl=jax.random.key_impl(leaves[i])) if i in keys else x
        for i, x in zip(plain, jax.device_put(data, [placements[i].sharding for i in plain]))
    ]
    tensors = {i: reshard(leaves[i], spec) for i in which if (spec := placements[i].spec)}
    moved = dict(zip(plain, arrays)) | tensors
    return [moved.get(index, leaf) for index, leaf in enumerate(leaves)]
