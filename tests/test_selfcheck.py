"""`python -m shardprop.selfcheck`."""

import re
from unittest import mock

import numpy as np
import pytest

from shardprop.selfcheck import __main__ as selfcheck
from shardprop.selfcheck import checks, programs
from tests.helpers import not_when_brief, python


@not_when_brief
def test_it_passes_on_two_processes():
    code = """
        import runpy

        runpy.run_module("shardprop.selfcheck", run_name="__main__")
    """
    report = python(code, "--local-processes=2", "--cpu-devices=1")
    assert "2 devices (cpu) in 2 processes" in report and "exit codes 0 0" in report
    assert report.count(" ok in ") == len(list(programs.rule_samples(2)))
    assert "sp.Hardware(flops=" in report and "All results are those of one device" in report
    assert len(re.findall(r"^  \w+( +[\d.]+ [mu]?s){3}", report, re.M)) == len(programs.MODELS)


def test_a_wrong_result_is_reported_and_the_rest_still_run(cpu_mesh, capsys):
    cpu_mesh(x=8)
    samples = list(programs.rule_samples(8))[2:4]
    with (
        mock.patch.object(checks, "rule_samples", lambda _: samples),
        mock.patch.object(checks, "MODELS", {"mlp": programs.MODELS["mlp"]}),
        mock.patch("jax.lax.psum_scatter", _first_part),
        mock.patch.object(checks.Hardware, "measure", lambda _: checks.Hardware.preset("cpu")),
    ):
        assert selfcheck.main([]) == 1
    report = capsys.readouterr().out
    assert re.search("mlp +FAILED on process 0. AssertionError", report) and "argmax " in report


def _first_part(x, axis_name, scatter_dimension=0, tiled=False):
    """A reduce-scatter that forgets to add."""
    part = x.take(np.arange(x.shape[scatter_dimension] // 8), scatter_dimension)
    return part if tiled else part.squeeze(scatter_dimension)


def test_a_coordinator_needs_the_processes(capsys):
    with pytest.raises(SystemExit):
        selfcheck.main(["--coordinator=127.0.0.1:1"])
    assert "--coordinator needs --processes" in capsys.readouterr().err
