"""What only moves or selects data keeps every bit, and constants fold as JAX computes them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import io_callback

import shardprop as sp
from shardprop.frontend.build import Boundary, build_graph
from shardprop.hardware.backend import CPU
from shardprop.ir.constants import known
from shardprop.sharding.layout import Sizes
from shardprop.testing import assert_matches
from shardprop.testing.validator import special_floats
from tests.helpers import SHARDS_EAGERLY, draw, kinds, run, struct

EIGHT_BITS = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"


@pytest.fixture
def same_bits(cpu_mesh):
    """Holds a function whose first argument is split by rows against one device."""

    def check(fn, *args, pins=None, **options):
        pins = pins or (P("x"), *[P()] * (len(args) - 1))
        planned = sp.jit(fn, mesh=cpu_mesh(x=8), in_shardings=pins, **options)
        assert_matches(planned(*args), jax.jit(fn)(*args), bitwise=True)
        return planned.plan(*args)

    return check


def special(*shape, dtype="float32"):
    if dtype == "complex64":
        return special(*shape, 2).view(dtype)[..., 0]
    return np.random.default_rng(0).choice(special_floats(jnp.dtype(dtype)), shape)


READS = {
    "row": lambda t, i: t[7],
    "traced row": lambda t, i: t[i[0]],
    "rows": lambda t, i: t[i],
    "rows, rearranged": lambda t, i: jnp.pad(t[i].T, 1)[::-1],
    "two reads": lambda t, i: jnp.where(i[:, None] > 9, t[i], t[i + 1]),
    "rows or the fill": lambda t, i: t.at[i + 4000].get(mode="fill", fill_value=-0.0),
    "in a loop": lambda t, i: lax.map(lambda row: t[row], i),
    "beside a sum": lambda t, i: jnp.stack([t[i[0]], (t != t).astype(t.dtype)[::64].sum(0)]),
    "beside a constant": lambda t, i: jnp.pad(t[i], 1, constant_values=-0.0),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "complex64"])
def test_reads_keep_every_bit(same_bits, name, dtype):
    rows = np.array([5, 4090, 2048, 5], "i4")
    plan = same_bits(READS[name], special(4096, 64, dtype=dtype), rows)
    assert plan.wire_bytes < 20_000  # the table stays where it is


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_what_xla_moves_keeps_every_bit(same_bits, dtype):
    def through_callbacks(x):
        y, count = jax.pure_callback(lambda v: (v, np.int32(3)), (x, struct(dtype="int32")), x)
        return io_callback(lambda v: v[0, 0], struct(dtype=dtype), y), y, count

    def through_a_ref(x, rows):
        ref = jax.new_ref(x)
        return ref[rows], jax.ref.swap(ref, rows + 1, x[:2]), ref[...]

    same_bits(through_callbacks, special(64, 8, dtype=dtype))
    same_bits(through_a_ref, special(4096, 64, dtype=dtype), np.array([5, 4000], "i4"))


def test_a_callback_that_returns_another_type_is_named(cpu_mesh):
    wrong = sp.jit(lambda x: jax.pure_callback(np.int32, x, x), mesh=cpu_mesh(x=1))
    with pytest.raises(Exception, match=r"is int32\[8\], but it was declared as float32\[8\]"):
        wrong(draw(8)).block_until_ready()


def test_a_read_keeps_what_is_packed_into_floats(same_bits):
    packed = np.random.default_rng(0).integers(-(2**31), 2**31, (4096, 8), "i4")
    packed[::2] |= 0x7F800000  # NaNs, quiet and signalling
    same_bits(lambda t, i: t[i].view("int32"), packed.view("f4"), np.arange(0, 4096, 99, "i4"))


def test_arithmetic_sees_the_sign_of_a_zero_that_was_read(same_bits):
    zeros = np.full((4096, 64), -0.0, "f4")
    same_bits(lambda y, i: (jnp.arctan2(y[7], -1.0), 1 / y[i], 1 / (2 * y[i])), zeros, np.int32(5))


def test_reads_are_sent_as_predicted(cpu_mesh):
    table, rows = draw(4096, 64, dtype="bfloat16"), draw(512, dtype="int32", low=0, high=4096)
    run(lambda t, i: t[i], table, rows, mesh=cpu_mesh(x=8), in_shardings=(P("x"), P()))


def test_adding_to_a_ref_keeps_the_rows_that_it_does_not_touch(same_bits):
    def add(table, rows, updates):
        ref = jax.new_ref(table)
        jax.ref.addupdate(ref, rows, updates)
        return ref[2:]

    args = special(8, 8), np.arange(2**16, dtype="i4") % 2, np.ones((2**16, 8), "f4")
    same_bits(add, *args, pins=(P(), P("x"), P("x")))


@pytest.mark.parametrize("how", ["add", "subtract", "max", "min"])
def test_a_scatter_keeps_the_rows_that_it_does_not_touch(same_bits, how):
    table = np.concatenate([np.ones((2, 8), "f4"), special(6, 8)])
    args = table, np.arange(2**16, dtype="i4") % 2, np.full((2**16, 8), 2, "f4")
    pins = P(), P("x"), P("x")
    plan = same_bits(lambda t, i, u: getattr(t.at[i], how)(u), *args, pins=pins)
    assert kinds(plan) == ["all_reduce"]


@pytest.mark.parametrize("how", ["set", "add", "max"])
def test_one_update_to_a_table_that_was_just_split(same_bits, how):
    def update(t, i, u):
        return getattr(t.at[i], how)(u, mode="clip")

    args = draw(15), np.array([1], "i4"), np.array([9], "f4")  # uneven, so it is split inside
    same_bits(update, *args, out_shardings=P("x"), hardware=SHARDS_EAGERLY)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e5m2"])
def test_padding_never_wins_top_k(same_bits, dtype):
    same_bits(lambda x: lax.top_k(x, 3), -np.full(50257, np.nan, jnp.dtype(dtype)))


def test_top_k_of_nans_that_were_computed(same_bits):
    plan = same_bits(lambda x: lax.top_k(x - x.max(), 3), np.full(50257, np.inf, "f4"))
    assert plan.wire_bytes < 1000


@pytest.mark.parametrize("dtype", [*EIGHT_BITS, "bfloat16", "float16", "float32"])
@pytest.mark.parametrize("nan", [np.nan, -np.nan, 1])
def test_extremes_keep_a_nan(cpu_mesh, dtype, nan):
    def fn(x):
        return [each.astype("f4") for each in (x.max(), x.min(), x.argmax(), x.argmin())]

    x = np.where(np.arange(1001) == 900, nan, 2.0 ** (np.arange(1001) % 5)).astype(jnp.dtype(dtype))
    plan = run(fn, x, mesh=cpu_mesh(x=8), in_shardings=P("x"), hardware=SHARDS_EAGERLY, tolerance=0)
    assert plan.collectives


@pytest.mark.parametrize(
    ("first", "combine"), [(1.0, lax.add), (2.0, lax.mul), (3.0, lax.max), (1.0, jnp.hypot)]
)
def test_a_window_with_an_initial_value_that_is_not_neutral(same_bits, first, combine):
    for padding in "SAME", "VALID":
        pool = lambda x, p=padding: lax.reduce_window(x, first, combine, (3,), (1,), p)  # noqa: E731
        same_bits(pool, np.arange(48, dtype="f4"), hardware=SHARDS_EAGERLY)


def test_a_general_window_with_a_neutral_value_exchanges_halos(same_bits):
    def pool(x):
        return lax.reduce_window(x, 1.0, lax.mul, (3,), (1,), "SAME")

    assert set(kinds(same_bits(pool, draw(2**16), out_shardings=P("x")))) == {"permute"}


def test_folding_honours_an_output_type(same_bits):
    def window(x):
        start = lax.mul(np.uint8(65), np.uint8(4), out_dtype=jnp.int32)
        return lax.dynamic_slice(x, (start,), (4,))

    same_bits(window, np.arange(272, dtype="f4"))


FOLDED = "add sub mul max min div rem bitwise_and lt le eq ne ge gt"


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "float32", "bfloat16"])
def test_whatever_is_folded_is_what_jax_computes(dtype):
    if "float" in dtype:
        values = np.concatenate([special_floats(jnp.dtype(dtype)), np.array([1, 3e38], dtype)])
    else:
        ends = np.iinfo(dtype)
        values = np.array([ends.min, ends.min + 1, 0, 1, 2, 7, ends.max - 1, ends.max], dtype)
    x, y = (np.ravel(each) for each in np.meshgrid(values, values))
    positive = np.maximum(y, np.ones_like(y))

    def fn(x, y, positive):
        names = [name for name in FOLDED.split() if "int" in dtype or name != "bitwise_and"]
        found = [getattr(lax, name)(x, other) for name in names for other in (y, positive)]
        found += [lax.sign(x), lax.clamp(y, x, positive), lax.select(x < y, lax.max(x, y), y)]
        found += [lax.select_n(np.int32(69), *[x] * 69, y), lax.iota(dtype, 300)]
        return found + [lax.max(x, y).astype(new) for new in ("bool", "int8", "uint32")]

    closed = jax.make_jaxpr(lambda: fn(x, y, positive))()
    graph = build_graph(closed, Sizes(x=2), CPU, Boundary.free(closed))
    folded = [known(port.inputs[0]) for port in graph.results]
    wanted = jax.jit(fn)(x, y, positive)
    pairs = [(mine, want) for mine, want in zip(folded, wanted) if mine is not None]
    assert len(pairs) >= (30 if "int" in dtype else 1)
    assert_matches(*zip(*pairs), bitwise=True)
