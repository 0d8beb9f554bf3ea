"""Specs, their notations, and inference. The recorded answers are PaddlePaddle 3.3.1's."""

import json
from itertools import chain
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AbstractMesh

import shardprop as sp
from tests.paddle_ops import input_dtypes, jax_function

MESH = AbstractMesh((2, 3, 2), ("x", "y", "z"))
RECORDED = [
    json.loads(line)
    for line in Path(__file__)
    .with_name("data")
    .joinpath("paddle_cases.jsonl")
    .read_text()
    .splitlines()
]


def spec(shape, *mapping, **options):
    return sp.TensorSpec(shape, MESH, dims_mapping=mapping or None, **options)


def mappings(specs):
    return [
        (each.dims_mapping, *each.partial) if each.partial else each.dims_mapping for each in specs
    ]


@pytest.mark.parametrize("op", sorted({case["op"] for case in RECORDED}))
def test_paddles_answers(op):
    for case in (case for case in RECORDED if case["op"] == op):
        names = ("x", "y", "z")[: len(case["mesh_shape"])]
        mesh, fn = AbstractMesh(tuple(case["mesh_shape"]), names), jax_function(op, case["attrs"])

        def given(tensor, dtype="float32", mesh=mesh):
            return sp.TensorSpec(
                tensor["shape"], mesh, dims_mapping=tensor["dims_mapping"], dtype=dtype
            )

        inputs = list(map(given, case["inputs"], input_dtypes(op, len(case["inputs"]))))
        if case["direction"] == "forward":
            found = sp.infer_forward(fn, *inputs)
        else:
            found = sp.infer_backward(fn, inputs, list(map(given, case["outputs"])))
        records = [
            [
                {"dims_mapping": s.dims_mapping, "partial": [*map(names.index, s.partial)]}
                for s in side
            ]
            for side in found
        ]
        assert dict(zip(("inputs", "outputs"), records)) == case["expect"], case["id"]


def test_notations():
    one = sp.TensorSpec([8, 6, 12], MESH, P("x", None, ("y", "z")))
    assert one == spec([8, 6, 12], 0, -1, (1, 2)) != spec([8, 6, 12], 0, -1, (2, 1))
    assert (one.dims_mapping, one.sharding_sequence) == ([0, -1, (1, 2)], ["S0", "R", "S12"])
    assert (one.partition_spec, one.partial, one.local_shape(11)) == (
        P("x", None, ("y", "z")),
        (),
        (4, 6, 2),
    )
    assert spec([4], partial=["z", 0]).partial == ("x", "z")


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_local_shapes_divide_by_ceiling(shape):
    mesh = AbstractMesh(shape, ("a", "b")[: len(shape)])
    rows = sp.TensorSpec([6, 8], mesh, P(mesh.axis_names))
    assert [rows.local_shape(rank) for rank in range(4)] == [(2, 8), (2, 8), (2, 8), (0, 8)]


def test_a_freed_axis_is_not_offered_again():
    parts = [spec([96, 32, 32, 24], *m) for m in ([0, -1, 1, -1], [-1, 1, -1, -1], [-1] * 4)]
    ins, outs = sp.infer_backward(lambda x: sp.ops.split(x, 3, 2), [spec([96, 32, 96, 24])], parts)
    assert mappings(ins + outs) == [[0, -1, -1, -1]] * 4


def test_several_axes_on_one_dimension():
    ins, outs = sp.infer_forward(jnp.matmul, spec([4, 12], 0, (2, 1)), spec([12, 5]))
    assert mappings(ins + outs) == [[0, (2, 1)], [(2, 1), -1], ([0, -1], "y", "z")]
    assert mappings(sp.infer_forward(lambda x: x.reshape(2, 6), spec([12], (0, 1)))[1]) == [[0, 1]]


def test_partial_operands():
    summed = spec([4, 6], -1, 1, partial="x")
    for fn, kept in (lambda a: 2 * a.T.T, True), (jnp.exp, False), (lambda a: a * a, False):
        assert (
            mappings(chain(*sp.infer_forward(fn, summed)))
            == [([-1, 1], "x") if kept else [-1, 1]] * 2
        )
    assert mappings(sp.infer_forward(jnp.add, summed, summed)[1]) == [([-1, 1], "x")]
    assert mappings(chain(*sp.infer_forward(jnp.add, summed, spec([4, 6])))) == [[-1, 1]] * 3
    ins, outs = sp.infer_backward(jnp.matmul, [spec([4, 8]), spec([8, 6])], [summed])
    assert mappings(ins + outs) == [[-1, 0], [0, 1], ([-1, 1], "x")]


def test_propagation_runs_both_ways_through_a_whole_function():
    def fn(params, x):
        return jnp.cumsum(jax.nn.relu(x @ params["w"].T + params["b"]), 0)

    ins, outs = sp.infer_forward(
        fn, {"b": spec([6]), "w": spec([6, 4], 1, -1)}, spec([8, 4], 0, -1)
    )
    assert mappings(ins + outs) == [[1], [1, -1], [-1, -1], [-1, 1]]


def test_broadcasting():
    assert all(map(sp.is_broadcastable, [[4, 4, 8], [4, 2, 8], [4, 2, 8]], [[1, 8], [2, 8], [8]]))
    assert not sp.is_broadcastable([4, 2, 8], [4, 8])
    assert sp.broadcast_shape([4, 1, 8], [2, 1]) == (4, 2, 8)
    result = spec([4, 2, 8], 0, 1, -1)
    assert sp.unbroadcast(result, [4, 1, 8]).sharding_sequence == ["S0", "R", "R"]
    assert sp.unbroadcast(result, [2, 8]).sharding_sequence == ["S1", "R"]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: sp.broadcast_shape([4, 2, 8], [4, 8]),
            r"\[4, 2, 8\] and \[4, 8\] do not broadcast",
        ),
        (lambda: sp.unbroadcast(spec([1, 8]), [4, 8]), r"\[4, 8\] does not broadcast to \[1, 8\]"),
        (lambda: spec([4, 8], 0), r"1 entries, but the shape \[4, 8\]"),
        (lambda: spec([4, 8], 0, 0), r"\(0, 0\) uses the axis 'x' twice"),
        (lambda: spec([4], 0, partial="x"), "'x' twice"),
        (lambda: spec([4], 3), "no axis 3"),
        (lambda: spec([4]).local_shape(12), "no rank 12"),
        (lambda: sp.infer_forward(jnp.matmul, spec([4, 8]), spec([4, 8])), r"cannot take.*\[4,8\]"),
        (lambda: sp.infer_backward(jnp.exp, [spec([4])], [spec([5])]), r"shapes \[\(4,\)\]"),
        (lambda: sp.infer_forward(jnp.exp, 3), "takes TensorSpecs"),
    ],
)
def test_errors_give_the_values(attempt, message):
    with pytest.raises(sp.ShardingError, match=message):
        attempt()
