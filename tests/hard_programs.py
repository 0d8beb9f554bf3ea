"""Random programs on hard values: those that only move data, and those that add up terms that
cancel, over long loops and in narrow types."""

import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardprop.testing.validator import special_floats
from tests import programs
from tests.programs import Program, step

REARRANGING = [
    programs.transpose,
    programs.reshape,
    programs.broadcast,
    programs.cut,
    programs.rearrange,
    programs.regular_lookup,
    programs.border,
    *[programs.lookup, programs.window, programs.constrain] * 2,
]
MOVING, ADDING = [*REARRANGING], [*REARRANGING]
ADDING += [programs.total, programs.product, programs.scale, programs.scan] * 2


class Moving(Program):
    """Every bit of its results is a bit of an argument or of a constant."""

    extensions, adds = MOVING, False
    dtypes = ("float32",) * 3 + ("float16", "bfloat16", "complex64", "int8", "int16")
    dtypes += ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz")

    def data(self, rng, shape, dtype):
        if dtype.kind == "i":
            return rng.integers(-128, 128, shape).astype(dtype)
        if dtype.kind == "c":
            parts = self.data(rng, (*shape, 2), np.dtype("float32"))
            return parts.view(dtype).reshape(shape)
        data, special = np.array(rng.normal(size=shape), dtype), special_floats(dtype)
        if dtype.name == "float8_e5m2":  # on one CPU too, XLA changes its NaNs as it moves them
            special = special[~np.isnan(special)]
        return np.where(rng.random(shape) < 0.6, rng.choice(special, shape), data)


class Adding(Program):
    """Its arguments are large and of one sign in the first half of a dimension, and of the other
    in the second half. So the terms of a sum across devices are far larger than the sum."""

    extensions = ADDING
    dtypes = ("float32", "float32", "bfloat16", "float16")

    def data(self, rng, shape, dtype):
        data = np.array(rng.integers(-8, 9, shape) / 8)
        if shape and self.rng.random() < 0.7:
            dim = self.rng.choice([-1, self.rng.randrange(len(shape))])
            signs = np.sign(np.arange(shape[dim]) - (shape[dim] - 1) / 2)
            offset = 1000.1 if dtype.itemsize == 4 else 4
            np.moveaxis(data, dim, -1)[...] += offset * signs
        return data.astype(dtype)


def shaped_like(mask, x):
    return mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))


@step(2, into=MOVING)
def where(p, x):
    return p.add("where", jnp.where, p.argument(x.shape, "bool"), x, p.like(x))


@step(2, rank=1, filled=True, into=MOVING)
def read_row(p, x):
    dim = p.dim(x)
    at = p.rng.randrange(x.shape[dim])
    return p.add(f"row {at} of {dim}", partial(lax.index_in_dim, index=at, axis=dim), x)


@step(2, rank=1, filled=True, into=MOVING)
def reads_in_a_loop(p, x):
    rows = p.argument((p.rng.choice([0, 1, 3, 40]),), "int32", 0, x.shape[0] - 1)
    result = p.rng.randrange(3)

    def fn(x, rows, first):
        def trip(state, row):
            latest, buffer = state
            return (x[row], buffer.at[row % 2].set(x[row])), latest

        (latest, buffer), stack = lax.scan(
            trip, (first, jnp.zeros((3, *first.shape), x.dtype)), rows
        )
        return [latest, buffer, stack][result]

    return p.add(f"reads in a loop {result}", fn, x, rows, p.like(x, x.shape[1:]))


@step(rank=1, filled=True, into=MOVING)
def branch(p, x):
    def fn(which, x, y):
        return lax.cond(which, lambda: x[-1], lambda: y)

    return p.add("cond", fn, p.argument((), "bool"), x, p.like(x, x.shape[1:]))


@step(2, kinds="f", into=MOVING)
def beside_a_sum(p, x):
    """A partial sum of small whole numbers is exact, but must not share its reduction with `x`."""
    counts = p.argument((*x.shape, 8), "bool")

    def fn(x, counts):
        return jnp.stack([x, lax.reduce_sum(counts.astype(x.dtype), (x.ndim,))])

    fits = x.dtype.itemsize > 1 and math.prod(x.shape) < 3000
    return p.add("beside a sum", fn, x, counts) if fits else None


@step(2, rank=1, kinds="fi", filled=True, into=MOVING)
def top_k(p, x):
    k, part = p.rng.randint(1, min(3, x.shape[-1])), p.rng.randrange(2)
    if part:  # take what the indices point to, so that the program keeps its type
        return p.add(
            f"top {k} by index", lambda x: jnp.take_along_axis(x, lax.top_k(x, k)[1], -1), x
        )
    return p.add(f"top {k}", lambda x: lax.top_k(x, k)[0], x)


@step(3, into=ADDING)
def add(p, x):
    fn = p.rng.choice([jnp.add, jnp.subtract])
    return p.add(fn.__name__, fn, x, p.like(x))


@step(rank=1, into=ADDING)
def running_total(p, x):
    return p.add("cumsum", partial(jnp.cumsum, axis=p.dim(x)), x)


@step(2, rank=1, into=ADDING)
def bracket(p, x):
    """Two large sums that cancel, though no device's terms do, and then a small one."""

    def fn(a, b, x):
        return (a.sum(-1) - b.sum(-1)) + (x / 1024).sum(-1)

    a, b = (p.argument(x.shape, x.dtype) for _ in range(2))
    p.args[-1] = b.index, np.flip(p.args[-2][1], -1).copy()
    return p.add("bracket", fn, a, b, x)


# Each takes two carries and a sum across devices, and gives the carries' next values.
RECURRENCES = {
    "total": lambda a, b, term: (a + term, b),
    "two totals": lambda a, b, term: (a + term / 4, b - term),
    "residuals": lambda a, b, term: (a + ((term + 16) - 16), b),
    "average": lambda a, b, term: (0.875 * a + term / 8, b),
    "motion": lambda a, b, term: (a + b / 64, b + term / 64),
    "turns": lambda a, b, term: (b + term, a),
    "some trips": lambda a, b, term: (jnp.where(b % 2 == 0, a + term, a), (b + 1) % 2),
    "one place": lambda a, b, term: (a.at[..., :1].add(term[..., -1:]) if a.ndim else a + term, b),
    "scattered": lambda a, b, term: (
        a.at[(b.ravel()[:1] % 2).astype("int32")].add(term[:1]) if a.ndim else a - term,
        (b + 1) % 2,
    ),
}


def _repeat(kind, trips, trip, state):
    """`trip(i, state)` for each trip, in one of the ways that users write a loop."""
    if kind == "unrolled":
        for i in range(min(trips, 24)):
            state = trip(i, state)
        return state
    if kind == "nested":
        inner = lambda i, state: lax.fori_loop(0, 4, lambda j, s: trip(4 * i + j, s), state)  # noqa: E731
        return lax.fori_loop(0, trips // 4, inner, state)
    if kind == "while":  # the planner cannot count these trips
        going = lambda pair: pair[0] * pair[0] < trips * trips  # noqa: E731
        return lax.while_loop(going, lambda pair: (pair[0] + 1, trip(*pair)), (0, state))[1]
    return lax.fori_loop(0, trips, trip, state)


@step(12, rank=1, filled=True, into=ADDING)
def long_loop(p, x):
    trips, name = p.rng.choice([0, 1, 3, 12, 100, 3000, 3000]), p.rng.choice(list(RECURRENCES))
    kind = p.rng.choice(["scan", "scan", "while", "nested", "unrolled", "stacked"])
    multiplies, from_zero = p.rng.random() < 0.5, p.rng.random() < 0.7
    if math.prod(x.shape) > 600:
        return None

    def fn(x, first):
        def term(i):
            weights = jnp.full(x.shape[-1], 1 + (i % 3) / 8, x.dtype)
            return x @ weights if multiplies else (x * weights).sum(-1)

        if kind == "stacked":
            return lax.map(term, jnp.arange(trips)).sum(0)
        start = jnp.zeros_like(first)
        state = start if from_zero else first, start
        return _repeat(kind, trips, lambda i, s: RECURRENCES[name](*s, term(i)), state)[0]

    title = f"{kind} loop of {trips}: {name}, product {multiplies}, from zero {from_zero}"
    return p.add(title, fn, x, p.like(x, x.shape[:-1]))


def assert_as_accurate(got, fn, args, seed=0):
    """Hold every device's error, against float64, to the size of one device's.

    One run may be lucky, and the order within a reduction is free. So one device's error is the
    worst of several runs, on arguments that each differ from these in their last bits.
    Another shifts all of an argument one way, in float64: any order of a sum may lose that much.
    """

    def floats(convert):
        return [convert(x) if jnp.issubdtype(x.dtype, np.floating) else x for x in args]

    def nudged(x):
        change = rng.choice([-1, 0, 1], x.shape) * float(jnp.finfo(x.dtype).eps)
        return np.asarray(x.astype("f8") * (1 + change)).astype(x.dtype)

    def shifted(x):
        share = next(shares) * float(jnp.finfo(x.dtype).eps) / 8
        return x.astype("f8") + share * np.abs(x.astype("f8"))

    shares = itertools.cycle([1, -1, 0.5])  # unlike, so that a difference does not hide them
    rng, one_device = np.random.default_rng(seed), jax.jit(fn)
    with jax.enable_x64(True):
        exactly = jax.jit(fn)
        exact = jax.tree.leaves(exactly(*floats(lambda x: x.astype("f8"))))
        moved = jax.tree.leaves(exactly(*floats(shifted)))
    runs = [
        jax.tree.leaves(one_device(*each)) for each in [args, *(floats(nudged) for _ in range(4))]
    ]
    leaves = jax.tree.leaves(got, lambda x: hasattr(x, "full"))
    for mine, right, *theirs in zip(leaves, exact, *runs, moved, strict=True):
        mine, right = mine.full() if hasattr(mine, "full") else mine, np.asarray(right)
        assert (mine.shape, mine.dtype) == (theirs[0].shape, theirs[0].dtype)
        errors = np.abs([np.asarray(each, "f8") - right for each in theirs]).max(0)
        finite = np.isfinite(errors)  # one device overflows elsewhere
        rounding = float(jnp.finfo(mine.dtype).eps) * np.abs(right[finite]).max(initial=0)
        allowed = 16 * max(errors[finite].max(initial=0), rounding)
        for shard in mine.addressable_shards if mine.size else ():
            error = np.abs(np.asarray(shard.data, "f8") - right[shard.index])
            worst = np.asarray(error)[finite[shard.index]].max(initial=0)
            assert worst <= allowed, f"an error of {worst} on {shard.device}, over {allowed}"
