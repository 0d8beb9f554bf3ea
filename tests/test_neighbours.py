"""Indexing that only reaches an element's neighbours must send only the shards' edges."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from tests.helpers import SHARDS_EAGERLY, draw, kinds, run

GRID, ROWS = draw(64, 32), np.arange(64)
EDGES = 4 * (16 + 16) * GRID.itemsize  # twice around a shard
SLOW_LINKS = dataclasses.replace(SHARDS_EAGERLY, link_bandwidth=1e6)


def laplacian(u, mode):
    p = jnp.pad(u, 1, mode)
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u


CASES = {
    "rows that wrap": lambda u: u[(jnp.arange(64) + 1) % 64],
    "rows that clip": lambda u: u[np.clip(ROWS - 1, 0, 63)],
    "their gradient": jax.grad(lambda u: (u[np.clip(ROWS - 1, 0, 63)] * u).sum()),
    "rows and columns": lambda u: u[(ROWS[:, None] + 1) % 64, (np.arange(32) - 1) % 32],
    "every other row": lambda u: u.at[::2].set(u[1::2]),
    "red and black": lambda u: u.at[1:-1:2, 1:-1:2].add(u[2::2, 1:-1:2]),
}


def planned(fn, mesh):
    spec = P("x", "y")
    return run(fn, GRID, mesh=mesh, in_shardings=spec, out_shardings=spec, hardware=SLOW_LINKS)


@pytest.mark.parametrize("name", CASES)
def test_only_edges_are_sent(name, cpu_mesh):
    assert planned(CASES[name], cpu_mesh(x=4, y=2)).wire_bytes <= EDGES


@pytest.mark.parametrize("mode", ["constant", "wrap", "reflect", "edge"])
def test_a_padded_stencil_takes_one_halo_from_each_side(mode, cpu_mesh):
    plan = planned(lambda u: laplacian(u, mode), cpu_mesh(x=4, y=2))
    assert kinds(plan) == ["permute"] * 4


@pytest.mark.parametrize("rows", [ROWS + 3, ROWS - 70, ROWS[::-1], ROWS // 2, ROWS[:60] % 30])
def test_other_constant_indices_keep_their_meaning(rows, cpu_mesh):
    def fn(u):
        read = u.at[rows].get(mode="fill", fill_value=7)
        return u.at[rows].add(read) + read.sum(0)

    planned(fn, cpu_mesh(x=4, y=2))


@pytest.mark.parametrize("steps", [1, 4, 5])
@pytest.mark.parametrize("size", [64, 1 << 18])
def test_a_stencil_loop_of_any_length(cpu_mesh, size, steps):
    def fn(u):
        def step(u, _):
            return (jnp.roll(u, 1) + 2 * jnp.roll(u, -1)) / 3, u.max()

        return jax.lax.scan(step, u, length=steps)

    run(fn, draw(size), mesh=cpu_mesh(x=8), in_shardings=P("x"), hardware=SHARDS_EAGERLY)
