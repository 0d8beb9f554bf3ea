"""One of two processes that call `sp.jit` differently, and print what comes of it."""

import os
import sys
import time
from unittest import mock

import jax
import numpy as np
from jax import P
from jax.experimental import pallas as pl

import shardprop as sp
from shardprop.api import executable
from tests.helpers import struct

port, me = (int(argument.partition("=")[2]) for argument in sys.argv[1:])
sp.testing.join_loopback_cluster(port, 2, me)
mesh, x = jax.sharding.Mesh(np.array(jax.devices()), ("x",)), np.arange(8, dtype="f4").reshape(4, 2)


def attempt(name, fn=lambda x: 2 * x.sum(), x=x, spec=P("x"), **options):  # noqa: B008
    try:
        outcome = sp.jit(lambda x: fn(x), mesh=mesh, in_shardings=spec, **options)(x)
    except (sp.ShardingError, RuntimeError) as failure:
        outcome = failure
    os.write(1, f"{me}: {name}: {outcome}\n".encode())  # in one piece


@jax.custom_vjp
def scales_gradient(x):
    return x


scales_gradient.defvjp(lambda x: (x, None), lambda _, g: (g * (2 + me),))


def subtract(*refs):
    refs[2][...] = refs[me][...] - refs[1 - me][...]


def replan():
    """Only one host finds its first compilation over the limit."""

    def loss(ws, x):
        for w in ws:
            x = jax.numpy.tanh(x @ w)
        return x.sum()

    args = [np.full((256, 256), 1 / 256, "f4")] * 8, np.ones((1024, 256), "f4")
    step = sp.jit(jax.grad(loss), mesh=mesh, in_shardings=P("x"), memory_limit="12MiB")
    before, peaks = step.plan(*args), [int(12.5 * 2**20) if me else 1, 1]
    with mock.patch.object(executable, "peak_bytes", side_effect=peaks):
        sp.testing.assert_matches(step(*args), jax.jit(jax.grad(loss))(*args))
    os.write(1, f"{me}: replan: {before.peak_bytes} {step.plan(*args).peak_bytes}\n".encode())


attempt("same")
attempt("scalar", lambda x: (2 + me) * x.sum())
attempt("array", lambda x: (x * np.full(2, me)).sum())
attempt("shape", x=x[: 2 + 2 * me])
attempt("layout", spec=[P("x"), P(None, "x")][me])
attempt("failure", spec=[P("x"), P("nowhere")][me])
attempt("kernel", lambda x: sp.local("b h -> b h")(lambda v: v * (2 + me))(x).sum())
attempt("kernel's array", lambda x: sp.local("b _ -> b _")(lambda v: v * np.full(2, me))(x).sum())
attempt("kernel's gradient", jax.grad(lambda x: sp.local("b h -> b h")(scales_gradient)(x).sum()))
attempt("pallas", lambda x: pl.pallas_call(subtract, struct(4, 2), interpret=True)(x, x + 1).sum())
attempt("donation", donate_argnums=0 if me else None)
attempt("limit", memory_limit="1GiB" if me else None)
attempt("options", compiler_options={"xla_cpu_enable_fast_math": bool(me)})
replan()
with mock.patch.object(executable, "peak_bytes", side_effect=[[1], RuntimeError("no room")][me]):
    attempt("compiling", memory_limit="1GiB")
with mock.patch.dict(os.environ, SHARDPROP_TIMEOUT="1"):
    time.sleep(4 * me)
    attempt("late")
attempt("afterwards")
if me == 0:
    os.environ["SHARDPROP_TIMEOUT"] = "1"
    attempt("absent")
