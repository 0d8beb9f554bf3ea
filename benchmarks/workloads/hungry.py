"""Small programs, written plainly, whose activations take far more memory than their state."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def weights(shapes):
    normal = np.random.default_rng(0).normal
    draw = lambda shape: np.float32(normal(size=shape) / shape[-2] ** 0.5)  # noqa: E731
    return jax.tree.map(draw, shapes, is_leaf=lambda x: isinstance(x, tuple))


def tokens(shape, count):
    return np.random.default_rng(1).integers(count, size=shape, dtype="int32")


def norm(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def attention(x, p):
    q, k, v = ((x @ p[name]).reshape(*x.shape[:2], 4, -1) for name in "qkv")
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p["o"]


def experts(x, p):
    """Each sequence fills its own slots of each expert, and what overflows is dropped."""
    (rows, length, width), count = x.shape, p["up"].shape[0]
    gates, chosen = lax.top_k(jax.nn.softmax(x @ p["router"]), 1)
    queue = jnp.cumsum(jax.nn.one_hot(chosen[..., 0], count, dtype=int), 1) - 1
    room = 2 * length // count
    place = jnp.take_along_axis(queue, chosen, 2)
    slot = jnp.where(place < room, chosen * room + place, count * room)[..., 0]
    fill = lambda x, slot: jnp.zeros((count * room, width)).at[slot].set(x, mode="drop")  # noqa: E731
    slots = jax.vmap(fill)(x, slot).reshape(rows, count, room, width)
    hidden = jax.nn.gelu(jnp.einsum("becd,edf->becf", slots, p["up"]))
    slots = jnp.einsum("becf,efd->becd", hidden, p["down"]).reshape(rows, -1, width)
    return gates * jax.vmap(lambda y, slot: y.at[slot].get(mode="fill", fill_value=0))(slots, slot)


def language_model(scanned=True, expert_count=0, rows=16, length=64, layers=4, words=512, width=32):
    """With dropout, and a mean over the tokens that a mask leaves."""
    each = (expert_count,) * bool(expert_count)
    layer = dict.fromkeys("qkvo", (width, width))
    layer |= {"up": (*each, width, 4 * width), "down": (*each, 4 * width, width)}
    layer |= {"router": (width, expert_count)} if expert_count else {}
    stack = {name: (layers, *shape) for name, shape in layer.items()}
    params = weights({"embed": (words, width), "layers": stack if scanned else [layer] * layers})

    def block(x, pair):
        p, key = pair
        x += attention(norm(x), p)
        y = experts(norm(x), p) if expert_count else jax.nn.gelu(norm(x) @ p["up"]) @ p["down"]
        return x + jnp.where(jax.random.bernoulli(key, 0.9, y.shape), y, 0), None

    def loss(params, text, key):
        x, keys = params["embed"][text], jax.random.split(key, layers)
        if scanned:
            x, _ = lax.scan(block, x, (params["layers"], keys))
        else:
            for pair in zip(params["layers"], keys):
                x, _ = block(x, pair)
        scores = jax.nn.log_softmax(norm(x) @ params["embed"].T)
        picked = jnp.take_along_axis(scores, jnp.roll(text, -1, 1)[..., None], -1)[..., 0]
        return -jnp.where(text > 5, picked, 0).sum() / (text > 5).sum()

    return jax.value_and_grad(loss), (params, tokens((rows, length), words), jax.random.key(0))


def training(gradient, args):
    """A step of gradient descent on a `language_model`, with new dropout each time."""

    def step(state, text):
        params, key = state
        loss, grads = gradient(params, text, key)
        return (
            jax.tree.map(lambda w, g: w - 0.1 * g, params, grads),
            jax.random.split(key)[0],
        ), loss

    params, text, key = args
    return step, ((params, key), text)


def unet(batch_norm=False):
    channels = [(3, 8), (8, 8), (8, 16), (16, 16), (16, 16), (32, 16), (16, 8), (16, 8), (8, 3)]
    params = weights([(3, 3, *pair) for pair in channels])

    def conv(x, w):
        y = lax.conv_general_dilated(
            x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return jax.nn.silu(jax.nn.standardize(y, (0, 1, 2) if batch_norm else (1, 2)))

    def loss(params, images):
        w, x, skips = iter(params), images, []
        for _ in range(2):
            skips.append(x := conv(conv(x, next(w)), next(w)))
            x = x[:, ::2, ::2]
        x = conv(x, next(w))
        for skip in reversed(skips):
            x = jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skip], -1)
            x = conv(conv(x, next(w)), next(w))
        return ((x - images) ** 2).mean()

    return jax.value_and_grad(loss), (params, np.random.default_rng(2).random((32, 32, 32, 3), "f"))


def simulation(steps=100):
    """Reaction and diffusion, differentiated in its first state and in its rate."""

    def loss(u, rate):
        def step(u, _):
            around = sum(jnp.roll(u, shift, dim) for shift in (-1, 1) for dim in (0, 1))
            return u + 0.1 * (around - 4 * u) + rate * u * (1 - u), None

        return (lax.scan(step, u, length=steps)[0] ** 2).mean()

    first = np.random.default_rng(3).random((128, 64), "f")
    return jax.value_and_grad(loss, (0, 1)), (first, np.float32(0.01))


def all_pairs(count=1024):
    def energy(x):
        squares = ((x[:, None] - x[None]) ** 2).sum(-1)
        return (jnp.exp(-squares) * lax.rsqrt(squares + 1)).sum()

    return jax.value_and_grad(energy), (
        np.random.default_rng(4).normal(size=(count, 3)).astype("f"),
    )


def long_attention():
    """One sequence, so that there is no batch to cut."""
    params = weights(dict.fromkeys("qkvo", (32, 32)))
    x = np.random.default_rng(5).normal(size=(1, 1024, 32)).astype("f")
    return attention, (x, params)
