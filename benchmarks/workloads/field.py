"""Programs that people reported being sharded badly, each rewritten small."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax, shard_map
from jax import ShapeDtypeStruct as Shape
from jax.extend.random import threefry2x32_p
from jax.sharding import PartitionSpec as P

from benchmarks.workloads.case import Case, case

# Operations that are independent along the sharded axis.


@case
def batched_fft() -> Case:
    """Transform every row of an array that is split by rows."""

    def fn(x: Array) -> Array:
        return jnp.fft.fft(x, axis=1)

    ins, outs = (P("x"),), P("x")
    return Case(
        fn=fn,
        args=(Shape((512, 1024), "complex64"),),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(fn, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def grouped_conv() -> Case:
    """Run a convolution with four feature groups, data parallel."""

    def fn(images: Array, kernel: Array) -> Array:
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            images, kernel, (1, 1), "SAME", dimension_numbers=layout, feature_group_count=4
        )

    ins, outs = (P("x"), P()), P("x")
    return Case(
        fn=fn,
        args=(Shape((32, 32, 32, 32), "float32"), Shape((3, 3, 8, 32), "float32")),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(fn, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def batched_determinant() -> Case:
    """Take more determinants than one device has room for."""

    def fn(a: Array) -> Array:
        return jnp.linalg.det(a / 16 + jnp.eye(16))

    ins, outs = (P("x"),), P("x")
    return Case(
        fn=fn,
        args=(Shape((4096, 16, 16), "float32"),),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(fn, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def batched_factorizations() -> Case:
    """Factor a batch of small matrices by Cholesky, QR and eigh, a share on each device."""

    def fn(a: Array) -> tuple[Array, Array, Array]:
        gram = a @ a.mT + 32 * jnp.eye(32)
        return jnp.linalg.cholesky(gram), jnp.linalg.qr(gram)[0], jnp.linalg.eigvalsh(gram)

    ins, outs = (P("x"),), P("x")
    return Case(
        fn=fn,
        args=(Shape((256, 32, 32), "float32"),),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(fn, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def shuffle_rows() -> Case:
    """Shuffle each example of a batch with a key of its own."""
    shuffle = jax.vmap(jax.random.permutation)

    def fn(key: Array, x: Array) -> Array:
        return shuffle(jax.random.split(key, 16), x)

    def local(key: Array, x: Array) -> Array:
        return shuffle(jax.random.split(key, 16).reshape(8, 2)[lax.axis_index("x")], x)

    ins, outs = (P(), P("x")), P("x")
    return Case(
        fn=fn,
        args=(jax.eval_shape(jax.random.key, 0), Shape((16, 4096, 16), "float32")),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(
            local, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False
        ),
    )


@case
def row_indexed_gather() -> Case:
    """Look up each example's own padding mask, with an arange as the batch index."""

    def fn(mask: Array, columns: Array) -> Array:
        return mask[jnp.arange(len(mask))[:, None], columns]

    ins, outs = (P("x"), P("x")), P("x")
    return Case(
        fn=fn,
        args=(Shape((256, 4096), "float32"), Shape((256, 4096), "int32")),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(fn, mesh=mesh, in_specs=ins, out_specs=outs),
        int_limit=4096,
    )


@case
def vmapped_while() -> Case:
    """Step many independent systems, each until it meets its own stopping test."""

    @jax.vmap
    def fn(y: Array) -> Array:
        return lax.while_loop(lambda y: y[0] < 4, lambda y: y + 0.125, y)

    ins, outs = (P("x"),), P("x")
    return Case(
        fn=fn,
        args=(Shape((1024, 256), "float32"),),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(fn, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def random_init() -> Case:
    """Draw a stack of weights directly into their shards."""

    def fn(key: Array) -> Array:
        return jax.vmap(partial(jax.random.uniform, shape=(512, 512)))(jax.random.split(key, 8))

    def local(key: Array) -> Array:
        counter = 512 * jnp.arange(512)[:, None] + 64 * lax.axis_index("x") + jnp.arange(64)

        def layer(words: Array) -> Array:
            operands = jnp.broadcast_arrays(*words, jnp.uint32(0), counter.astype("uint32"))
            high, low = threefry2x32_p.bind(*operands)
            return ((high ^ low) >> 9).astype("float32") / 2**23

        return lax.map(layer, jax.random.key_data(jax.random.split(key, 8)))

    ins, outs = (P(),), P(None, None, "x")
    return Case(
        fn=fn,
        args=(jax.eval_shape(jax.random.key, 0),),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(
            local, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False
        ),
    )


# Operations along the sharded axis.


@case
def pencil_fft() -> Case:
    """Filter a 3-D field in Fourier space without any device holding all of it."""

    def fn(field: Array, gain: Array) -> Array:
        return jnp.fft.ifftn(jnp.fft.fftn(field) * gain)

    def local(field: Array, gain: Array) -> Array:
        swap = partial(lax.all_to_all, tiled=True)
        field = swap(jnp.fft.fft(field, axis=2), "y", 2, 1)
        field = swap(jnp.fft.fft(field, axis=1), "x", 1, 0)
        field = jnp.fft.ifft(jnp.fft.fft(field, axis=0) * gain, axis=0)
        field = jnp.fft.ifft(swap(field, "x", 0, 1), axis=1)
        return jnp.fft.ifft(swap(field, "y", 1, 2), axis=2)

    ins, outs = (P("x", "y"), P(None, "x", "y")), P("x", "y")
    return Case(
        fn=fn,
        args=(Shape((128, 64, 64), "complex64"), Shape((128, 64, 64), "float32")),
        mesh={"x": 4, "y": 2},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def vocab_top_k() -> Case:
    """Find the 16 likeliest tokens when the vocabulary is split over devices."""

    def fn(logits: Array) -> tuple[Array, Array]:
        best, tokens = lax.top_k(logits, 16)
        return best, tokens

    def local(logits: Array) -> tuple[Array, Array]:
        best, tokens = lax.top_k(logits, 16)
        tokens += lax.axis_index("x") * logits.shape[1]
        best, tokens = lax.all_gather((best, tokens), "x", axis=1, tiled=True)
        best, places = lax.top_k(best, 16)
        return best, jnp.take_along_axis(tokens, places, 1)

    ins, outs = (P(None, "x"),), P()
    return Case(
        fn=fn,
        args=(Shape((32, 32768), "float32"),),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(
            local, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False
        ),
    )


@case
def vocab_logprobs() -> Case:
    """Report the log-probability and rank of chosen tokens from a split vocabulary."""

    def fn(logits: Array, tokens: Array) -> tuple[Array, Array]:
        chosen = jnp.take_along_axis(logits, tokens, 1)
        return jnp.take_along_axis(jax.nn.log_softmax(logits), tokens, 1), (logits > chosen).sum(1)

    def local(logits: Array, tokens: Array) -> tuple[Array, Array]:
        mine = tokens - lax.axis_index("x") * logits.shape[1] == jnp.arange(logits.shape[1])
        chosen = lax.psum(logits.sum(1, where=mine, keepdims=True), "x")
        top = lax.pmax(logits.max(1, keepdims=True), "x")
        total = lax.psum(jnp.exp(logits - top).sum(1, keepdims=True), "x")
        return chosen - top - jnp.log(total), lax.psum((logits > chosen).sum(1), "x")

    ins, outs = (P(None, "x"), P()), P()
    return Case(
        fn=fn,
        args=(Shape((32, 32768), "float32"), Shape((32, 1), "int32")),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
        int_limit=32768,
    )


@case
def sequence_cumsum() -> Case:
    """Number the unmasked tokens of sequences that are split along their length."""

    def fn(mask: Array) -> Array:
        return jnp.cumsum(mask, axis=1)

    def local(mask: Array) -> Array:
        totals = lax.all_gather(mask.sum(1, keepdims=True), "seq", axis=1, tiled=True)
        earlier = jnp.arange(4) < lax.axis_index("seq")
        return fn(mask) + (totals * earlier).sum(1, keepdims=True)

    ins, outs = (P("data", "seq"),), P("data", "seq")
    return Case(
        fn=fn,
        args=(Shape((16, 32768), "int32"),),
        mesh={"data": 2, "seq": 4},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def global_argsort() -> Case:
    """Order a sharded vector and keep the permutation."""

    def fn(x: Array) -> tuple[Array, Array]:
        order = jnp.argsort(x)
        return x[order], order

    def local(x: Array) -> tuple[Array, Array]:
        whole = lax.all_gather(x, "x", tiled=True)
        order = jnp.argsort(whole).reshape(8, -1)[lax.axis_index("x")]
        return whole[order], order

    ins, outs = (P("x"),), P("x")
    return Case(
        fn=fn,
        args=(Shape((262144,), "float32"),),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def embedding_lookup() -> Case:
    """Fetch rows of a large table split by vocabulary for a batch split on the same axis."""

    def fn(table: Array, ids: Array) -> Array:
        return table[ids]

    def local(table: Array, ids: Array) -> Array:
        ids = lax.all_gather(ids, "x", tiled=True) - lax.axis_index("x") * len(table)
        rows = table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return lax.psum_scatter(rows, "x", tiled=True)

    ins, outs = (P("x"), P("x")), P("x")
    return Case(
        fn=fn,
        args=(Shape((32768, 128), "float32"), Shape((2048,), "int32")),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
        int_limit=32768,
    )


@case
def particle_binning() -> Case:
    """Add up particles, laid out on a 2-D device grid, into one small map."""

    def fn(pixel: Array, mass: Array) -> Array:
        return jnp.bincount(pixel.ravel(), mass.ravel(), length=4096)

    def local(pixel: Array, mass: Array) -> Array:
        return lax.psum(fn(pixel, mass), ("x", "y"))

    ins, outs = (P("x", "y"), P("x", "y")), P()
    return Case(
        fn=fn,
        args=(Shape((1024, 1024), "int32"), Shape((1024, 1024), "float32")),
        mesh={"x": 4, "y": 2},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
        int_limit=4096,
    )


# Slices, shifts and changes of layout.


@case
def roll_stencil() -> Case:
    """Sum the four periodic neighbours of each cell, using jnp.roll."""

    def fn(u: Array) -> Array:
        return sum(jnp.roll(u, step, axis) for axis in (0, 1) for step in (1, -1))

    def shift(u: Array, step: int, axis: int) -> Array:
        name, size = "xy"[axis], (4, 2)[axis]
        send = partial(lax.ppermute, perm=[(i, (i + step) % size) for i in range(size)])
        head, tail = jnp.split(u, [-step % u.shape[axis]], axis)
        parts = [send(tail, name), head] if step > 0 else [tail, send(head, name)]
        return jnp.concatenate(parts, axis)

    def local(u: Array) -> Array:
        return sum(shift(u, step, axis) for axis in (0, 1) for step in (1, -1))

    ins, outs = (P("x", "y"),), P("x", "y")
    return Case(
        fn=fn,
        args=(Shape((1024, 1024), "float32"),),
        mesh={"x": 4, "y": 2},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def roll_traced_shift() -> Case:
    """Rotate a sharded axis by an amount known only at run time."""

    def fn(x: Array, shift: Array) -> Array:
        return jnp.roll(x, shift, 0)

    def local(x: Array, shift: Array) -> Array:
        columns = lax.all_to_all(x, "x", 1, 0, tiled=True)
        return lax.all_to_all(fn(columns, shift), "x", 0, 1, tiled=True)

    ins, outs = (P("x"), P()), P("x")
    return Case(
        fn=fn,
        args=(Shape((1024, 1024), "float32"), Shape((), "int32")),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
        int_limit=1024,
    )


@case
def roll_adjoint_grad() -> Case:
    """Differentiate through the adjoint of a periodic difference, one row on each device."""

    def fn(u: Array) -> Array:
        adjoint = jax.linear_transpose(lambda v: jnp.roll(v, 1, 0) - jnp.roll(v, -1, 0), u)
        return jax.grad(lambda v: (adjoint(v)[0] ** 2).sum())(u)

    def local(u: Array) -> Array:
        columns = lax.all_to_all(u, "x", 1, 0, tiled=True)
        return lax.all_to_all(fn(columns), "x", 0, 1, tiled=True)

    ins, outs = (P("x"),), P("x")
    return Case(
        fn=fn,
        args=(Shape((8, 32768), "float32"),),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def rotate_by_assignment() -> Case:
    """Move the first rows of a grid to its end with two slice assignments."""

    def fn(x: Array) -> Array:
        return x.at[:-24].set(x[24:]).at[-24:].set(x[:24])

    def local(x: Array) -> Array:
        below = lax.ppermute(x[:24], "x", [(i, (i - 1) % 4) for i in range(4)])
        return jnp.concatenate([x[24:], below])

    ins, outs = (P("x", "y"),), P("x", "y")
    return Case(
        fn=fn,
        args=(Shape((1024, 1024), "float32"),),
        mesh={"x": 4, "y": 2},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def interior_update() -> Case:
    """Write a simulation's new interior into a grid that has eight ghost cells a side."""

    def fn(grid: Array, interior: Array) -> Array:
        return lax.dynamic_update_slice(grid, interior, (8, 8))

    def local(grid: Array, interior: Array) -> Array:
        i, j = lax.axis_index("x"), lax.axis_index("y")
        above = lax.ppermute(interior[-4:], "x", [(0, 1)])
        below = lax.ppermute(interior[:4], "x", [(3, 2)])
        wide = jnp.pad(jnp.concatenate([above, interior, below]), ((4, 4), (8, 8)))
        rows, columns = 260 * i + jnp.arange(260)[:, None], 520 * j + jnp.arange(520)
        inside = (rows >= 8) & (rows < 1032) & (columns >= 8) & (columns < 1032)
        return jnp.where(inside, lax.dynamic_slice(wide, (4 * i, 8 * j), grid.shape), grid)

    ins, outs = (P("x", "y"), P("x", "y")), P("x", "y")
    return Case(
        fn=fn,
        args=(Shape((1040, 1040), "float32"), Shape((1024, 1024), "float32")),
        mesh={"x": 4, "y": 2},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def cache_write_past_end() -> Case:
    """Write one token to a cache split by position, at an index that must be clamped."""

    def fn(cache: Array, token: Array, position: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(cache, token, position, 1)

    def local(cache: Array, token: Array, position: Array) -> Array:
        owner, slot = divmod(jnp.minimum(position, 2047), 256)
        old = lax.dynamic_slice_in_dim(cache, slot, 1, 1)
        return fn(cache, jnp.where(owner == lax.axis_index("x"), token, old), slot)

    ins, outs = (P(None, "x"), P(), P()), P(None, "x")
    return Case(
        fn=fn,
        args=(Shape((8, 2048, 128), "float32"), Shape((8, 1, 128), "float32"), Shape((), "int32")),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        donate_argnums=(0,),
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
        int_limit=2**20,  # so that the sampled position is out of range
    )


@case
def concatenate_batches() -> Case:
    """Join two batches along their sharded axis, on a mesh with an idle second axis."""

    def fn(a: Array, b: Array) -> Array:
        return jnp.concatenate([a, b])

    def local(a: Array, b: Array) -> Array:
        me = lax.axis_index("data")
        routes = ([(i, i // 2 + 2 * ((i + turn) % 2)) for i in range(4)] for turn in (0, 1))
        first, second = (
            lax.ppermute(jnp.where((me + turn) % 2, b, a), "data", route)
            for turn, route in enumerate(routes)
        )
        return jnp.where(me < 2, fn(first, second), fn(second, first))

    ins, outs = (P("data"), P("data")), P("data")
    return Case(
        fn=fn,
        args=(Shape((512, 1024), "float32"), Shape((512, 1024), "float32")),
        mesh={"data": 4, "model": 2},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def two_axis_reshard() -> Case:
    """Add arrays split on their outer axes to one split on its middle axis."""

    def fn(a: Array, b: Array, c: Array) -> Array:
        return a + b + c

    def local(a: Array, b: Array, c: Array) -> Array:
        blocks = lax.all_to_all((a + b).reshape(32, 8, 16, 32), ("x", "y"), 1, 0)
        return blocks.reshape(4, 2, 32, 16, 32).transpose(1, 2, 3, 0, 4).reshape(c.shape) + c

    outer, middle = P("y", None, "x"), P(None, ("x", "y"))
    ins, outs = (outer, outer, middle), middle
    return Case(
        fn=fn,
        args=(Shape((64, 128, 128), "float32"),) * 3,
        mesh={"x": 4, "y": 2},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
    )


# Matrix products.


@case
def fused_qkv() -> Case:
    """Project with one column-split [Q|K|V] matrix and get each part split by head."""

    def fn(x: Array, w: Array) -> tuple[Array, ...]:
        return tuple(part.reshape(-1, 8, 64) for part in jnp.split(x @ w, 3, 1))

    def local(x: Array, w: Array) -> tuple[Array, ...]:
        heads = jnp.stack([
            lax.ppermute(head, "x", [(d, (3 * d + k) % 8) for d in range(8)])
            for k, head in enumerate(jnp.split(w, 3, 1))
        ])  # fmt: skip
        return tuple((x @ heads[(lax.axis_index("x") + 8 * k) % 3])[:, None] for k in range(3))

    ins, outs = (P(), P(None, "x")), P(None, "x")
    return Case(
        fn=fn,
        args=(Shape((2048, 512), "float32"), Shape((512, 1536), "float32")),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def tiled_experts() -> Case:
    """Give every expert a copy of the tokens, made by concatenation, experts split."""

    def fn(x: Array, w: Array) -> Array:
        return jnp.concatenate([x] * len(w)).reshape(len(w), *x.shape) @ w

    ins, outs = (P(), P("x")), P("x")
    return Case(
        fn=fn,
        args=(Shape((512, 512), "float32"), Shape((16, 512, 256), "float32")),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(jnp.matmul, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def ragged_experts() -> Case:
    """Apply experts to sorted tokens with ragged_dot, both split on one mesh axis."""

    def fn(x: Array, w: Array, sizes: Array) -> Array:
        return lax.ragged_dot(x, w, sizes)

    def local(x: Array, w: Array, sizes: Array) -> Array:
        ends = jnp.clip(jnp.cumsum(sizes) - len(x) * lax.axis_index("x"), 0, len(x))
        return fn(x, lax.all_gather(w, "x", tiled=True), jnp.diff(ends, prepend=0))

    ins, outs = (P("x"), P("x"), P()), P("x")
    return Case(
        fn=fn,
        args=(Shape((2048, 256), "float32"), Shape((8, 256, 256), "float32"), Shape((8,), "int32")),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
        int_limit=256,
    )


@case
def muon_orthogonalize() -> Case:
    """Run Newton-Schulz steps on a stack of gradients that are split inside each matrix."""

    def fn(g: Array) -> Array:
        g /= jnp.linalg.norm(g, axis=(1, 2), keepdims=True)
        for _ in range(5):
            gram = g @ g.mT
            g = 1.875 * g + (0.375 * gram @ gram - 1.25 * gram) @ g
        return g

    def local(g: Array) -> Array:
        whole = lax.all_to_all(g, "x", 0, 2, tiled=True)
        return lax.all_to_all(fn(whole), "x", 2, 0, tiled=True)

    ins, outs = (P(None, None, "x"),), P(None, None, "x")
    return Case(
        fn=fn,
        args=(Shape((8, 256, 512), "float32"),),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
    )


@case
def fsdp_mlp() -> Case:
    """Get an MLP's gradients with the batch and the weights' rows split on one axis."""

    def loss(weights: tuple[Array, Array], x: Array) -> Array:
        return ((jnp.tanh(x @ weights[0]) @ weights[1]) ** 2).sum()

    def local_loss(weights: tuple[Array, Array], x: Array) -> Array:
        return loss(lax.all_gather(weights, "x", tiled=True), x)

    ins, outs = (P("x"), P("x")), P("x")
    weights = Shape((256, 1024), "float32"), Shape((1024, 256), "float32")
    return Case(
        fn=jax.grad(loss),
        args=(weights, Shape((4096, 256), "float32")),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(
            jax.grad(local_loss), mesh=mesh, in_specs=ins, out_specs=outs
        ),
        scale=0.1,
    )


@case
def fsdp_five_devices() -> Case:
    """Shard a 512-row weight five ways, by storing it padded and trimming it inside jit."""

    def loss(w: Array, x: Array) -> Array:
        return (jnp.tanh(x @ w[:512]) ** 2).sum()

    def local_loss(w: Array, x: Array) -> Array:
        return loss(lax.all_gather(w, "x", tiled=True), x)

    ins, outs = (P("x"), P("x")), P("x")
    return Case(
        fn=jax.grad(loss),
        args=(Shape((515, 512), "float32"), Shape((2560, 512), "float32")),
        mesh={"x": 5},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(
            jax.grad(local_loss), mesh=mesh, in_specs=ins, out_specs=outs
        ),
        scale=0.1,
    )


# Loops.


@case
def gradient_accumulation() -> Case:
    """Sum data-parallel gradients over eight microbatches, communicating once."""

    def fn(w: Array, batches: Array) -> Array:
        grad = jax.grad(lambda w, x: (jnp.tanh(x @ w) ** 2).sum())
        return lax.scan(lambda g, x: (g + grad(w, x), None), jnp.zeros_like(w), batches)[0]

    def local(w: Array, batches: Array) -> Array:
        return lax.psum(fn(w, batches), "x")

    ins, outs = (P(), P(None, "x")), P()
    return Case(
        fn=fn,
        args=(Shape((512, 512), "float32"), Shape((8, 512, 512), "float32")),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(
            local, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False
        ),
        scale=0.1,
    )


@case
def microbatch_reshape() -> Case:
    """Cut an already sharded batch into microbatches and accumulate gradients over them."""

    def fn(w: Array, batch: Array) -> Array:
        grad = jax.grad(lambda w, x: (jnp.tanh(x @ w) ** 2).sum())
        batches = batch.reshape(8, -1, 512)
        return lax.scan(lambda g, x: (g + grad(w, x), None), jnp.zeros_like(w), batches)[0]

    def local(w: Array, batch: Array) -> Array:
        return lax.psum(fn(w, lax.all_to_all(batch, "x", 0, 0, tiled=True)), "x")

    ins, outs = (P(), P("x")), P()
    return Case(
        fn=fn,
        args=(Shape((512, 512), "float32"), Shape((2048, 512), "float32")),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(
            local, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False
        ),
        scale=0.1,
    )


@case
def scan_sharded_layers() -> Case:
    """Scan over a stack of layers stored one layer to a device."""

    def fn(layers: Array, x: Array) -> Array:
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, layers)[0]

    def local(layers: Array, x: Array) -> Array:
        def step(h: Array, rows: Array) -> tuple[Array, None]:
            return jnp.tanh(h @ lax.all_gather(rows, "x", tiled=True)), None

        return lax.scan(step, x, lax.all_to_all(layers, "x", 1, 0, tiled=True))[0]

    ins, outs = (P("x"), P("x")), P("x")
    return Case(
        fn=fn,
        args=(Shape((8, 512, 512), "float32"), Shape((1024, 512), "float32")),
        mesh={"x": 8},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(local, mesh=mesh, in_specs=ins, out_specs=outs),
        scale=0.004,
    )


@case
def scan_fsdp_tp_grad() -> Case:
    """Train scanned, rematerialised layers on a 2-D mesh, keeping stacked gradients split."""

    def loss(layers: tuple[Array, Array], x: Array) -> Array:
        @jax.checkpoint
        def step(h: Array, w: tuple[Array, Array]) -> tuple[Array, None]:
            return h + jnp.tanh(h @ w[0]) @ w[1], None

        return (lax.scan(step, x, layers)[0] ** 2).sum()

    def local_loss(layers: tuple[Array, Array], x: Array) -> Array:
        @jax.checkpoint
        def step(h: Array, w: tuple[Array, Array]) -> tuple[Array, None]:
            up = lax.all_gather(w[0], "data", axis=0, tiled=True)
            down = lax.all_gather(w[1], "data", axis=1, tiled=True)
            return h + lax.psum(jnp.tanh(h @ up) @ down, "model"), None

        return (lax.scan(step, x, layers)[0] ** 2).sum()

    outs = P(None, "data", "model"), P(None, "model", "data")
    ins = outs, P("data")
    layers = Shape((4, 256, 1024), "float32"), Shape((4, 1024, 256), "float32")
    return Case(
        fn=jax.grad(loss),
        args=(layers, Shape((1024, 256), "float32")),
        mesh={"data": 4, "model": 2},
        in_specs=ins,
        out_specs=outs,
        by_hand=lambda mesh: shard_map(
            jax.grad(local_loss), mesh=mesh, in_specs=ins, out_specs=outs
        ),
        scale=0.004,
    )
