"""Saving, loading and replaying plans."""

import inspect
import json
import os
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import P

import shardprop as sp
from shardprop.plan import file, record
from tests import planned as module
from tests.helpers import SHARDS_EAGERLY, counting, struct
from tests.planned import BATCH, STATE, planned, step


@pytest.fixture(scope="module")
def plan():
    return planned().plan(STATE, BATCH)


@pytest.fixture
def saved(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


def specs(shardings):
    return jax.tree.map(lambda sharding: sharding.spec, shardings)


def test_a_file_holds_the_whole_plan(plan, saved):
    loaded = sp.Plan.load(saved)
    assert (str(loaded), loaded.program(), loaded.diff(plan)) == (str(plan), plan.program(), "")
    assert loaded.collectives == plan.collectives
    assert specs((loaded.in_shardings, loaded.out_shardings)) == specs(
        (plan.in_shardings, plan.out_shardings)
    )
    loaded.save(saved.with_name("again.json"))
    assert saved.with_name("again.json").read_text() == saved.read_text()


def test_sizes_that_are_numpy_scalars_are_written_as_numbers(cpu_mesh, tmp_path):
    def fn(x):
        return jax.grad(lambda x: jax.lax.cummax(x).sum())(x)  # JAX pads it by NumPy's integers

    pins = {"in_shardings": P(("x", "y")), "out_shardings": P(("y", "x"))}
    plan = sp.jit(fn, mesh=cpu_mesh(x=3, y=2), hardware=SHARDS_EAGERLY, **pins).plan(struct(8))
    plan.save(tmp_path / "plan.json")
    assert sp.Plan.load(tmp_path / "plan.json").collectives == plan.collectives
    assert plan.collectives[0].reason in plan.to_html(None)


@pytest.mark.parametrize("options", [{}, {"in_shardings": None}])
def test_a_loaded_plan_gives_the_same_program_without_solving(saved, options):
    want = planned().lower(STATE, BATCH).as_text()
    with counting("") as counts:
        replayed = planned(plan=sp.Plan.load(saved), **options)
        assert replayed.lower(STATE, BATCH).as_text() == want
        sp.testing.assert_matches(replayed(STATE, BATCH), jax.jit(step)(STATE, BATCH))
    assert counts["plans"] == 0


def test_repeated_moves_are_replayed(tmp_path):
    def loss(ws, x):
        for w in ws:
            x = jnp.tanh(x @ w)
        return x.sum()

    gradient = jax.grad(loss)
    args = [jnp.ones((256, 256)) / 256] * 8, jnp.ones((2048, 256))
    options = {"mesh": sp.cpu_mesh(x=8), "in_shardings": P("x"), "remat": False, "microbatches": 1}
    lean = sp.jit(gradient, **options, memory_limit="4.4MiB")
    assert any(op.repeated for op in lean.plan(*args).details.operations)
    lean.plan(*args).save(tmp_path / "plan.json")
    replayed = sp.jit(gradient, **options, plan=tmp_path / "plan.json")
    assert replayed.lower(*args).as_text() == lean.lower(*args).as_text()
    sp.testing.assert_matches(replayed(*args), gradient(*args))


def test_unrolling_is_replayed_and_factors_are_stored_by_label(tmp_path):
    def fn(u, w):
        return jax.lax.scan(lambda u, _: (jnp.roll(u, 1, 0) @ w, None), u, length=6)[0]

    args, path = (struct(256, 4), struct(4, 4)), tmp_path / "plan.json"
    options = {"mesh": sp.cpu_mesh(x=8), "in_shardings": (P("x"), P()), "hardware": SHARDS_EAGERLY}
    solved = sp.jit(fn, **options)
    solved.plan(*args).save(path)
    stored = json.loads(path.read_text())
    (product,) = (op for op in stored["operations"] if op["name"] == "dot_general")
    assert (stored["unroll"], product["claims"]) == ([2], [["0.0", 1, "x"]])
    replayed = sp.jit(fn, **options, plan=path)
    assert replayed.lower(*args).as_text() == solved.lower(*args).as_text()


def edited_step(tmp_path, old="", new=""):
    """The step, from another folder and other lines."""
    source = "\n" * 50 + inspect.getsource(step).replace(old, new)
    namespace = dict(vars(module))
    exec(compile(source, str(tmp_path / "moved.py"), "exec"), namespace)
    return namespace["step"]


def test_moving_the_code_does_not_make_it_stale(plan, saved, tmp_path):
    moved = planned(edited_step(tmp_path), plan=saved).plan(STATE, BATCH)
    assert moved.diff(plan) == "" and "moved.py" in moved.collectives[0].source


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch": BATCH[:256]}, r"argument x was f32\[512, 64\], and is now x, f32\[256, 64\]"),
        ({"state": {**STATE, "bigger": BATCH}}, "state/layers/0/down was .* is now state/bigger"),
        ({"mesh": {"data": 4, "model": 2}}, "for the mesh {'data': 2, 'model': 4}"),
        (
            {"pins": (None, P("model"))},
            r"x was f32\[512@data,64\], and is now pinned to f32\[512@model,64\]",
        ),
        ({"edit": ("tanh", "sin")}, "it has tanh .* where the function has sin .*moved.py"),
        ({"edit": ("0.1", "0.2")}, "other constants"),
    ],
)
def test_a_stale_plan_is_refused_with_what_differs(saved, tmp_path, change, message):
    mesh = sp.cpu_mesh(**change.get("mesh", {"data": 2, "model": 4}))
    fn = planned(
        edited_step(tmp_path, *change.get("edit", ())),
        plan=saved,
        mesh=mesh,
        in_shardings=change.get("pins"),
    )
    with pytest.raises(sp.ShardingError, match=f"stale: .*{message}"):
        fn(change.get("state", STATE), change.get("batch", BATCH))


def test_under_other_versions_only_the_boundary_is_kept(plan, saved):
    with (
        mock.patch.object(record, "VERSION", "9.9"),
        pytest.warns(UserWarning, match="planned again"),
        counting("") as counts,
    ):
        again = planned(plan=saved, in_shardings=None).plan(STATE, BATCH)
    assert counts["plans"] == 1 and again.in_shardings == plan.in_shardings


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: text.replace('["data"]', '["model"]', 1), "edited after it was saved"),
        (
            lambda text: text.replace('"shardprop_plan": ', '"shardprop_plan": 9'),
            "version 9.*Upgrade",
        ),
        (lambda text: "[1, 2]", "not a shardprop plan"),
    ],
)
def test_a_damaged_file_gets_a_clear_error(saved, damage, message):
    saved.write_text(damage(saved.read_text()))
    with pytest.raises(sp.ShardingError, match=message):
        sp.Plan.load(saved)


def test_a_file_saved_again_by_an_editor_loads(plan, saved):
    text = json.dumps(json.loads(saved.read_text()), indent="\t", sort_keys=True).replace(
        ".0,", ","
    )
    saved.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert sp.Plan.load(saved).diff(plan) == ""


def test_a_failed_save_leaves_the_old_file(plan, saved):
    saved.write_text("old")
    with (
        mock.patch.object(os, "fsync", side_effect=OSError(28, "No space")),
        pytest.raises(OSError, match="plan.json"),
    ):
        plan.save(saved)
    assert saved.read_text() == "old" and list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("version", range(1, file.FORMAT + 1))
def test_a_file_of_each_version_opens_whole(version, tmp_path):
    """Every later release must pass this, with the files unchanged."""
    path = Path(__file__).with_name("data") / f"plan_v{version}.json"
    old, stored = sp.Plan.load(path), json.loads(path.read_text())
    assert stored["shardprop_plan"] == version
    claims = [[claim[1:] for claim in op.get("claims", ())] for op in stored["operations"]]
    assert [[list(claim[1:]) for claim in op.claims] for op in old.details.operations] == claims
    old.save(tmp_path / "again.json")
    again = sp.Plan.load(tmp_path / "again.json")
    assert again.details == old.details and again.collectives == old.collectives
    assert (old.wire_bytes, old.peak_bytes, old.flops) == (
        stored["wire_bytes"],
        stored["peak_bytes"],
        stored["flops"],
    )
    assert (
        len(old.details.operations) == len(stored["operations"])
        and "state/big" in str(old)
        and old.to_html()
    )


def test_a_version_1_file_still_pins_the_boundary():
    old = sp.Plan.load(Path(__file__).with_name("data") / "plan_v1.json")
    replayed = planned(plan=old, in_shardings=None)
    # Release 0.1.0 put some sums off unsafely, so none of its decisions inside may be replayed.
    with pytest.warns(UserWarning, match="planned again"), counting("") as counts:
        shardings = replayed.plan(STATE, BATCH).in_shardings
    assert counts["plans"] == 1 and shardings[0]["layers"][0]["up"].spec == P("data", "model")
    sp.testing.assert_matches(replayed(STATE, BATCH), jax.jit(step)(STATE, BATCH))
