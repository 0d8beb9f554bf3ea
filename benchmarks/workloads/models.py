"""Eight everyday workloads, written without sharding constraints, with the usual layouts.

Uniform [0, 1) weights are nearly rank one, and a random Adam state hides the gradient, so the
models sample a real initialisation instead. Momentum starts at zero: after one step it is a
multiple of the gradient, which makes it the leaf to compare when checking a partitioning.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from benchmarks.workloads.case import Case, case

Tree = Any
Rules = dict[str, P]  # regular expression on a leaf's path -> its spec; the first match wins


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def layout(tree: Tree, rules: Rules) -> Tree:
    def pick(path: Any, _: Any) -> P:
        return next((s for pattern, s in rules.items() if re.search(pattern, path_name(path))), P())

    return jax.tree.map_with_path(pick, tree)


def sampler(make_args: Callable[[], tuple[Tree, ...]]) -> Callable[[], tuple[Tree, ...]]:
    return lambda: jax.device_get(jax.jit(make_args)())


def train_case(
    step: Callable[[Tree, Tree], tuple[Tree, Array]],
    make_args: Callable[[], tuple[Tree, Tree]],
    mesh: dict[str, int],
    rules: Rules,
    batch_spec: P,
    int_limit: int,
) -> Case:
    args = jax.eval_shape(make_args)
    specs = layout(args[0], rules)
    return Case(
        step,
        args,
        mesh,
        in_specs=(specs, batch_spec),
        out_specs=(specs, P()),
        donate_argnums=(0,),
        int_limit=int_limit,
        sample_args=sampler(make_args),
    )


def new_state(params: Tree, tx: optax.GradientTransformation) -> Tree:
    """Adam's second moment starts above zero, or the first update would be sign(gradient)."""
    opt = jax.tree.map_with_path(
        lambda path, x: x + 1e-6 if "nu" in path_name(path).split("/") else x, tx.init(params)
    )
    return {"params": params, "opt": opt}


def update(state: Tree, grads: Tree, tx: optax.GradientTransformation) -> Tree:
    updates, opt = tx.update(grads, state["opt"], state["params"])
    return {**state, "params": optax.apply_updates(state["params"], updates), "opt": opt}


def train_step(
    loss_fn: Callable[[Tree, Tree], Array], tx: optax.GradientTransformation
) -> Callable[[Tree, Tree], tuple[Tree, Array]]:
    def step(state: Tree, batch: Tree) -> tuple[Tree, Array]:
        loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch)
        return update(state, grads, tx), loss

    return step


def initialise(shapes: Tree) -> Tree:
    """Ones for leaves named `*scale`, zeros for `*bias`, LeCun normal for the rest."""
    leaves, treedef = jax.tree.flatten_with_path(shapes, lambda x: isinstance(x, tuple))

    def draw(seed: int, name: str, shape: tuple[int, ...]) -> Array:
        if name.endswith(("scale", "bias")):
            return jnp.full(shape, name.endswith("scale"), jnp.float32)
        fan_in = shape[-1] if name.endswith("embed") else shape[-2]
        return jax.random.normal(jax.random.key(seed), shape) * fan_in**-0.5

    return treedef.unflatten(draw(i, path_name(p), shape) for i, (p, shape) in enumerate(leaves))


def random_ints(shape: tuple[int, ...], limit: int) -> Array:
    return jax.random.randint(jax.random.key(1001), shape, 0, limit)


def random_floats(shape: tuple[int, ...], seed: int = 1002) -> Array:
    return jax.random.normal(jax.random.key(seed), shape)


def text_batch(shape: tuple[int, ...], vocab: int) -> Tree:
    tokens = random_ints((*shape[:-1], shape[-1] + 1), vocab)
    return {"inputs": tokens[..., :-1], "targets": tokens[..., 1:]}


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@case
def mlp_data_parallel() -> Case:
    batch, sizes, tx = 4096, (784, 512, 512, 10), optax.sgd(0.1, momentum=0.9)

    def loss_fn(params: Tree, batch: Tree) -> Array:
        x = batch["x"]
        for layer in params[:-1]:
            x = jax.nn.gelu(x @ layer["w"] + layer["bias"])
        return cross_entropy(x @ params[-1]["w"] + params[-1]["bias"], batch["y"])

    def make_args() -> tuple[Tree, Tree]:
        params = initialise([{"w": (m, n), "bias": (n,)} for m, n in zip(sizes, sizes[1:])])
        data = {"x": random_floats((batch, sizes[0])), "y": random_ints((batch,), sizes[-1])}
        return new_state(params, tx), data

    return train_case(train_step(loss_fn, tx), make_args, {"data": 8}, {}, P("data"), sizes[-1])


# GPT-2


def layer_norm(p: Tree, x: Array) -> Array:
    return jax.nn.standardize(x, axis=-1) * p["scale"] + p["bias"]


def dense(p: Tree, x: Array) -> Array:
    return x @ p["w"] + p["bias"]


def gpt_attention(p: Tree, x: Array, heads: int) -> Array:
    batch, seq, width = x.shape
    qkv = dense(p["qkv"], layer_norm(p["ln1"], x))
    q, k, v = (t.reshape(batch, seq, heads, -1) for t in jnp.split(qkv, 3, axis=-1))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(jnp.tril(jnp.ones((seq, seq), bool)), scores, -1e30))
    return dense(p["proj"], jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(batch, seq, width))


def gpt_loss(params: Tree, batch: Tree, heads: int) -> Array:
    x = params["embed"][batch["inputs"]] + params["pos_embed"]
    for p in params["layers"]:
        x += gpt_attention(p, x, heads)
        x += dense(p["down"], jax.nn.gelu(dense(p["up"], layer_norm(p["ln2"], x))))
    return cross_entropy(layer_norm(params["ln"], x) @ params["embed"].T, batch["targets"])


def gpt_params(layers: int, width: int, vocab: int, seq: int, experts: int = 0) -> Tree:
    def linear(m: int, n: int) -> Tree:
        return {"w": (m, n), "bias": (n,)}

    norm, ffn = {"scale": (width,), "bias": (width,)}, 4 * width
    layer = {"ln1": norm, "ln2": norm, "qkv": linear(width, 3 * width)}
    layer["proj"] = linear(width, width)
    if experts:
        layer["router"] = (width, experts)
        layer["experts"] = {"up": (experts, width, ffn), "down": (experts, ffn, width)}
    else:
        layer |= {"up": linear(width, ffn), "down": linear(ffn, width)}
    return initialise(
        {"embed": (vocab, width), "pos_embed": (seq, width), "layers": [layer] * layers, "ln": norm}
    )


@case
def gpt_megatron() -> Case:
    """Tensor parallel. A device's quarter of the fused QKV is not its quarter of the heads."""
    width, vocab, batch, seq, tx = 192, 4096, 16, 128, optax.adamw(1e-3, weight_decay=0.1)

    def make_args() -> tuple[Tree, Tree]:
        return new_state(gpt_params(2, width, vocab, seq), tx), text_batch((batch, seq), vocab)

    rules = {
        "/embed$": P("model", None),
        "(qkv|up)/w$": P(None, "model"),
        "(qkv|up)/bias$": P("model"),
        "(proj|down)/w$": P("model", None),
    }
    step = train_step(partial(gpt_loss, heads=4), tx)
    return train_case(step, make_args, {"data": 2, "model": 4}, rules, P("data"), vocab)


@case
def gpt_grad_accum() -> Case:
    """ZeRO-1: parameters replicated, Adam's moments sharded, four micro-batches a step."""
    width, vocab, micro, batch, seq, tx = 128, 2048, 4, 16, 64, optax.adamw(1e-3)

    def step(state: Tree, batches: Tree) -> tuple[Tree, Array]:
        def accumulate(total: Tree, batch: Tree) -> tuple[Tree, Array]:
            loss, grads = jax.value_and_grad(gpt_loss)(state["params"], batch, heads=4)
            return jax.tree.map(jnp.add, total, grads), loss

        total, losses = lax.scan(accumulate, jax.tree.map(jnp.zeros_like, state["params"]), batches)
        return update(state, jax.tree.map(lambda g: g / micro, total), tx), losses.mean()

    def make_args() -> tuple[Tree, Tree]:
        params = gpt_params(2, width, vocab, seq)
        return new_state(params, tx), text_batch((micro, batch, seq), vocab)

    return train_case(
        step, make_args, {"data": 8}, {"/(mu|nu)/": P("data")}, P(None, "data"), vocab
    )


def moe_layer(p: Tree, x: Array, capacity: int) -> tuple[Array, Array]:
    """GShard top-2 routing, one group per sequence. Returns the output and the balancing loss."""
    groups, seq, experts = *x.shape[:2], p["router"].shape[1]
    probs = jax.nn.softmax(x @ p["router"])
    gates, chosen = lax.top_k(probs, 2)
    gates /= gates.sum(-1, keepdims=True)
    mask = jax.nn.one_hot(chosen, experts, dtype=jnp.int32)
    queue = jnp.cumsum(mask.reshape(groups, seq * 2, experts), axis=1).reshape(mask.shape)
    slots = jax.nn.one_hot(queue * mask - 1, capacity)  # all zero if not chosen or over capacity
    inputs = jnp.einsum("gsec,gsd->egcd", slots.sum(2), x)
    hidden = jax.nn.gelu(jnp.einsum("egcd,edf->egcf", inputs, p["experts"]["up"]))
    outputs = jnp.einsum("egcf,efd->egcd", hidden, p["experts"]["down"])
    combine = (gates[..., None, None] * slots).sum(2)
    balance = experts * jnp.sum(mask.mean((0, 1, 2)) * probs.mean((0, 1)))
    return jnp.einsum("gsec,egcd->gsd", combine, outputs), balance


@case
def moe_expert_parallel() -> Case:
    """The batch is split over both axes, the eight experts over one; capacity factor 1.25."""
    width, vocab, batch, seq, experts, tx = 128, 2048, 32, 64, 8, optax.adamw(1e-3)

    def loss_fn(params: Tree, batch: Tree) -> Array:
        x, balance = params["embed"][batch["inputs"]] + params["pos_embed"], 0.0
        for p in params["layers"]:
            x += gpt_attention(p, x, heads=4)
            y, aux = moe_layer(p, layer_norm(p["ln2"], x), capacity=int(1.25 * 2 * seq / experts))
            x, balance = x + y, balance + aux
        logits = layer_norm(params["ln"], x) @ params["embed"].T
        return cross_entropy(logits, batch["targets"]) + 0.01 * balance

    def make_args() -> tuple[Tree, Tree]:
        params = gpt_params(2, width, vocab, seq, experts)
        return new_state(params, tx), text_batch((batch, seq), vocab)

    mesh, rules = {"data": 2, "expert": 4}, {"/experts/": P("expert")}
    return train_case(train_step(loss_fn, tx), make_args, mesh, rules, P(("data", "expert")), vocab)


# Llama


def rms_norm(x: Array, scale: Array) -> Array:
    y = x.astype(jnp.float32)
    return (y * lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + 1e-5)).astype(x.dtype) * scale


def rope(x: Array, positions: Array) -> Array:
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 500_000.0 ** (-jnp.arange(half) / half)
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def llama_qkv(p: Tree, x: Array, positions: Array, head_dim: int) -> tuple[Array, Array, Array]:
    h = rms_norm(x, p["attn_scale"])
    q, k, v = ((h @ p[w]).reshape(*x.shape[:2], -1, head_dim) for w in ("wq", "wk", "wv"))
    return rope(q, positions), rope(k, positions), v


def llama_mix(p: Tree, x: Array, q: Array, k: Array, v: Array, positions: Array) -> Array:
    """The rest of a layer: causal grouped-query attention, then SwiGLU."""
    batch, seq, _, head_dim = q.shape
    q = q.reshape(batch, seq, k.shape[2], -1, head_dim)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k).astype(jnp.float32) * head_dim**-0.5
    visible = jnp.arange(k.shape[1]) <= positions[:, None, None, :, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, -1e30)).astype(x.dtype)
    x += jnp.einsum("bhgqk,bkhd->bqhgd", weights, v).reshape(x.shape) @ p["wo"]
    h = rms_norm(x, p["mlp_scale"])
    return x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]


def llama_params(
    layers: int, width: int, kv_width: int, ffn: int, vocab: int, stacked: bool
) -> Tree:
    layer = {
        **dict.fromkeys(("attn_scale", "mlp_scale"), (width,)),
        **dict.fromkeys(("wq", "wo"), (width, width)),
        **dict.fromkeys(("wk", "wv"), (width, kv_width)),
        **dict.fromkeys(("gate", "up"), (width, ffn)),
        "down": (ffn, width),
    }
    stack = {name: (layers, *s) for name, s in layer.items()} if stacked else [layer] * layers
    return initialise(
        {"embed": (vocab, width), "layers": stack, "scale": (width,), "head": (width, vocab)}
    )


def llama_rules(fsdp: str | None, tp: str | None, stacked: bool) -> Rules:
    lead = (None,) * stacked
    return {
        "embed$": P(tp, fsdp),
        "head$": P(fsdp, tp),
        "(wq|wk|wv|gate|up)$": P(*lead, fsdp, tp),
        "(wo|down)$": P(*lead, tp, fsdp),
    }


def llama(
    layers: int,
    width: int,
    heads: int,
    kv_heads: int,
    ffn: int,
    vocab: int,
    batch: int,
    seq: int,
    mesh: dict[str, int],
    scan: bool = True,
    dtype: DTypeLike = jnp.float32,
    checkpoint: bool = True,
) -> Case:
    """A train step with FSDP over "data" and, if the mesh has it, tensor parallelism over "model".

    `dtype` is the compute type; parameters and Adam's moments stay float32. Allocates nothing.
    """
    head_dim = width // heads
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4, b2=0.95, weight_decay=0.1))

    @(jax.checkpoint if checkpoint else lambda fn: fn)
    def block(x: Array, p: Tree) -> tuple[Array, None]:
        p, positions = jax.tree.map(lambda w: w.astype(dtype), p), jnp.arange(seq)[None]
        return llama_mix(p, x, *llama_qkv(p, x, positions, head_dim), positions), None

    def loss_fn(params: Tree, batch: Tree) -> Array:
        x = params["embed"].astype(dtype)[batch["inputs"]]
        if scan:
            x, _ = lax.scan(block, x, params["layers"])
        else:
            for p in params["layers"]:
                x, _ = block(x, p)
        logits = rms_norm(x, params["scale"].astype(dtype)) @ params["head"].astype(dtype)
        return cross_entropy(logits.astype(jnp.float32), batch["targets"])

    def make_args() -> tuple[Tree, Tree]:
        params = llama_params(layers, width, kv_heads * head_dim, ffn, vocab, scan)
        return new_state(params, tx), text_batch((batch, seq), vocab)

    rules = llama_rules("data", "model" if "model" in mesh else None, scan)
    return train_case(train_step(loss_fn, tx), make_args, mesh, rules, P("data"), vocab)


@case
def llama_fsdp_tp() -> Case:
    mesh = {"data": 4, "model": 2}
    return llama(4, 128, heads=8, kv_heads=2, ffn=448, vocab=4096, batch=16, seq=96, mesh=mesh)


@case
def decode_kv_cache() -> Case:
    """Four greedy tokens from a tensor-parallel Llama; each sequence is at its own position."""
    layers, width, kv_heads, head_dim, ffn, vocab, batch, length = (
        2,
        512,
        4,
        32,
        1792,
        8192,
        32,
        1024,
    )

    def generate(params: Tree, cache: Tree, tokens: Array, positions: Array) -> tuple[Tree, Array]:
        def step(carry: Tree, _: None) -> tuple[Tree, Array]:
            cache, tokens, positions = carry
            x, rows, updated = params["embed"][tokens][:, None], jnp.arange(batch), []
            for p, old in zip(params["layers"], cache):
                q, k, v = llama_qkv(p, x, positions[:, None], head_dim)
                k = old["k"].at[rows, positions].set(k[:, 0])
                v = old["v"].at[rows, positions].set(v[:, 0])
                x = llama_mix(p, x, q, k, v, positions[:, None])
                updated.append({"k": k, "v": v})
            tokens = jnp.argmax(rms_norm(x[:, 0], params["scale"]) @ params["head"], axis=-1)
            return (updated, tokens, positions + 1), tokens

        (cache, _, _), generated = lax.scan(step, (cache, tokens, positions), length=4)
        return cache, generated.T

    def make_args() -> tuple[Tree, ...]:
        params = llama_params(layers, width, kv_heads * head_dim, ffn, vocab, stacked=False)
        past = random_floats((layers, 2, batch, length, kv_heads, head_dim))
        cache = [{"k": k, "v": v} for k, v in past]
        return params, cache, random_ints((batch,), vocab), random_ints((batch,), length - 4)

    args, cache_spec = jax.eval_shape(make_args), P("data", None, "model")
    param_specs = layout(args[0], llama_rules(None, "model", stacked=False))
    return Case(
        generate,
        args,
        {"data": 2, "model": 4},
        in_specs=(param_specs, cache_spec, P("data"), P("data")),
        out_specs=(cache_spec, P("data")),
        donate_argnums=(1,),
        int_limit=length - 4,
        sample_args=sampler(make_args),
    )


class ResNet(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = partial(nn.Conv, use_bias=False)
        norm = partial(nn.BatchNorm, use_running_average=False, momentum=0.9)
        x = nn.relu(norm()(conv(16, (7, 7), 2)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for width, stride in (16, 1), (32, 2), (64, 2):
            y = nn.relu(norm()(conv(width, (3, 3), stride)(x)))
            y = norm()(conv(width, (3, 3))(y))
            x = nn.relu(y + (x if stride == 1 else norm()(conv(width, (1, 1), stride)(x))))
        return nn.Dense(self.classes)(x.mean((1, 2)))


@case
def resnet_data_parallel() -> Case:
    """Batch norm takes its statistics over the global batch."""
    batch, model, tx = 64, ResNet(classes=100), optax.sgd(0.1, momentum=0.9, nesterov=True)

    def step(state: Tree, batch: Tree) -> tuple[Tree, Array]:
        def loss_fn(params: Tree) -> tuple[Array, Tree]:
            variables = {"params": params, "batch_stats": state["batch_stats"]}
            logits, stats = model.apply(variables, batch["x"], mutable="batch_stats")
            return cross_entropy(logits, batch["y"]), stats

        (loss, stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(state["params"])
        return update(state, grads, tx) | stats, loss

    def make_args() -> tuple[Tree, Tree]:
        data = {"x": random_floats((batch, 64, 64, 3)), "y": random_ints((batch,), model.classes)}
        variables = model.init(jax.random.key(0), data["x"])
        return variables | new_state(variables["params"], tx), data

    return train_case(step, make_args, {"data": 8}, {}, P("data"), model.classes)


@case
def heat_stencil() -> Case:
    """Fifty explicit steps with fixed boundary values. Uniform samples suit it."""

    def solve(u: Array, source: Array) -> tuple[Array, Array]:
        def step(_: Array, u: Array) -> Array:
            around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
            change = 0.2 * (around - 4 * u[1:-1, 1:-1]) + 1e-3 * source[1:-1, 1:-1]
            return u.at[1:-1, 1:-1].set(u[1:-1, 1:-1] + change)

        u = lax.fori_loop(0, 50, step, u)
        return u, u.mean()

    grid, spec = jax.ShapeDtypeStruct((1024, 1024), jnp.float32), P("x", "y")
    return Case(solve, (grid, grid), {"x": 4, "y": 2}, (spec, spec), (spec, P()), (0,))
