"""`lax.associative_scan` along a sharded dimension."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardprop as sp
from shardprop.algorithms.catalogue import with_algorithms
from tests.helpers import algorithms_used, draw, not_when_brief, searches, struct
from tests.test_rules import graph_of

USED = ("associative scans in blocks",)


def then(early, late):
    return early[0] * late[0], early[1] * late[0] + late[1]


def recurrence(a, b, **options):
    return lax.associative_scan(then, (a, b), **options)[1]


def trained(fn):
    return jax.value_and_grad(lambda a, b: jnp.sin(fn(a, b)).sum(), (0, 1))


def matrices(a, b):
    return lax.associative_scan(jnp.matmul, jnp.eye(4) + a[:, None] * b[..., None] / 8)


def shared_decay(a, b):
    """Under the `vmap`, only one of the two arrays has a batch."""
    return jax.vmap(lambda b: recurrence(jnp.broadcast_to(a[0], a.shape), b))(jnp.stack([b, a]))


def layers(a, b):
    return lax.scan(lambda h, w: (jnp.tanh(recurrence(a / w, h)), None), b, jnp.arange(1.0, 3))[0]


def segments(a, b):
    def within(early, late):
        return early[0] | late[0], jnp.where(late[0], late[1], jnp.maximum(early[1], late[1]))

    return lax.associative_scan(within, (a.T > 0.8, b.T), axis=1)


CASES = {
    "with other terms": (trained(lambda a, b: recurrence(a, b) * a + b), 6, 15),
    "in reverse": (trained(partial(recurrence, reverse=True)), 6, 15),
    "flags along columns": (segments, 8, 19),
    "matrices": pytest.param(trained(matrices), 8, 16, marks=not_when_brief),
    "a shared decay": pytest.param(trained(shared_decay), 4, 8, marks=not_when_brief),
    "in scanned layers": pytest.param(trained(layers), 4, 8, marks=not_when_brief),
}


@pytest.mark.parametrize(("fn", "devices", "length"), CASES.values(), ids=CASES)
def test_blocks_give_one_devices_results(fn, devices, length):
    assert algorithms_used(fn, np.tanh(draw(length, 4)), draw(length, 4), devices=devices) == USED


@pytest.mark.parametrize("reverse", [False, True])
def test_each_pass_exchanges_only_totals(reverse, cpu_mesh):
    fn, args = partial(recurrence, reverse=reverse), [struct(256, 256)] * 2
    options = {"mesh": cpu_mesh(x=8), "in_shardings": P("x"), "out_shardings": P("x")}
    forward = sp.audit(sp.jit(fn, **options).lower(*args).compile())
    assert forward.launches == 1 and forward.wire_bytes == 2 * 7 * 256 * 4
    gradient = sp.jit(lambda a, b: trained(fn)(a, b)[1], **options).plan(*args)
    assert gradient.wire_bytes <= 2 * forward.wire_bytes


def test_a_derivative_of_the_functions_own_is_kept():
    def damped(early, late):
        return early + lax.stop_gradient(late)

    fn = trained(lambda a, b: lax.associative_scan(damped, a * b))
    algorithms_used(fn, draw(16, 2), draw(16, 2), devices=4)
    ramp = jax.grad(lambda a: lax.associative_scan(damped, a).sum())
    assert algorithms_used(ramp, draw(16), devices=4) == ()


def test_the_first_block_may_be_too_large_to_square():
    a = np.float32([1e10, 1e10, 1e-10, 1e-10, 1, 1, 1, 1])
    fn = jax.grad(lambda a: lax.associative_scan(jnp.multiply, a)[-1] ** 2)
    assert algorithms_used(fn, a, devices=4) == USED


def test_a_scan_that_needs_no_exchange_is_planned_once(cpu_mesh):
    by_columns = {"in_shardings": P(None, "x"), "out_shardings": P(None, "x")}
    with searches() as made:
        sp.jit(recurrence, mesh=cpu_mesh(x=8), **by_columns).plan(*[struct(64, 4096)] * 2)
    assert len(made) == 1


def test_two_scans_of_one_array_are_not_taken_for_each_other():
    def both(a, b):
        steps = jnp.eye(4) + a[:, None] * b[..., None] / 4
        flipped = lax.associative_scan(lambda x, y: y @ x, steps)
        return lax.associative_scan(jnp.matmul, steps) + 2 * flipped

    algorithms_used(trained(both), draw(8, 4), draw(8, 4, seed=1), devices=2)


@not_when_brief
def test_every_unrolled_layer_finds_its_own_gradient(cpu_mesh):
    def deep(a, b):
        for layer in range(8):
            b = jnp.tanh(recurrence(a + layer, b))
        return b

    graph = graph_of(trained(deep), [struct(8, 2)] * 2, cpu_mesh(x=2))
    rewritten, _ = with_algorithms(graph, USED, 2)
    assert not [
        op
        for op in rewritten.ops
        if op.name == "slice" and len(op.inputs[0].shape) == 2 < op.inputs[0].shape[0]
    ]
