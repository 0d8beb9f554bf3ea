"""Every built-in rule, in every layout that it allows, through the public validator."""

from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pytest
from jax import lax, random

import shardprop as sp
from shardprop.frontend.build import REWRITES, Boundary, build_graph
from shardprop.frontend.trace import trace
from shardprop.hardware.backend import CPU
from shardprop.passes.simplify import simplify
from shardprop.rules.registry import RULES
from shardprop.rules.unsupported import UNSUPPORTED
from shardprop.sharding.layout import Sizes
from shardprop.strategies.strategy import Claim
from shardprop.strategies.table import strategy_table
from tests.helpers import BRIEF, draw, python

X, V, CUBE = draw(6, 8), draw(7), draw(4, 6, 5)
INTS, BOOLS, UNIT = draw(7, dtype="int32"), draw(7, dtype="bool"), np.abs(np.tanh(V)) * 0.9 + 0.05
SPECIAL = np.array(
    [[1, np.inf, -3, 0, 2], [np.nan, 1, 2, 7, 7], [-np.inf] * 5, [-1, -2, -3, -4, np.nan]], "f4"
)
SQUARES = draw(3, 4, 4)
POSITIVE = SQUARES @ SQUARES.mT + 4 * np.eye(4, dtype="f4")
ROWS = np.array([0, 5, 9, -2, 3, 3, 1], "i4")  # some are out of range
IMAGE, KERNEL = draw(2, 12, 4), draw(3, 4, 6)
WORDS = draw(7, dtype="uint32", low=0, high=2**32)
linalg = lax.linalg


def key(*shape):
    return random.split(random.key(3), shape)


def conv(x, w, strides=(1,), padding="SAME", **options):
    return lax.conv_general_dilated(
        x, w, strides, padding, dimension_numbers=("NWC", "WIO", "NWC"), **options
    )


def grad(fn, argnums=0):
    return jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), argnums)


def max_pool(x, window=(1, 3), strides=(1, 2), padding="SAME"):
    return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding)


def gather_window(x, at, mode):
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0, 1))
    return lax.gather(x, at, numbers, (1, 3), mode=mode, fill_value=7)


def vmapped_while(x):
    return jax.vmap(lambda y: lax.while_loop(lambda y: y[0] < 3, lambda y: y + 1, y))(x)


def through_ref(x):
    ref = jax.new_ref(x)
    ref[1:3] = x[:2]
    jax.ref.addupdate(ref, slice(None), x)
    return ref[2:], jax.freeze(ref)


CASES = {
    "broadcasting": (lambda a, b: a + b, X, X[:1]),
    "scaling": (lambda a: (a * 3, a / 2, 2 * a, a * np.float32("inf")), V),
    "select": (lambda c, a, b: jnp.where(c, a, b), BOOLS, V, UNIT),
    "casts": (
        lambda a: (a.astype("float16").astype("float32"), a.astype("int8"), a.astype("complex64")),
        V,
    ),
    "bitcasts": (
        lambda a: lax.bitcast_convert_type(lax.bitcast_convert_type(a, "uint8"), "int32"),
        V,
    ),
    "complex parts": (lambda z: lax.complex(z.conj().imag, z.real), draw(7, dtype="complex64")),
    "total order": (lambda a, b: jnp.searchsorted(jnp.sort(a), b, method="compare_all"), V, UNIT),
    "clamp": (lambda a: lax.clamp(-0.5, a, 0.5), V),
    "powers": (
        lambda a: (a**3, lax.reduce_precision(a, 5, 10), jax.grad(lambda x: jnp.tanh(x).sum())(a)),
        V,
    ),
    "sum of gradients": (grad(lambda a: a * jnp.cos(a)), V),
    "constraint": (
        lambda a: (
            lax.with_sharding_constraint(a, jax.P("x", jax.P.UNCONSTRAINED))
            if jax.sharding.get_abstract_mesh().size
            else a
        ),
        X,
    ),
    "transpose": (lambda a: a.transpose(2, 0, 1), CUBE),
    "squeeze": (lambda a: a.squeeze(1), X[:, None]),
    "broadcast": (lambda a: jnp.broadcast_to(a[:, None], (3, 7, 4)), V),
    "iota": (lambda: lax.broadcasted_iota("float32", (8, 5), 0),),
    "a branch's residuals": (
        jax.grad(lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.negative, x).sum()),
        V,
    ),
    "empty": (lambda: jnp.empty((4, 3)) * 0 < 1,),
    "stack": (lambda a, b: jnp.unstack(jnp.stack([a, b], 1), axis=1), X, -X),
    "flatten": (lambda a: a.reshape(-1), draw(4, 4, 2)),
    "unflatten": (lambda a: a.reshape(2, 4, 7), draw(8, 7)),
    "reshape across": (lambda a: a.reshape(4, 12), X),
    "reshape with order": (lambda a: lax.reshape(a, (48,), (1, 0)), X),
    "tile": (lambda a: jnp.tile(a, (2, 1)), X),
    "sum": (lambda a: a.sum((0, 2)), CUBE),
    "max": (lambda a: (a.max(1), a.min(1)), SPECIAL),
    "max of others": (
        lambda a, b, c: (a.max(), b.min(), c.max()),
        INTS,
        V.astype(jnp.bfloat16),
        BOOLS,
    ),
    "product": (lambda a: a.prod(0), X),
    "logical": (
        lambda b, w: (
            b.all(),
            b.any(),
            *(f(w, (0,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)),
        ),
        BOOLS,
        WORDS,
    ),
    "custom reduce": (lambda a: lax.reduce(a, 0.0, jnp.hypot, (1,)), X),
    "custom reduce of pairs, from values that are not neutral": (
        lambda a, b: lax.reduce(
            (a, b), (5.0, 2), lambda p, q: (p[0] + q[0], jnp.maximum(p[1], q[1])), (0, 1)
        ),
        X,
        draw(6, 8, dtype="int32"),
    ),
    "argmax": (lambda a: (a.argmax(1), a.argmin(1)), SPECIAL),
    "argmax of ties": (lambda a, b: (a.argmax(), b.argmax()), INTS.astype("int8") // 3, BOOLS),
    "top_k": (lambda a: lax.top_k(a, 2), draw(3, 11, dtype="int32")),
    "top_k of least": (lambda a: lax.top_k(a, 2), np.full(9, -np.inf, "f2")),
    "approx_top_k": (lambda a: lax.approx_max_k(a, 2), X),
    "sort": (lambda a: jnp.argsort(a, 1), CUBE),
    "cumsum": (lambda a: (a.cumsum(1), lax.cumsum(a, 0, reverse=True)), draw(5, 7)),
    "cumulative": (
        lambda a: [
            f(a, reverse=r)
            for f in (lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
            for r in (False, True)
        ],
        V,
    ),
    "dot": (lambda a, b: jnp.einsum("bik,bkj->bij", a, b), CUBE, draw(4, 5, 3)),
    "dot of integers": (lambda a, b: (a @ a, b @ b), INTS, BOOLS),
    "ragged dot": (lax.ragged_dot, draw(9, 3), draw(4, 3, 2), np.array([2, 0, 5, 1], "i4")),
    "ragged dot's gradient": (
        grad(lax.ragged_dot, 1),
        draw(9, 3),
        draw(4, 3, 2),
        np.array([2, 0, 5, 2], "i4"),
    ),
    "conv": (conv, IMAGE, KERNEL),
    "strided conv": (
        partial(conv, strides=(2,), rhs_dilation=(2,), padding=((3, 1),)),
        draw(1, 15, 1),
        draw(3, 1, 1),
    ),
    "transposed conv": (
        partial(conv, lhs_dilation=(2,), padding=((2, 1),)),
        draw(1, 8, 1),
        draw(3, 1, 1),
    ),
    "grouped conv": (partial(conv, feature_group_count=4), IMAGE, draw(3, 1, 8)),
    "conv's gradients": (
        grad(partial(conv, strides=(2,), feature_group_count=2), (0, 1)),
        draw(2, 16, 2),
        draw(3, 1, 2),
    ),
    "2-D conv": (lambda x, w: lax.conv(x, w, (1, 1), "SAME"), draw(1, 1, 6, 7), draw(1, 1, 3, 3)),
    "pooling": (
        lambda a: (max_pool(a), lax.reduce_window(a, np.inf, lax.min, (2, 2), (1, 1), "VALID")),
        X,
    ),
    "dilated pooling": (
        lambda a: lax.reduce_window(a, 0.0, lax.add, (3,), (1,), ((1, 3),), (2,), (2,)),
        draw(8),
    ),
    "custom pooling": (lambda a: lax.reduce_window(a, 1.0, lax.mul, (3,), (2,), "SAME"), draw(11)),
    "pooling's gradient": (grad(max_pool), draw(2, 16)),
    "sparse pooling's gradient": (
        grad(partial(max_pool, window=(1,), strides=(2,), padding="VALID")),
        draw(15),
    ),
    "pooling's tangent": (lambda a: jax.jvp(max_pool, (a,), (a * 2,))[1], X),
    "slice": (lambda a: a[1:-2, 3:], X),
    "short slice": (lambda a: a[7:9], draw(19)),
    "strided slice": (lambda a: lax.slice(a, (1, 0), (12, 3), (3, 1)), draw(13, 3)),
    "split": (lambda a: jnp.split(a, 3, 1), draw(3, 12)),
    "unequal split": (lambda a: jnp.split(a, [8, 12]), draw(16)),
    "concatenate": (lambda a, b: jnp.concatenate([a, b, a[1:]]), V, draw(4)),
    "roll": (lambda a: (jnp.roll(a, 1), jnp.roll(a, -5)), draw(12)),
    "pad": (lambda a, fill: lax.pad(a, fill, [(2, 1, 0), (-1, 3, 0)]), X, np.float32(7)),
    "pad in runs": (lambda a: jnp.pad(a, (4, 8), constant_values=2), draw(4)),
    "interior pad": (lambda a, fill: lax.pad(a, fill, [(1, 0, 1)]), draw(8), np.float32(7)),
    "reverse": (lambda a: a[::-1, ::-1], draw(7, 4)),
    "stencil": (lambda u: (u.at[1:-1].set(u[2:] - 2 * u[1:-1] + u[:-2]), u[1:] * u[:-1]), draw(12)),
    "dynamic slice": (lambda a, i, j: lax.dynamic_slice(a, (i, j), (1, 5)), X, 9, 1),
    "dynamic update": (
        lambda a, b, i, j: lax.dynamic_update_slice(a, b, (i, j)),
        X,
        draw(1, 5),
        9,
        2,
    ),
    "static update": (lambda a, b: a.at[1:5, 2:7].add(b), X, draw(4, 5)),
    "strided update": (lambda a, b: a.at[1::2, 2:7:3].multiply(b), draw(8, 8), draw(4, 2)),
    "keys moved about": (lambda k: jnp.roll(k, 1)[::-1].at[2].set(k[0]), key(6)),
    "lookup": (lambda t, i: t[i], X, ROWS),
    "filled lookup": (lambda t, i: jnp.take(t, i, axis=0, fill_value=5), draw(7, 2), ROWS),
    "unsigned lookup": (lambda t, i: t.at[i].get(mode="clip"), draw(300), ROWS.astype("uint8")),
    "window lookup": (partial(gather_window, mode="fill"), X, np.stack([ROWS, ROWS[::-1]], 1)),
    "batched lookup": (lambda t, i: t[jnp.arange(7), i], draw(7, 6), ROWS),
    "along an axis": (lambda t, i: jnp.take_along_axis(t, i[:, None], 1), draw(7, 6), ROWS),
    "scatter": (lambda t, i, u: t.at[i].set(u), X, ROWS[:5], draw(5, 8)),
    "one update": (lambda t, i, u: t.at[i[1:2], 2:5].add(u), X, ROWS, draw(1, 3)),
    "batched scatter": (lambda t, i, u: t.at[jnp.arange(7), i].set(u), draw(7, 6), ROWS, V),
    "scatter-add": (lambda t, i, u: t.at[i].add(u), X, ROWS, draw(7, 8)),
    "clipped scatter": (lambda t, i, u: t.at[i].subtract(u, mode="clip"), V, ROWS, UNIT),
    "other scatters": (
        lambda t, i, u: (t.at[i].min(u), t.at[i].max(u), t.at[i].mul(u), t.at[i].apply(jnp.sin)),
        V,
        ROWS,
        UNIT,
    ),
    "fft": (lambda a: jnp.fft.irfftn(jnp.fft.rfftn(a) * 2), X),
    "fft of one point": (lambda a: jnp.fft.irfft(jnp.fft.rfft(a) * 1j + 2, 1), X[:3, :1]),
    "cholesky": (
        lambda a: (linalg.cholesky(a), linalg.symmetric_product(a, a, symmetrize_output=True)),
        POSITIVE,
    ),
    "cholesky update": (linalg.cholesky_update, np.triu(POSITIVE[0]), V[:4]),
    "eigenvalues": (
        lambda a: (jnp.linalg.eigh(a), jnp.linalg.eigvals(a), linalg.schur(a)),
        POSITIVE,
    ),
    "qr": (
        lambda a: (
            linalg.qr(a),
            linalg.qr(a, pivoting=True),
            linalg.svd(a),
            linalg.householder_product(a, a[:, 0]),
        ),
        SQUARES,
    ),
    "reflectors": (
        lambda a: (
            jnp.linalg.qr(a, "raw"),
            linalg.ormqr(a, a[:, 0], a),
            jax.scipy.linalg.qr_multiply(a, a, pivoting=True),
        ),
        SQUARES,
    ),
    "reductions to bands": (lambda a: (linalg.hessenberg(a), linalg.tridiagonal(a)), POSITIVE),
    "solve": (
        lambda a, b: (jnp.linalg.solve(a, b), linalg.lu_pivots_to_permutation(linalg.lu(a)[1], 4)),
        POSITIVE,
        draw(3, 4, 5),
    ),
    "solve from the right": (linalg.triangular_solve, POSITIVE, draw(3, 5, 4)),
    "tridiagonal solve": (
        lambda d, b: linalg.tridiagonal_solve(d.at[:, 0].set(0), d + 9, d.at[:, -1].set(0), b),
        draw(3, 4),
        draw(3, 4, 2),
    ),
    "random bits": (lambda k: random.bits(k, (6, 4)), key()),
    "narrow random bits": (lambda k: jax.vmap(lambda k: random.bits(k, (5,), "uint8"))(k), key(3)),
    "random keys": (
        lambda k, i: random.key_data(jax.vmap(random.fold_in)(random.clone(random.split(k, 7)), i)),
        key(),
        WORDS,
    ),
    "seeds": (
        lambda i, w: (jax.vmap(random.key)(i), random.wrap_key_data(jnp.stack([w, w], 1))),
        INTS,
        WORDS,
    ),
    "other generators": (
        lambda: jax.vmap(lambda k: random.bits(k, (4,)))(
            random.split(random.key(0, impl="rbg"), 4)
        ),
    ),
    "gamma": (grad(lambda a, k: random.gamma(k, a)), UNIT[:3] + 1, key()),
    "bit generator": (lambda w: lax.rng_bit_generator(w, (4, 4)), WORDS[:4]),
    "scan": (lambda c, xs: lax.scan(lambda c, x: (c + x, c), c, xs, reverse=True), V, draw(3, 7)),
    "vmapped while": (vmapped_while, draw(5, 2)),
    "cond": (lambda p, a: lax.cond(p, lambda a: a + a, jnp.negative, a), True, V),
    "refs": (through_ref, X),
    "callback": (lambda a: jax.pure_callback(np.negative, a, a), V),
    "local": (sp.local("b k, k -> b", summed="k")(jnp.matmul), X, X[0]),
}

# The rest of what is elementwise, by the arguments that each takes.
UNARY = """abs acos acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt ceil cos
    cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 floor is_finite lgamma log log1p log2
    log2p1 logistic neg round rsqrt sign sin sinh sinpi sqrt square tan tanh tanpi"""
BINARY = (
    "atan2 atan2pi eq ge gt igamma igamma_grad_a igammac le lt max min ne nextafter pow rem sub"
)
INTEGER = "bitwise_and bitwise_or bitwise_xor shift_left shift_right_arithmetic shift_right_logical"


def each_of(names):
    functions = [getattr(lax, name) for name in names.split() if hasattr(lax, name)]
    return lambda *args: [fn(*args) for fn in functions]


CASES |= {
    "unary": (each_of(UNARY), UNIT),
    "above one": (
        lambda a: (lax.acosh(a), lax.zeta(a, a), lax.polygamma(1.0, a), lax.betainc(a, a, a - 1)),
        UNIT + 1,
    ),
    "binary": (each_of(BINARY), UNIT, UNIT[::-1]),
    "ternary": (each_of("fma fmuladd"), UNIT, V, V),
    "integer unary": (each_of("bitwise_not clz population_count"), INTS),
    "integer binary": (each_of(INTEGER), WORDS, WORDS % 7),
}


if "random_poisson" in str(jax.make_jaxpr(random.poisson)(key(), 1.0)):  # else a large loop
    CASES["poisson"] = random.poisson, key(), np.abs(X[:2, :2])


# The operations on arrays that cannot shard in a case. All others must.
STAY_WHOLE = {
    "total order": "sort",
    "dot of integers": "dot_general",  # of booleans
    "cholesky update": "cholesky_update",
    "other generators": "random_bits random_seed random_split",
    "bit generator": "rng_bit_generator",
    "callback": "pure_callback",
}


def graph_of(fn, args, mesh):
    closed, _ = trace(fn, args, mesh.abstract_mesh)
    return simplify(build_graph(closed, Sizes(mesh.shape), CPU, Boundary.free(closed)))


@pytest.mark.parametrize("name", CASES)
def test_rule(name, cpu_mesh):
    fn, *args = CASES[name]
    many = name in ("unary", "above one", "binary", "cumulative", "gamma")
    is_slow = name in ("solve", "cholesky", "tridiagonal solve")
    one_axis = is_slow or (BRIEF and name != "constraint")  # that pins one, and needs another
    mesh = cpu_mesh(x=4) if many else cpu_mesh(x=2) if one_axis else cpu_mesh(x=2, y=2)
    graph = graph_of(fn, args, mesh)
    nodes = [op for op in graph.nodes if op.name != "port"]
    table = strategy_table(graph, Sizes(mesh.shape), CPU)

    def shards(op):
        space = table[op]
        splitting = [index for index, factor in enumerate(space.factors) if factor.places]
        return any(space.get((Claim(i, 1, axis),)) for i in splitting for axis in mesh.shape)

    whole = {op.name for op in nodes if max(v.size for v in op.tensors) > 1 and not shards(op)}
    assert whole <= set(STAY_WHOLE.get(name, "").split())
    layouts = sp.testing.check_rule(fn, *args, mesh=mesh)
    assert layouts > len({table[op] for op in nodes if shards(op)})


MOVES = (
    "select, transpose, stack, reshape across, tile, top_k, short slice, strided slice, split, "
    "roll, pad, reverse, dynamic slice, dynamic update, filled lookup, window lookup, scatter"
)
SUMS = "sum, cumsum, dot, conv, ragged dot, scatter-add"


def in_type(dtype, args):
    if dtype == "int8":
        args = [x * 40 if np.result_type(x) == "f4" else x for x in args]
    return [x.astype(jnp.dtype(dtype)) if np.result_type(x) == "f4" else x for x in args]


@pytest.mark.parametrize("name", MOVES.split(", "))
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fnuz"])
def test_rules_that_move_narrow_types(name, dtype, cpu_mesh):
    fn, *args = CASES[name]
    args = [x.astype("f4") for x in args] if name == "top_k" else args
    assert sp.testing.check_rule(fn, *in_type(dtype, args), mesh=cpu_mesh(x=4)) > 1


@pytest.mark.parametrize("name", SUMS.split(", "))
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
def test_rules_that_add_narrow_types(name, dtype, cpu_mesh):
    fn, *args = CASES[name]
    assert sp.testing.check_rule(fn, *in_type(dtype, args), mesh=cpu_mesh(x=4)) > 1


# In a process of its own, because other tests import Pallas and define primitives.
LIST_PRIMITIVES = """
    import gc
    import jax.nn, jax.scipy.fft, jax.scipy.linalg, jax.scipy.ndimage, jax.scipy.signal
    import jax.scipy.sparse.linalg, jax.scipy.special, jax.scipy.stats
    from jax.extend.core import Primitive

    print(*(each.name for each in gc.get_objects() if issubclass(type(each), Primitive)))
"""


def test_every_primitive_is_ruled_or_unsupported():
    unsupported = {name for names in UNSUPPORTED.values() for name in names}
    assert set(python(LIST_PRIMITIVES).split()) - set(RULES) - set(REWRITES) - unsupported == set()
    assert not unsupported & set(RULES)


def test_every_rule_is_validated():
    mesh, seen = sp.cpu_mesh(x=2, y=2), set()
    for fn, *args in CASES.values():
        seen |= {RULES[op.name] for op in graph_of(fn, args, mesh).nodes}
    built_in = {
        maker
        for maker in RULES.values()
        if maker.__module__.startswith("shardprop.rules.") and maker.__doc__
    }
    # XLA partitions these. Two need the mesh (see test_inner_features), and one needs a GPU.
    newer = {"_empty", "_empty_scalar", "_poisson"}  # JAX 0.10 emits none of them
    # Those of collectives need a `shard_map`: see test_shard_map.
    # Those of slots need a pipeline: see test_pipelines.
    elsewhere = {x for x in built_in if x.__module__.endswith((".collectives", ".slots"))}
    unseen = {maker.__name__ for maker in built_in - seen - elsewhere} - newer
    assert unseen == {"_shard_map", "_custom_partitioning", "_cudnn_attention"}


def test_convolutions_for_cpus_have_their_features_last():
    """Inside a loop, XLA runs any other order several times slower."""
    gradient = jax.grad(lambda w, x: lax.conv(x, w, (1, 1), "SAME").sum())
    lowered = sp.jit(gradient, mesh=sp.cpu_mesh(x=2)).lower(draw(4, 3, 3, 3), draw(8, 3, 6, 6))
    assert "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]" in lowered.as_text()
