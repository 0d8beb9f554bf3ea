"""There is one cost model: the solver's objective follows `evaluate`, and so does the report."""

from dataclasses import replace
from unittest import mock

import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh

import shardprop as sp
from benchmarks import steps
from benchmarks.workloads import scale
from benchmarks.workloads.case import CASES
from shardprop.cost.traffic import Traffic
from shardprop.hardware import backend
from shardprop.schedule.program import Compute
from shardprop.search import fit
from tests.helpers import not_when_brief, searches, solved, struct

MESH = AbstractMesh((8,), ("x",))
SMALL = [name for suite in steps.SUITES for name in steps.names(suite)]


@pytest.fixture
def blind_to_fusion():
    """The timeline charges the usual share of memory traffic, as the solver's tables must."""

    def usual(_, each):
        return each.strategy.effort.memory_traffic if isinstance(each, Compute) else 0

    with mock.patch.object(Traffic, "of", usual):
        yield


@pytest.fixture
def without_overlap():
    """The tables only guess what is hidden. `test_overlap.py` checks what comes of that."""
    with mock.patch.dict(backend._BACKENDS, cuda=replace(backend._CUDA, overlaps=False)):
        yield


def search_for(case, hardware):
    mesh = AbstractMesh(tuple(case.mesh.values()), tuple(case.mesh))
    with searches() as made:
        sp.jit(case.fn, mesh=mesh, hardware=hardware, **case.jit_options(mesh)).plan(*case.args)
    return made[0]


def assert_objective_is_close(search, share):
    search.problem.charge()  # time alone, with no price on memory
    objective, evaluation = search.problem.cost(search.fastest.state), search.fastest.evaluation
    tie_breaks = 0.1 * search.resharder.cluster.hardware.latency
    assert objective == pytest.approx(evaluation.seconds, rel=share, abs=tie_breaks)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("hardware", ["h100", "cpu"])
def test_the_solvers_objective_is_close_to_evaluate(
    name, hardware, blind_to_fusion, without_overlap
):
    """On GPUs these programs take microseconds, most of which are launches."""
    assert_objective_is_close(search_for(CASES[name](), hardware), 0.12)


@not_when_brief
def test_it_is_closer_at_real_size(blind_to_fusion, without_overlap):
    assert_objective_is_close(search_for(scale.llama_8b_on_64(), "h100"), 0.02)


@pytest.mark.parametrize("build", [scale.llama_8b_on_64, scale.llama_8b_fsdp_64])
def test_it_stays_near_when_collectives_are_hidden(build, blind_to_fusion):
    assert_objective_is_close(search_for(build(), "h100"), 0.15)


def test_solving_again_with_the_launches_that_were_found_gives_a_faster_plan():
    def seconds():
        return search_for(CASES["recommender_tables"](), "h100").fastest.evaluation.seconds

    corrected = seconds()
    with mock.patch.object(fit, "_MOST_CORRECTIONS", 0):
        assert corrected < 0.9 * seconds()


def launches(fn, hardware):
    args = [struct(1 << 20, 4)] * 3
    plan = sp.jit(fn, mesh=MESH, hardware=hardware, in_shardings=P("x")).plan(*args)
    assert [each.kind for each in plan.collectives] == ["all_reduce"] * 3
    return plan.communication_seconds / max(each.seconds for each in plan.collectives)


@pytest.mark.parametrize("hardware", ["h100", "cpu"])
def test_independent_collectives_share_a_launch_and_dependent_ones_do_not(hardware):
    apart = lambda a, b, c: (a.sum(0), b.sum(0), c.sum(0))  # noqa: E731
    chained = lambda a, b, c: jnp.sin(c + jnp.sin(b + a.sum(0)).sum(0)).sum(0)  # noqa: E731
    assert launches(apart, hardware) == pytest.approx(1, rel=0.05)
    assert launches(chained, hardware) == pytest.approx(3, rel=0.05)


def test_plans_are_compared_by_expected_trips_and_reported_by_known_ones():
    def centre(x):
        return jnp.sin(x - x.mean(0))

    def seconds(fn):
        # With a free result, the loop would rather split the columns, and need no collective.
        pins = {"in_shardings": (P("x"), P()), "out_shardings": P("x")}
        options = {"mesh": MESH, "hardware": "h100", **pins}
        args = struct(1 << 20, 64), struct(dtype="int32")
        reported = sp.jit(lambda *xs: fn(*xs), **options).plan(*args).seconds
        return reported, solved(fn, *args, **options).evaluation.seconds

    once, compared = seconds(lambda x, n: centre(x))
    assert compared == pytest.approx(once)
    loop = seconds(lambda x, n: lax.fori_loop(0, n, lambda _, x: centre(x), x))
    assert loop == pytest.approx((once, 10 * once), rel=0.01)
    branch = seconds(lambda x, n: lax.cond(n > 0, centre, lambda x: x, x))
    assert branch == pytest.approx((once, once / 2), rel=0.01)


def test_a_fused_chain_costs_little_more_than_one_pass():
    def seconds(fn):
        return (
            sp.jit(fn, mesh=AbstractMesh((1,), ("x",)), hardware="h100")
            .plan(struct(1 << 28))
            .seconds
        )

    h100 = sp.Hardware.preset("h100")
    one_pass = 2 * 2**30 / (h100.memory_bandwidth * h100.efficiency)
    assert seconds(lambda x: x + 1) == pytest.approx(one_pass, rel=0.1)
    assert seconds(lambda x: ((x + 1) * x - 2) * x) < 1.3 * one_pass
    assert seconds(lambda x: lax.optimization_barrier(jnp.sort(x + 1)) * 2) > 3 * one_pass
