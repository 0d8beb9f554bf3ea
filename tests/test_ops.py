import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import shardprop as sp
from tests.helpers import SHARDS_EAGERLY, draw
from tests.test_tensors import sharded_specs


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "p", "q"),
    [
        ((32, 64), (64, 32), 1, 1),
        ((4, 8, 64), (64, 4, 8), 2, 1),
        ((4, 8, 8, 8), (8, 8, 4, 8), 2, 2),
        ((4, 2, 6), (4, 3, 2), 1, 2),
    ],
)
def test_mul_and_its_gradients_in_every_layout(cpu_mesh, x_shape, y_shape, p, q):
    mesh, x, y, weights = (
        cpu_mesh(x=2, y=2),
        draw(*x_shape),
        draw(*y_shape, seed=1),
        draw(*x_shape[:p], *y_shape[q:], seed=2),
    )
    a, b = x.reshape(math.prod(x_shape[:p]), -1), y.reshape(math.prod(y_shape[:q]), -1)
    g = weights.reshape(len(a), -1)
    want = (a @ b).reshape(weights.shape), (g @ b.T).reshape(x_shape), (a.T @ g).reshape(y_shape)

    def fn(x, y):
        product, pull_back = jax.vjp(lambda x, y: sp.ops.mul(x, y, p, q), x, y)
        return product, *pull_back(weights)

    def layouts(shape):
        even = (
            s.partition_spec for s in sharded_specs(shape, mesh) if s.layout.divides(shape, s.sizes)
        )
        return [P(), *dict.fromkeys(even)]

    # Each operand takes each of its layouts; the validator covers every way to run the product.
    xs, ys = layouts(x_shape), layouts(y_shape)
    for i in range(max(len(xs), len(ys))):
        ins = xs[i % len(xs)], ys[-i % len(ys)]
        sp.testing.assert_matches(
            sp.jit(fn, mesh=mesh, in_shardings=ins, hardware=SHARDS_EAGERLY)(x, y), want
        )
    sp.testing.check_rule(lambda x, y: sp.ops.mul(x, y, p, q), x, y)


@pytest.mark.parametrize(
    ("sections", "axis", "cuts"), [(3, 1, 3), ([1, -1, 2], -1, [1, 4]), ([4, 0], -2, [4])]
)
def test_split(cpu_mesh, sections, axis, cuts):
    x = draw(4, 6)
    planned = sp.jit(
        lambda x: sp.ops.split(x, sections, axis), mesh=cpu_mesh(x=2, y=2), in_shardings=P("x", "y")
    )
    sp.testing.assert_matches(planned(x), np.split(x, cuts, axis))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: sp.ops.mul(x, x), r"\[4, 6\] and \[4, 6\].*6 columns cannot multiply 4 rows"),
        (lambda x: sp.ops.mul(x, x, 2), "num_col_dims 2 and 1"),
        (lambda x: sp.ops.split(x, [1, 2]), r"\[1, 2\].*add up to 4"),
        (lambda x: sp.ops.split(x, [5, -1]), "add up to 4"),
        (lambda x: sp.ops.split(x, 3), "must divide 4"),
        (lambda x: sp.ops.split(x, 2, 2), "from -2 to 1"),
    ],
)
def test_errors_give_the_values(attempt, message):
    with pytest.raises(sp.ShardingError, match=message):
        attempt(jnp.ones((4, 6)))


def test_products_with_their_dimensions_in_any_order(cpu_mesh):
    rng, cases = np.random.default_rng(0), []
    for _ in range(60):
        sizes = dict(zip("abijklmn", rng.choice([0, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5], 8)))
        batch, rows, summed, columns = (
            pair[: rng.integers(3)] for pair in ("ab", "ij", "kl", "mn")
        )
        x, y = ([*rng.permutation([*batch, *summed, *free])] for free in (rows, columns))
        numbers = [[[each.index(d) for d in dims] for each in (x, y)] for dims in (summed, batch)]
        cases.append((numbers, [draw(*(sizes[d] for d in each)) for each in (x, y)]))

    def fn(operands):
        return [jax.lax.dot_general(*xy, numbers) for xy, (numbers, _) in zip(operands, cases)]

    operands = [xy for _, xy in cases]
    planned = sp.jit(fn, mesh=cpu_mesh(x=2), hardware=SHARDS_EAGERLY)
    sp.testing.assert_matches(planned(operands), jax.jit(fn)(operands))
