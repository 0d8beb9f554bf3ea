"""Stacks of layers that run as pipelines."""

import dataclasses
import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh

import shardprop as sp
from benchmarks.workloads import hungry, scale
from shardprop.pipeline.timetable import Pipeline
from shardprop.testing import assert_matches
from tests import staged_programs as programs
from tests.helpers import (
    BRIEF,
    SHARDS_EAGERLY,
    SLOW_GPU,
    counting,
    draw,
    needs_cuda,
    not_when_brief,
    python,
    run,
    struct,
)
from tests.staged_programs import ROWS, WIDTH, timetable, weights


def staged(fn, args, stages=4, **options):
    """Checked against one device, with each stage's devices sharing its work."""
    options = {"mesh": sp.cpu_mesh(x=8), "hardware": SHARDS_EAGERLY, "stages": stages} | options
    step = sp.jit(fn, **options)
    assert_matches(step(*args), jax.jit(fn)(*args))
    plan = step.plan(*args)
    assert plan.stages == stages
    return plan


def timetables():
    for stages, chunks, lag, groups in itertools.product([2, 3, 5], [1, 2, 3], [1, 2], [1, 4, 12]):
        plain = Pipeline(("x",), stages, groups, chunks, lag)
        plain = plain._replace(microbatches=groups * plain.group)
        yield from (plain._replace(rounds=rounds) for rounds in plain.possible_rounds)


def test_each_microbatch_meets_each_chunk_in_turn():
    for pipeline, reverse in itertools.product(timetables(), [False, True]):
        met = {}
        for tick, stage in itertools.product(range(pipeline.ticks), np.arange(pipeline.stages)):
            turn = pipeline.turn(tick, stage, reverse)
            if turn.is_busy:
                place = turn.chunk * pipeline.stages + stage
                met.setdefault(turn.microbatch, []).append((tick, place, turn.enters, turn.leaves))
        places = list(range(pipeline.stages * pipeline.chunks))[:: -1 if reverse else 1]
        assert sorted(met) == list(range(pipeline.microbatches))
        for ticks, found, enters, leaves in (zip(*each) for each in met.values()):
            assert list(found) == places and set(np.diff(ticks)) == {pipeline.lag}
            assert [*np.flatnonzero(enters), *np.flatnonzero(leaves)] == [0, len(places) - 1]


def test_no_slot_is_written_again_before_the_backward_pass_has_read_it():
    for pipeline in timetables():
        for stage in np.arange(pipeline.stages):
            slots = {}
            for tick, backward in pipeline.order():
                turn = pipeline.turn(tick, stage, backward)
                slot = turn.microbatch % pipeline.alive, turn.chunk
                if turn.is_busy and backward:
                    assert slots.pop(slot) == turn.microbatch
                elif turn.is_busy:
                    assert slots.setdefault(slot, turn.microbatch) == turn.microbatch
            assert not slots


@pytest.mark.parametrize(
    ("layers", "stages", "count", "changes"),
    [
        (4, 4, 4, {}),
        (7, 4, 16, {"rounds": 16}),
        pytest.param(6, 2, 8, {"rounds": 2, "lag": 2}, marks=not_when_brief),
        pytest.param(9, 2, 16, {"rounds": 8, "chunks": 2}, marks=not_when_brief),
        (4, 2, 16, {"rounds": 4, "chunks": 2, "lag": 2}),
        (5, 4, 1, {}),
    ],
)
def test_every_port_under_each_timetable(layers, stages, count, changes):
    hardware = SLOW_GPU if "lag" in changes else SHARDS_EAGERLY
    with timetable(**changes):
        plan = staged(*programs.every_port(layers), stages, microbatches=count, hardware=hardware)
    assert plan.microbatches == count


SCANNED_OR_NOT = [programs.balanced, programs.decoding, programs.encoder_decoder]
PROGRAMS = {
    **{each.__name__: partial(each, True) for each in SCANNED_OR_NOT},
    **{f"{each.__name__}, unrolled": partial(each, False) for each in SCANNED_OR_NOT},
    "every port, unrolled": partial(programs.every_port, 5, False),
    "balanced experts, unrolled": partial(programs.balanced_experts, False),
    "contrastive": programs.contrastive,
    "alternating": programs.alternating,
    "accumulating": programs.accumulating,
    "indexed": programs.indexed,
    "other ends": programs.with_other_ends,
    "line by line": programs.line_by_line,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_have_the_results_of_one_device(name):
    if BRIEF and name.split(",")[0] in ("decoding", "encoder_decoder", "every port"):
        pytest.skip("the other programs cover what is particular to JAX")
    plan = staged(*PROGRAMS[name](), microbatches=4)
    passes = {"decoding": 1, "indexed": 1, "encoder_decoder": 4}.get(name.split(",")[0], 2)
    assert len(plan.details.stacks) == passes


def test_rounds_need_no_loss_between_the_passes():
    def loss(w, x):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, w)[0].sum()

    with timetable(rounds=4):
        staged(jax.grad(loss, (0, 1)), (weights(4)["w"], draw(ROWS, WIDTH)), 2, microbatches=8)


def test_caches_are_right_when_interleaved():
    with timetable(chunks=2):
        staged(*programs.decoding(True), 2, microbatches=4)


@not_when_brief
@pytest.mark.parametrize("axes", [{"a": 2, "b": 2, "c": 2}, {"a": 2, "b": 4}, {"a": 6}])
def test_stages_lie_on_several_axes_or_on_a_part(axes):
    stages = 3 if axes == {"a": 6} else 4
    staged(*programs.balanced(True), stages, mesh=sp.cpu_mesh(**axes))


@pytest.mark.parametrize(
    ("stages", "model"),
    [
        pytest.param(2, {}, marks=not_when_brief),
        (4, {"expert_count": 4}),
        pytest.param(4, {}, marks=not_when_brief),
        pytest.param(2, {"expert_count": 4}, marks=not_when_brief),
        pytest.param(4, {"scanned": False}, marks=not_when_brief),
    ],
    ids=str,
)
def test_training_has_the_losses_of_one_device(stages, model):
    programs.train(sp.cpu_mesh(x=8), stages, **model)


@not_when_brief
def test_training_on_four_processes():
    code = """
        from shardprop.testing import launch_loopback_cluster

        cases = "--cases=[[2, 0], [4, 4]]"
        raise SystemExit(launch_loopback_cluster(["-m", "tests.staging_worker", cases], 4))
    """
    assert python(code, timeout=600).count("matches") == 4


def test_a_constraint_on_other_axes_holds_in_a_stage():
    mesh = sp.cpu_mesh(data=2, stage=4)

    def loss(w, x):
        rows = partial(lax.with_sharding_constraint, shardings=jax.NamedSharding(mesh, P("data")))
        return (lax.scan(lambda h, w: (rows(jnp.tanh(h @ w)), None), x, w)[0] ** 2).mean()

    plan = staged(jax.grad(loss), (weights(4)["w"], draw(ROWS, WIDTH)), mesh=mesh, microbatches=4)
    assert plan.details.rewrites.pipeline.axes == ("stage",)


def test_the_traffic_is_what_xla_sends():
    fn, args = programs.balanced(True)
    plan = run(fn, *args, mesh=sp.cpu_mesh(x=4), stages=4, microbatches=8)
    assert sum(each.trips for each in plan.collectives if each.kind == "permute") >= 2 * 11


def test_a_limit_is_met_by_rounds_with_nothing_recomputed():
    def loss(w, x):
        return (lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, w)[0] ** 2).mean()

    args, options = (draw(32, 32, 32) / 6, draw(32, 64, 32)), {"stages": 2, "microbatches": 32}
    step = partial(sp.jit, jax.grad(loss), mesh=sp.cpu_mesh(x=2), remat=False, **options)
    peak = sp.audit(step().lower(*args).compile()).peak_bytes
    fitted = step(memory_limit=peak // 3)
    assert_matches(fitted(*args), jax.grad(loss)(*args))
    assert sp.audit(fitted.lower(*args).compile()).peak_bytes <= peak // 3
    assert re.search(r"32 micro-batches, \d alive at once", str(fitted.plan(*args)))


@not_when_brief
def test_a_tight_limit_gets_the_leanest_timetable():
    """The fastest ones interleave few micro-batches, which are all alive at once."""
    roomy = on_nodes(200e9, 1, layers=32, rows=16, stages=4, remat=False)
    limit = 36 << 30
    tight = on_nodes(200e9, 1, layers=32, rows=16, stages=4, remat=False, memory_limit=limit)
    assert tight.peak_bytes <= limit < roomy.peak_bytes and not tight.recomputed_flops


def wide_gradient(ws, x):
    def loss(ws):
        layer = lambda h, w: (h + jax.nn.gelu(h @ w[0]) @ w[1], None)  # noqa: E731
        return lax.scan(layer, x, ws)[0].mean()

    return jax.tree.map(lambda w, g: w - g, ws, jax.grad(loss)(ws))


def on_nodes(network, per_node, layers=16, rows=32, **options):
    hardware = dataclasses.replace(
        sp.Hardware.preset("h100"), network_bandwidth=network, devices_per_node=per_node
    )
    shapes = (layers, 4096, 16384), (layers, 16384, 4096), (rows, 2048, 4096)
    *ws, x = (struct(*shape, dtype="bfloat16") for shape in shapes)
    mesh = AbstractMesh((4 * per_node,), ("x",), (jax.sharding.AxisType.Auto,))
    options |= {"mesh": mesh, "hardware": hardware, "in_shardings": sp.AUTO, "donate_argnums": 0}
    return sp.jit(wide_gradient, **options).plan(ws, x)


def test_stages_are_chosen_only_where_they_win():
    slow, without = on_nodes(3e9, 4), on_nodes(3e9, 4, stages=1)
    assert (slow.stages, without.stages) == (4, 1) and slow.seconds < 0.7 * without.seconds
    assert all(each.spec[0] == "x_4by4" for each in slow.in_shardings[0])
    assert on_nodes(50e9, 4).stages == 1
    assert on_nodes(3e9, 4, microbatches=1).stages == 1


def test_sends_overlap_where_microbatches_are_many():
    plan = on_nodes(10e9, 1, layers=8, rows=256, stages=4)
    sends = [each for each in plan.collectives if each.kind == "permute"]
    assert "sends overlap" in str(plan)
    assert sum(each.exposed for each in sends) < 0.1 * sum(each.seconds for each in sends)


def test_layers_are_interleaved_where_microbatches_are_few():
    plan = on_nodes(200e9, 1, layers=32, rows=4, stages=4)
    assert plan.details.rewrites.pipeline.chunks > 1
    assert plan.details.rewrites.pipeline.bubble < 0.6 * 3 / 7


@needs_cuda
@not_when_brief
def test_xla_keeps_to_a_pipeline_with_cudnn_inside():
    sizes = {**scale.LLAMA_8B, "layers": 8, "batch": 16, "seq": 2048, "mesh": {"data": 16}}
    case = scale.llama(**sizes, checkpoint=False)
    hardware = dataclasses.replace(sp.Hardware.preset("h100"), network_bandwidth=3e9)
    options = {"mesh": sp.offline_mesh("h100", data=16), "hardware": hardware, "stages": 2}
    step = sp.jit(case.fn, in_shardings=sp.AUTO, donate_argnums=0, **options)
    plan, compiled = step.plan(*case.args), sp.audit(step.lower(*case.args).compile(), hardware)
    assert plan.seconds == pytest.approx(compiled.seconds, rel=0.15)
    assert plan.peak_bytes == pytest.approx(compiled.peak_bytes, rel=0.2)


@not_when_brief
def test_the_report_and_the_file(tmp_path):
    fn, args = programs.encoder_decoder(False)
    options = {"mesh": sp.cpu_mesh(x=8), "hardware": SHARDS_EAGERLY}
    plan = sp.jit(fn, stages=2, microbatches=8, **options).plan(*args)
    text = " ".join(str(plan).split())
    assert re.search(r"2 stages over x_2by4, for the 4 layers at staged_programs.py:\d+ and", text)
    assert "8 micro-batches" in text and "bubble" in text
    assert any("pipeline's next stage" in each.reason for each in plan.collectives)

    plan.save(tmp_path / "plan.json")
    replayed = sp.jit(fn, plan=tmp_path / "plan.json", **options)
    with counting("") as counts:
        assert_matches(replayed(*args), jax.jit(fn)(*args))
    assert not counts["plans"] and not replayed.plan(*args).diff(plan)
    assert "stages: 2 -> 1" in plan.diff(sp.jit(fn, stages=1, **options).plan(*args))
    with pytest.raises(sp.ShardingError, match="it has 2 stages, and this has stages=1"):
        sp.jit(fn, plan=plan, stages=1, **options).plan(*args)


def normed(h):
    return h - h.mean(0)  # couples


def printed(h):
    jax.debug.print("{}", h)  # prints
    return h


def iterated(h):
    return lax.while_loop(lambda h: h.max() > 1, lambda h: h / 2, h)  # iterates


def constrained(h):
    return lax.with_sharding_constraint(h, P("x"))  # constrains


def mapped(h):
    return jax.shard_map(jnp.sin, in_specs=P("x"), out_specs=P("x"))(h)  # maps


def line_of(word):
    lines = open(__file__).read().splitlines()  # noqa: SIM115
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {word}"))


OBSTACLES = {"couples": normed, "iterates": iterated, "constrains": constrained, "maps": mapped}


@pytest.mark.parametrize(
    ("word", "then", "scanned"),
    [
        *((*pair, scanned) for pair in OBSTACLES.items() for scanned in (True, False)),
        ("prints", printed, True),  # unrolled, it can follow the pipeline
    ],
)
def test_the_line_that_prevents_a_pipeline_is_named(then, word, scanned):
    def forward(w, x):
        return programs.apply(lambda h, w: (then(jnp.tanh(h @ w)), None), x, w, scanned)[0]

    step = sp.jit(forward, mesh=sp.cpu_mesh(x=8), stages=4)
    place = rf"stages=4 is not possible: the .* at \S+test_pipelines.py:{line_of(word)} "
    with pytest.raises(sp.ShardingError, match=place):
        step.plan(weights(4)["w"], draw(ROWS, WIDTH))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stages": 8}, r"staged_programs.py:\d+ has only 4 layers"),
        ({"stages": 3}, "has no part with 3 devices"),
        ({"stages": 2, "microbatches": 5}, "5 micro-batches do not divide the batch of 16"),
        ({"stages": 0}, "neither sp.AUTO nor a positive integer"),
        ({"stages": True}, "neither sp.AUTO nor a positive integer"),
    ],
)
def test_numbers_that_cannot_be_had(options, words):
    fn, args = programs.balanced(True)
    with pytest.raises(sp.ShardingError, match=words):
        sp.jit(fn, mesh=sp.cpu_mesh(x=8), **options).plan(*args)


def test_a_function_with_no_layers_is_refused():
    fn, args = hungry.all_pairs(16)
    with pytest.raises(sp.ShardingError, match=r"hungry.py:\d+, is in no stack of like layers"):
        sp.jit(fn, mesh=sp.cpu_mesh(x=8), stages=4).plan(*args)
