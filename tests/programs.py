"""Random programs, with meshes and layouts, whose results do not depend on the order of sums.

`hard_programs` has other kinds.
"""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

MESHES = [(2,), (3,), (4,), (5,), (8,), (2, 2), (2, 3), (3, 2), (4, 2), (1, 4), (2, 2, 2)]
SIZES = [0, 1, 1, 2, 2, 3, 4, 4, 5, 6, 6, 7, 8, 8, 8, 9, 12, 12, 16, 16, 24]
EXACT = 2**21  # float32 adds whole numbers below this without rounding


@dataclasses.dataclass(frozen=True)
class Var:
    """`bound` limits its magnitude; it is infinite once the value may have been rounded."""

    index: int
    shape: tuple
    dtype: np.dtype
    bound: float
    finite: bool

    @property
    def kind(self):
        return "f" if jnp.issubdtype(self.dtype, np.floating) else self.dtype.kind

    @property
    def orderable(self):
        """Whether a comparison of its elements comes out the same however it was summed."""
        return self.bound < EXACT and self.kind != "c"


STEPS = []


class Program:
    """Attributes:
    extensions: the ways to extend it.
    adds: whether writes may add to what was there.
    dtypes: of its first argument.
    data: if set, draws the arguments of those types.
    """

    extensions, adds, dtypes, data = STEPS, True, ("float32",), None

    def __init__(self, rng):
        self.rng, self.vars, self.args, self.steps = rng, [], [], []
        self.mesh = dict(zip("xyz", rng.choice(MESHES)))
        self.sizes = [rng.choice(SIZES) for _ in range(3)]
        self.argument(self.shape(rng.randint(1, 3)), rng.choice(self.dtypes))
        for _ in range(rng.randint(1, 8)):
            x = rng.choice(
                [v for v in self.vars if not self.data or v.dtype.name in self.dtypes][-3:]
            )
            while rng.choice(self.extensions)(self, x) is None:
                pass
        made = [step[2] for step in self.steps]
        unread = set(made).difference(*(step[1] for step in self.steps))
        self.results = sorted({made[-1], rng.choice(made), *(unread if self.data else ())})
        self.differentiate = rng.random() < 0.25 and all(self._differentiable(v) for v in self.vars)

    def _differentiable(self, var):
        return not self.data and var.finite and not any("while" in step[3] for step in self.steps)

    def shape(self, rank):
        return tuple(self.rng.choice(self.sizes) for _ in range(rank))

    def dim(self, x):
        return self.rng.randrange(len(x.shape))

    def spec(self, rank):
        dims = [[] for _ in range(rank)]
        for axis in self.rng.sample(list(self.mesh), len(self.mesh)):
            if rank and self.rng.random() < 0.8:
                self.rng.choice(dims).append(axis)
        return P(*(tuple(axes) or None for axes in dims))

    def argument(self, shape, dtype=None, low=-3, high=3, tame=False):
        dtype = jnp.dtype(
            dtype or self.rng.choice(["float32"] * 4 + ["int32", "bool", "complex64"])
        )
        rng = np.random.default_rng(self.rng.randrange(2**32))
        data = np.array(rng.integers(low, high + 1, shape))
        data = np.array(
            data > 0 if dtype.kind == "b" else data * (1 + 1j if dtype.kind == "c" else 1), dtype
        )
        infinite = dtype.kind == "f" and not tame and self.rng.random() < 0.1
        if infinite:
            data[rng.random(shape) < 0.1] = self.rng.choice([np.inf, -np.inf])
        if self.data and dtype.name in self.dtypes:
            data = self.data(rng, tuple(shape), dtype)
        self.vars.append(
            Var(len(self.vars), tuple(shape), dtype, 2 * max(-low, high), not infinite)
        )
        self.args.append((self.vars[-1].index, data))
        return self.vars[-1]

    def like(self, x, shape=None):
        """An old value or a new argument, of `x`'s dtype."""
        shape = x.shape if shape is None else tuple(shape)
        old = [v for v in self.vars if (v.shape, v.dtype) == (shape, x.dtype)]
        return (
            self.rng.choice(old)
            if old and self.rng.random() < 0.6
            else self.argument(shape, x.dtype)
        )

    def add(self, name, fn, *inputs, bound=None, finite=True):
        structs = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in inputs]
        out = structs[0] if name.startswith("constrain") else jax.eval_shape(fn, *structs)
        bound = max(v.bound for v in inputs) if bound is None else bound
        exact = out.dtype.kind in "iub" and all(v.bound < EXACT or v.kind in "iub" for v in inputs)
        finite = finite and all(v.finite for v in inputs)
        self.vars.append(
            Var(len(self.vars), out.shape, out.dtype, min(bound, 1e6) if exact else bound, finite)
        )
        self.steps.append((fn, [v.index for v in inputs], self.vars[-1].index, name))
        return self.vars[-1]

    def evaluate(self, constrain, *args):
        values = dict(zip((index for index, _ in self.args), args))
        for fn, inputs, output, name in self.steps:
            skipped = name.startswith("constrain") and not constrain
            values[output] = values[inputs[0]] if skipped else fn(*(values[i] for i in inputs))
        return [values[index] for index in self.results]

    def function(self, constrain):
        if not self.differentiate:
            return partial(self.evaluate, constrain)

        def total(*args):
            results = self.evaluate(constrain, *args)
            return sum(jnp.real(x).astype("float32").sum() for x in results), results

        floats = [i for i, (_, data) in enumerate(self.args) if data.dtype.kind == "f"]

        def gradient(*args):
            # Plus one, because a gradient that cancels, as a softmax's does, is only rounding.
            gradients, results = jax.grad(total, floats, has_aux=True)(*args)
            return [each + 1 for each in gradients], results

        return gradient

    def __repr__(self):
        lines = [f"v{i} = argument {data.dtype}{data.shape}" for i, data in self.args]
        lines += [
            f"v{out} = {name} {ins} -> {self.vars[out].shape}" for _, ins, out, name in self.steps
        ]
        return "\n".join(
            [f"mesh {self.mesh}, gradient {self.differentiate}", *lines, f"return {self.results}"]
        )


def step(weight=1, rank=0, kinds="fibc", filled=False, orderable=False, into=STEPS):
    """Register a way to extend a program from a value. It returns None where it does not apply."""

    def register(extend):
        def guarded(p, x):
            fits = len(x.shape) >= rank and x.kind in kinds and not (filled and 0 in x.shape)
            return extend(p, x) if fits and (x.orderable or not orderable) else None

        into.extend([guarded] * weight)
        return guarded

    return register


@step(3, kinds="fic")
def arithmetic(p, x):
    y = p.like(x, [n if p.rng.random() < 0.8 else 1 for n in x.shape])
    fn = p.rng.choice([jnp.add, jnp.subtract, jnp.multiply])
    return p.add(fn.__name__, fn, x, y, bound=2 * x.bound * y.bound)


@step(kinds="fic")
def scale(p, x):
    factor = p.rng.choice([2, -1, 0])
    return p.add(f"times {factor}", lambda x: x * factor, x, bound=2 * x.bound)


@step(2, kinds="f", orderable=True)
def nonlinear(p, x):
    name = p.rng.choice(["tanh", "reciprocal", "log", "softmax"])
    fn = {
        "tanh": jnp.tanh,
        "reciprocal": lambda x: 1 / (x * x + 0.0),
        "log": lambda x: jnp.log(jnp.abs(x)),
        "softmax": lambda x: jax.nn.softmax(x, axis=-1 if x.ndim and x.size else None),
    }[name]
    return p.add(name, fn, x, bound=math.inf, finite=name in ("tanh", "softmax"))


@step(2, orderable=True)
def select(p, x):
    y = p.like(x)
    return p.add("where", lambda x, y: jnp.where(x > 0, y, x), x, y)


@step(orderable=True)
def cast(p, x):
    dtype = p.rng.choice(["float32", "int32", "bool", "complex64"]) if x.finite else "float32"
    return p.add(f"astype {dtype}", lambda x: x.astype(dtype), x)


@step(3, rank=1)
def total(p, x):
    dims, keep = tuple({p.dim(x), p.dim(x)}), p.rng.random() < 0.3
    return p.add(
        f"sum {dims}", lambda x: x.sum(dims, keepdims=keep), x, bound=x.bound * math.prod(x.shape)
    )


@step(3, rank=1, filled=True, orderable=True)
def order(p, x):
    dim, k = p.dim(x), p.rng.randint(1, x.shape[-1])
    names = ["max", "min", "argmax", "argmin", "any", "sort", "argsort", "top_k", "prod"]
    name = p.rng.choice(names[:5] if x.kind == "b" or not x.finite else names)
    special = {
        "top_k": lambda x: lax.top_k(x + 0, k)[0],
        "prod": lambda x: jnp.clip(x, -1, 1).prod(dim),
    }
    fn = special.get(name) or partial(getattr(jnp, name), axis=dim)
    return p.add(f"{name} {dim} {k}", fn, x, bound=max(x.bound, x.shape[dim]))


@step(2, rank=1, kinds="fic")
def cumulative(p, x):
    fn = p.rng.choice([lax.cumsum, lax.cummax] if x.orderable and x.finite else [lax.cumsum])
    dim, reverse = p.dim(x), p.rng.random() < 0.5
    return p.add(
        f"{fn.__name__} {dim}",
        partial(fn, axis=dim, reverse=reverse),
        x,
        bound=x.bound * x.shape[dim],
    )


@step(4, rank=1, kinds="fic")
def product(p, x):
    dim = p.dim(x)
    y = p.like(x, (x.shape[dim], *p.shape(1)))
    return p.add(
        f"dot {dim}",
        lambda x, y: jnp.tensordot(x, y, (dim, 0)),
        x,
        y,
        bound=2 * x.bound * y.bound * y.shape[0],
    )


@step(2, rank=2)
def transpose(p, x):
    order = p.rng.sample(range(len(x.shape)), len(x.shape))
    return p.add(f"transpose {order}", lambda x: x.transpose(order), x)


@step(3, rank=1, filled=True)
def reshape(p, x):
    shape, rest = [], math.prod(x.shape)
    for _ in range(p.rng.randint(0, 2)):
        shape.append(p.rng.choice([n for n in range(1, 25) if rest % n == 0]))
        rest //= shape[-1]
    shape.insert(p.rng.randint(0, len(shape)), rest)
    return p.add(f"reshape {shape}", lambda x: x.reshape(shape), x)


@step()
def broadcast(p, x):
    shape = p.shape(1) + x.shape
    return p.add("broadcast", lambda x: jnp.broadcast_to(x, shape), x) if len(shape) < 5 else None


@step(3, rank=1)
def cut(p, x):
    def bounds(size):
        ends = [p.rng.choice([None, p.rng.randint(-size, size)]) for _ in range(2)]
        return (
            slice(*ends, p.rng.choice([1, 1, 1, 2, 3, -1])) if p.rng.random() < 0.6 else slice(None)
        )

    index = tuple(map(bounds, x.shape))
    if p.rng.random() < 0.6:
        return p.add(f"slice {index}", lambda x: x[index], x)
    y, how = (
        p.like(x, np.empty(x.shape)[index].shape),
        "set" if x.kind == "b" or not p.adds else p.rng.choice(["set", "add"]),
    )
    return p.add(
        f"{how} {index}", lambda x, y: getattr(x.at[index], how)(y), x, y, bound=x.bound + y.bound
    )


@step(4, rank=1)
def rearrange(p, x):
    dim, shift = p.dim(x), p.rng.randint(-9, 9)
    widths = [
        (p.rng.randint(0, 3), p.rng.randint(0, 3), p.rng.choice([0, 0, 1]))
        if d == dim
        else (0, 0, 0)
        for d in range(len(x.shape))
    ]
    name, fn = p.rng.choice([
        (f"roll {shift}", lambda x, y: jnp.roll(x, shift, dim)),
        ("concatenate", lambda x, y: jnp.concatenate([x, y, x], dim)),
        ("stack", lambda x, y: jnp.stack([x, y], dim)[..., ::-1]),
        ("swap halves", lambda x, y: jnp.concatenate(jnp.array_split(x, 2, dim)[::-1], dim)),
        (f"pad {widths}", lambda x, y: lax.pad(x, jnp.ones((), x.dtype), widths)),
    ])  # fmt: skip
    return p.add(f"{name} {dim}", fn, x, p.like(x)) if math.prod(x.shape) < 3000 else None


@step(2, rank=1, kinds="fic", filled=True)
def stencil(p, x):
    dim, write = p.dim(x), p.rng.random() < 0.5
    left, middle, right = (
        (slice(None),) * dim + (slice(*ends),) for ends in [(-2,), (1, -1), (2, None)]
    )

    def fn(u):
        change = u[left] + u[right] - 2 * u[middle]
        return u.at[middle].add(change) if write else change

    return p.add(f"stencil {dim} {write}", fn, x, bound=5 * x.bound)


@step(4, rank=1, filled=True)
def lookup(p, x):
    dim, mode = p.dim(x), p.rng.choice(["clip", "fill"])
    rows = p.argument(p.shape(1), "int32", -x.shape[dim] - 2, x.shape[dim] + 2)
    if p.rng.random() < 0.5 or not p.adds:
        fill = {"fill_value": x.dtype.type(1)} if mode == "fill" else {}
        return p.add(
            f"take {dim} {mode}", lambda x, i: jnp.take(x, i, dim, mode=mode, **fill), x, rows
        )
    if x.kind == "b":
        return None
    how = p.rng.choice(["add", "max"] if x.orderable and x.finite else ["add"])
    y = p.argument((*x.shape[:dim], *rows.shape, *x.shape[dim + 1 :]), x.dtype, tame=True)

    def fn(x, i, y):
        return getattr(x.at[(slice(None),) * dim + (i,)], how)(y, mode=mode)

    return p.add(f"scatter {how} {dim} {mode}", fn, x, rows, y, bound=x.bound + 150)


@step(3, rank=1, kinds="fic", filled=True)
def regular_lookup(p, x):
    def indices(size):
        at, shift = np.arange(size, dtype="i4"), p.rng.randint(-3, 3)
        return p.rng.choice([(at + shift) % size, (at + shift).clip(0, size - 1), at[::2], at[:1]])

    dims = sorted({p.dim(x), p.dim(x)})
    columns = list(np.ix_(*(indices(x.shape[dim]) for dim in dims)))
    columns = dict(zip(dims, columns if p.rng.random() < 0.7 else [c.T for c in columns]))
    index = tuple(columns.get(dim, slice(None)) for dim in range(len(x.shape)))
    if p.rng.random() < 0.5 or not p.adds:
        return p.add(f"read {index}", lambda x: x[index], x, bound=x.bound)
    y = p.like(x, np.empty(x.shape)[index].shape)
    bound = x.bound + 16 * y.bound
    return p.add(f"add {index}", lambda x, y: x.at[index].add(y), x, y, bound=bound)


@step(3, rank=1, filled=True)
def border(p, x):
    mode = p.rng.choice(["constant", "wrap", "edge", "reflect"])
    widths = [(p.rng.randint(0, 2), p.rng.randint(0, 2)) for _ in x.shape]
    starts = [p.rng.randint(0, sum(each)) for each in widths]
    index = tuple(slice(at, at + p.rng.choice([n, n, 1])) for at, n in zip(starts, x.shape))
    return p.add(f"pad {mode} {widths} {index}", lambda x: jnp.pad(x, widths, mode)[index], x)


@step(2, rank=1, filled=True)
def window(p, x):
    dim = p.dim(x)
    at, size = p.argument((), "int32", -2, x.shape[dim] + 3), p.rng.randint(1, x.shape[dim])
    if p.rng.random() < 0.5:
        return p.add(
            f"read {dim} {size}", lambda x, i: lax.dynamic_slice_in_dim(x, i, size, dim), x, at
        )
    y = p.like(x, (*x.shape[:dim], size, *x.shape[dim + 1 :]))
    return p.add(
        f"write {dim} {size}", partial(lax.dynamic_update_slice_in_dim, axis=dim), x, y, at
    )


@step(2, rank=1, kinds="f", filled=True, orderable=True)
def pool(p, x):
    sizes, strides = ([p.rng.choice([1, 1, 2, 3]) for _ in x.shape] for _ in range(2))
    first, how = p.rng.choice(
        [(0.0, lax.add), (-np.inf, lax.max)] if x.finite else [(0.0, lax.add)]
    )
    fn = lambda x: lax.reduce_window(x, first, how, sizes, strides, "SAME")  # noqa: E731
    return p.add(f"pool {how.__name__} {sizes} {strides}", fn, x, bound=x.bound * math.prod(sizes))


@step(2, rank=2, kinds="f", filled=True)
def convolve(p, x):
    if len(x.shape) > 3 or not x.finite:
        return None
    kernel = p.argument((p.rng.randint(1, 3), x.shape[-1], 2), "float32", tame=True)
    stride, before, within = (p.rng.choice([1, 1, 2]) for _ in range(3))
    padding = (p.rng.randint(1, 3), p.rng.randint(1, 3))

    def fn(x, kernel):
        x = x.reshape(-1, *x.shape[-2:])
        return lax.conv_general_dilated(
            x, kernel, [stride], [padding], [before], [within], ("NWC", "WIO", "NWC")
        )

    return p.add(
        f"conv {stride} {padding} {before} {within}",
        fn,
        x,
        kernel,
        bound=x.bound * 18 * x.shape[-1],
    )


@step(rank=1, kinds="fc", filled=True)
def fourier(p, x):
    fn = lambda x: jnp.fft.fftn(x, axes=range(x.ndim)[-2:])  # noqa: E731
    return p.add("fft", fn, x, bound=math.inf) if x.finite and x.bound < EXACT else None


@step(kinds="fi")
def noise(p, x):
    seed = p.rng.randrange(9)
    return p.add(
        "noise",
        lambda x: x + jax.random.randint(jax.random.key(seed), x.shape, 0, 3),
        x,
        bound=x.bound + 3,
    )


@step(3)
def constrain(p, x):
    spec = p.spec(len(x.shape))
    return p.add(f"constrain {spec}", lambda x: lax.with_sharding_constraint(x, spec), x)


@step(3, rank=1, kinds="fic")
def scan(p, x):
    w, reverse, stacked, remat = p.like(x, x.shape[1:]), *(p.rng.random() < 0.5 for _ in range(3))

    def fn(xs, w):
        def body(carry, x):
            return carry + (x * jnp.flip(w)).sum(0 if x.ndim else None) + x, carry

        body = jax.checkpoint(body) if remat else body
        return lax.scan(body, jnp.zeros_like(w), xs, reverse=reverse)[stacked]

    return p.add(f"scan {stacked}", fn, x, w, bound=3 * x.bound * w.bound * math.prod(x.shape[:2]))


@step(2, rank=1, kinds="fi", filled=True, orderable=True)
def loop(p, x):
    mapped = p.rng.random() < 0.5

    def fn(x):
        def going(state):
            return (state[0] < 3) & (state[1].max() < 4)

        return lax.while_loop(
            going, lambda state: (state[0] + 1, jnp.roll(state[1], 1) + 1), (0, x)
        )[1]

    return (
        p.add(f"while {mapped}", jax.vmap(fn) if mapped else fn, x, bound=x.bound + 3)
        if x.finite
        else None
    )


@step(rank=1, kinds="fi", orderable=True)
def branch(p, x):
    fn = lambda x: lax.cond(x.sum() > 0, jnp.flip, lambda x: x + x.sum(0), x)  # noqa: E731
    bound = x.bound * (1 + math.prod(x.shape))
    return p.add("cond", fn, x, bound=bound) if bound < EXACT else None
