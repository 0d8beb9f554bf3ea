"""Random stacks of layers, which give the rewrites for overlap something to work on."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.programs import MESHES, Program


def mlp(h, up, down):
    return jnp.tanh(h @ up) @ down + h


def tied(h, up, down):
    return jnp.sin(h @ up) @ (up.T + down)


def gated(h, up, down):
    return (jnp.tanh(h @ up) * (h @ down.T)) @ down


def normed(h, up, down):
    return mlp(h / (1 + (h**2).mean(0)), up, down)


def shifted(h, up, down):
    return mlp(jnp.cos(jnp.roll(h, 1, 0) - h), up, down)


def branching(h, up, down):
    return lax.cond(h.shape[0] > up.sum(), mlp, tied, h, up, down)


def repeated(h, up, down):
    return lax.scan(lambda h, _: (tied(h, up, down), None), h, length=2)[0]


class Layered(Program):
    """Its arguments are an activation and two stacks of weights."""

    def __init__(self, rng):
        self.rng, self.mesh = rng, dict(zip("xyz", rng.choice(MESHES)))
        rows, width, wide = (rng.choice([8, 16, 24, 30, 48, 96]) for _ in range(3))
        stack = rng.choice([(1,), (2,), (3,), (4,), (5,), (8,), (2, 3), (3, 2)])
        shapes = (rows, width), (*stack, width, wide), (*stack, wide, width)
        normal = np.random.default_rng(rng.randrange(2**32)).normal
        self.args = [(None, np.float32(normal(size=s) / max(width, wide) ** 0.5)) for s in shapes]
        self.layer = rng.choice([mlp, tied, gated, normed, shifted, branching, repeated])
        self.remat, self.differentiate, self.reverse = (rng.random() < 0.6 for _ in range(3))
        self.unroll = rng.choice([1, 1, 1, 2, 3, "in Python"])
        self.pin = self.spec(2) if rng.random() < 0.5 else None

    def __str__(self):
        return str(vars(self) | {"args": [x.shape for _, x in self.args]})

    def function(self, constrain):
        def layer(h, weights):
            if weights[0].ndim > 2:
                return through(h, weights)
            h = self.layer(h, *weights)
            if constrain and self.pin:
                h = lax.with_sharding_constraint(h, self.pin)
            return h, h.mean(0)

        def through(h, weights):
            body = jax.checkpoint(layer) if self.remat else layer
            if self.unroll != "in Python":
                return lax.scan(body, h, weights, reverse=self.reverse, unroll=self.unroll)
            for each in zip(*weights):
                h, means = body(h, each)
            return h, means

        def loss(h, *weights):
            h, means = through(h, weights)
            return (h**2).mean() + means.mean(), means

        gradient = partial(jax.grad, argnums=(1, 2), has_aux=True)
        return gradient(loss) if self.differentiate else loss


def dropped(h, up, down):
    return jnp.where(jax.random.bernoulli(jax.random.key(1), 0.7, h.shape), mlp(h, up, down), h)


def grouped(h, up, down):
    """Its rows are split and merged."""
    pairs = jax.nn.softmax((h @ up).reshape(len(h), 2, -1))
    return (pairs.reshape(2 * len(h), -1) * 3).reshape(len(h), -1) @ down + h


def chosen(h, up, down):
    return h + jnp.cumsum(down[(h @ up > 0).sum(1) % len(down)], 1)


class Staged(Layered):
    """Its layers leave the rows apart."""

    def __init__(self, rng):
        super().__init__(rng)
        while self.args[1][1].shape[0] < 3:
            super().__init__(rng)
        self.layer = rng.choice([mlp, tied, gated, repeated, dropped, grouped, chosen])
        self.pin = None
