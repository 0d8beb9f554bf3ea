"""Distributed tensors, and moves between any two layouts."""

import itertools
import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P
from jax.sharding import AbstractMesh, Mesh

import shardprop as sp
from tests.helpers import draw

SHAPES = [(4,), (5,), (2, 2), (4, 2), (2, 3), (2, 2, 2)]


def make_mesh(shape, first=0):
    devices = np.array(jax.devices()[first : first + math.prod(shape)]).reshape(shape)
    return Mesh(devices, ("x", "y", "z")[: len(shape)])


@st.composite
def specs(draw_one, shape, mesh):
    dims, partial = [[] for _ in shape], []
    for axis in draw_one(st.permutations(mesh.axis_names)):
        draw_one(st.sampled_from([*dims, *dims, partial, []])).append(axis)
    return sp.TensorSpec(shape, mesh, P(*(tuple(axes) or None for axes in dims)), partial=partial)


def assert_holds(tensor, whole):
    """Worked out from each device's own shard, with nothing of shardprop's but `local`."""
    spec, sizes = tensor.spec, tensor.spec.mesh.shape
    terms = {}
    for rank, place in enumerate(itertools.product(*map(range, sizes.values()))):
        at, box = dict(zip(sizes, place)), []
        for size, axes in zip(spec.shape, map(jax.tree.leaves, spec.partition_spec)):
            block = -(-size // math.prod(sizes[axis] for axis in axes))
            index = (
                np.ravel_multi_index([at[a] for a in axes], [sizes[a] for a in axes]) if axes else 0
            )
            box.append(slice(index * block, (index + 1) * block))
        assert tensor.local(rank).shape == spec.local_shape(rank) == whole[tuple(box)].shape
        group = tuple(index for axis, index in at.items() if axis not in spec.partial)
        terms.setdefault(group, (tuple(box), []))[1].append(np.asarray(tensor.local(rank)))
    for box, parts in terms.values():
        np.testing.assert_array_equal(sum(parts), whole[box])


def unequal_terms(tensor):
    """The same sum, but with a different term, of either sign, on each device."""
    count = tensor.storage.shape[-1] if tensor.spec.partial else 1
    noise = 2 * np.arange(count, dtype=tensor.dtype) - (count - 1) if tensor.spec.partial else 0
    return jax.tree.map(lambda x: jax.device_put(np.asarray(x) + noise, x.sharding), tensor)


@settings(max_examples=150)
@given(st.data())
def test_reshard_between_any_two_layouts(data):
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 4, 6, 7, 8, 8, 9, 12, 16]), max_size=3))
    mesh = other = make_mesh(data.draw(st.sampled_from(SHAPES)))
    if data.draw(st.integers(0, 4)) == 0:
        sizes = data.draw(st.sampled_from(SHAPES))
        other = make_mesh(sizes, data.draw(st.integers(0, 8 - math.prod(sizes))))
    source, target = data.draw(specs(shape, mesh)), data.draw(specs(shape, other))
    whole = np.arange(math.prod(shape), dtype="f4").reshape(shape)
    moved = sp.reshard(unequal_terms(sp.DistTensor(whole, source)), target)
    assert moved.spec == target
    assert_holds(moved, whole)
    sp.testing.assert_matches(moved, whole)


def sharded_specs(shape, mesh, every_axis=False):
    for order in itertools.permutations(mesh.axis_names):
        for places in itertools.product(range(len(shape) + (not every_axis)), repeat=len(order)):
            dims = [
                tuple(a for a, p in zip(order, places) if p == d) or None for d in range(len(shape))
            ]
            if any(dims):
                yield sp.TensorSpec(shape, mesh, P(*dims))


@pytest.mark.parametrize("shape", [(16, 16), (22,), (23, 9)])
@pytest.mark.parametrize("sizes", [(4, 2), (2, 2, 2)])
def test_a_sharded_move_never_holds_the_whole(shape, sizes):
    from shardprop.tensor.dist_tensor import steps_between

    for source, target in itertools.product(set(sharded_specs(shape, make_mesh(sizes))), repeat=2):
        for step in steps_between(source, target):
            assert math.prod(step.target.local_shape(shape, source.sizes)) < math.prod(shape)


@pytest.mark.parametrize(
    ("shape", "mesh", "mapping", "rank", "local"),
    [
        ([6, 8], (4,), [-1, 0], 1, (6, 2)),
        ([6, 8], (4,), [0, -1], 1, (2, 8)),
        ([6, 8, 4], (6,), [0, -1, -1], 0, (1, 8, 4)),
        ([6, 12], (4, 2), [1, 0], 7, (3, 3)),
    ],
)
def test_from_replicated_nothing_is_sent(shape, mesh, mapping, rank, local):
    source, target = (
        sp.TensorSpec(shape, make_mesh(mesh), dims_mapping=m) for m in (None, mapping)
    )
    assert sp.reshard(sp.DistTensor(draw(*shape), source), target).local(rank).shape == local
    assert [(step.kind, step.wire_bytes) for step in sp.reshard_steps(source, target)] == [
        ("slice", 0)
    ]


def test_between_meshes():
    source, target = (
        sp.TensorSpec([6, 8], make_mesh((4,))),
        sp.TensorSpec([6, 8], make_mesh((4,), 2), dims_mapping=[-1, 0]),
    )
    moved = sp.reshard(sp.DistTensor(draw(6, 8), source), target)
    assert_holds(moved, draw(6, 8))
    assert moved.local(0).devices() == {jax.devices()[2]}
    assert "transfer" in [step.kind for step in sp.reshard_steps(source, target)]


def test_replicas_fetch_a_part_each_instead_of_taking_many_rounds():
    mesh = AbstractMesh((64, 2), ("x", "y"))
    steps = sp.reshard_steps(*(sp.TensorSpec([1024, 8], mesh, P(axis)) for axis in "xy"))
    assert [step.kind for step in steps] == ["permute", "all_gather"]
    assert sum(step.wire_bytes for step in steps) == 512 * 8 * 4


@pytest.mark.parametrize(
    ("source", "target", "kind", "sent"),
    [
        ({"spec": P("x")}, {}, "all_gather", 192),
        ({"spec": P("x")}, {"spec": P(None, "x")}, "all_to_all", 48),
        ({"partial": "x"}, {}, "all_reduce", 384),
        ({"partial": "x"}, {"spec": P("x")}, "reduce_scatter", 192),
        ({}, {"partial": "x"}, "mask", 0),
        ({"spec": P(("x", "y"))}, {"spec": P(("y", "x"))}, "permute", 32),
    ],
)
def test_steps_are_what_xla_runs(source, target, kind, sent):
    source, target = (sp.TensorSpec([8, 8], make_mesh((4, 2)), **side) for side in (source, target))
    assert [(step.kind, step.wire_bytes) for step in sp.reshard_steps(source, target)] == [
        (kind, sent)
    ]
    compiled = (
        jax.jit(lambda x: sp.reshard(x, target)).lower(sp.DistTensor(draw(8, 8), source)).compile()
    )
    assert [(each.kind, each.wire_bytes) for each in sp.audit(compiled).collectives] == [
        (kind, sent)
    ] * bool(sent)


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "complex64"])
def test_other_dtypes(dtype):
    rows, columns = (
        sp.TensorSpec([7, 5], make_mesh((2, 2)), spec) for spec in (P(("x", "y")), P("y", "x"))
    )
    sp.testing.assert_matches(
        sp.reshard(sp.DistTensor(draw(7, 5, dtype=dtype), rows), columns),
        draw(7, 5, dtype=dtype),
        0,
    )


def test_a_tensor_describes_itself():
    spec = sp.TensorSpec([3, 4], make_mesh((1,)), dtype="float16")
    tensor, empty = sp.DistTensor(np.ones((3, 4), "float16"), spec), sp.DistTensor(None, spec)
    assert (tensor.size, tensor.shape, tensor.dtype, tensor.local(0).shape) == (
        12,
        (3, 4),
        "float16",
        (3, 4),
    )
    assert tensor.initialized and not empty.initialized and empty.size == 12
    for ask in (
        empty.full,
        lambda: empty.local(0),
        lambda: sp.reshard(empty, spec),
        lambda: sp.jit(abs)(empty),
    ):
        with pytest.raises(sp.ShardingError, match="holds no data"):
            ask()
    with pytest.raises(sp.ShardingError, match=r"shape \[4, 3\] cannot take"):
        sp.DistTensor(np.ones((4, 3)), spec)
