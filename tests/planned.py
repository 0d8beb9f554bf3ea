"""A small step whose plan the tests of reports and of plan files share."""

import jax
import jax.numpy as jnp
from jax import P

import shardprop as sp
from tests.helpers import draw

STATE = {
    "layers": [
        {"up": draw(64, 256, seed=i) / 8, "down": draw(256, 64, seed=i) / 16} for i in range(3)
    ],
    "big": draw(256, 256),
}
BATCH = draw(512, 64)
PINS = sp.by_path({"up": P("data", "model"), "down": P("model"), "big": P()}), P("data")


def step(state, x):
    def loss(state):
        h = x
        for layer in state["layers"]:
            hidden = jnp.tanh(h @ layer["up"])
            h = hidden @ layer["down"]
        return (h**2).mean() + state["big"].mean()

    return jax.tree.map(lambda p, g: p - 0.1 * g, state, jax.grad(loss)(state))


def planned(fn=step, **options):
    return sp.jit(fn, **{"mesh": sp.cpu_mesh(data=2, model=4), "in_shardings": PINS} | options)
