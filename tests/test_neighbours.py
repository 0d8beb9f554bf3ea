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


REACTIONS = {
    "sin": jnp.sin,
    "power": lambda u: jnp.abs(u) ** 1.5,
    "erf": jax.lax.erf,
    "where": lambda u: jnp.where(u > 0, u, 0),
    "clip": lambda u: jnp.clip(u, -1, 1),
    "softplus": jax.nn.softplus,
    "casts": lambda u: jnp.floor(u).astype(int).astype(u.dtype),
    "logic": lambda u: (u > 0) & (u < 1),
}


def reaction_diffusion(u, reaction):
    inner = u[1:-1, 1:-1]
    diffusion = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner
    return u.at[1:-1, 1:-1].set(inner + reaction(diffusion) + reaction(inner))


@pytest.mark.parametrize("name", REACTIONS)
def test_any_elementwise_update_sends_only_the_stencils_halos(name, cpu_mesh):
    plan = planned(lambda u: reaction_diffusion(u, REACTIONS[name]), cpu_mesh(x=4, y=2))
    assert kinds(plan) == ["permute"] * 4 and plan.wire_bytes == EDGES / 2


@pytest.mark.parametrize(
    "other",
    [
        lambda u: jnp.cumsum(u, 0),
        lambda u: jnp.sort(u, 1),
        lambda u: u[::-1],
        lambda u: u - u.mean(0),
        lambda u: u * jnp.arange(u.shape[1]),
    ],
)
def test_what_is_not_elementwise_stays_out_of_the_grids_frame(other, cpu_mesh):
    planned(lambda u: reaction_diffusion(u, other), cpu_mesh(x=4, y=2))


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
