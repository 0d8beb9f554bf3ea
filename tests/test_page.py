"""The HTML page, in headless Chromium."""

import os
import shutil

import jax.numpy as jnp
import pytest
from jax import P
from playwright.sync_api import sync_playwright

import shardprop as sp
from tests.helpers import struct
from tests.planned import BATCH, STATE, planned

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
QUIET = "--disable-background-networking --disable-component-update --disable-sync --disable-quic"
pytestmark = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium on PATH"
)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET.split())


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens some HTML, and afterwards checks that it raised no error and fetched nothing."""
    page, path, trouble = browser.new_page(), tmp_path / "page.html", []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("dialog", trouble.append)
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))

    def visit(html):
        path.write_text(html, "utf-8")
        page.goto(path.as_uri())
        return page

    yield visit
    page.close()
    assert not trouble


def column(page, number):
    return page.locator(f"#collectives tbody td:nth-child({number})").all_inner_texts()


def test_sorting_searching_and_choosing_a_tensor(open_page, tmp_path):
    plan = planned(memory_limit="4MiB").plan(STATE, BATCH)
    plan.to_html(tmp_path / "plan.html")
    page = open_page((tmp_path / "plan.html").read_text("utf-8"))
    assert "limit 4.00 MiB" in page.locator("#memory").text_content()
    assert "f32[" in page.locator("#source tr", has_text="hidden = jnp.tanh").inner_text()

    kinds = column(page, 2)
    assert len(set(kinds)) > 1
    for descending in False, True:
        page.get_by_role("button", name="kind").click()
        assert column(page, 2) == sorted(kinds, reverse=descending)
    page.get_by_role("button", name="trips").click()
    assert column(page, 5) == sorted(column(page, 5), key=int, reverse=True)
    page.fill("#search", kinds[0].upper())
    assert column(page, 2) == [kinds[0]] * kinds.count(kinds[0])

    page.select_option("#tensor", label="state/layers/*/down f32[256@model,64]")
    assert page.locator("#placement .device").all_text_contents() == [
        "0, 4",
        "1, 5",
        "2, 6",
        "3, 7",
    ]


def test_users_text_stays_text(open_page):
    name = "</script><script>alert(1)</script><img src=x> /*script*/"

    def fn(tree):
        return jnp.sort(tree[name], 0)  # </script><script>alert(2)</script> [bold]

    plan = sp.jit(fn, mesh=sp.cpu_mesh(x=8), in_shardings=P("x")).plan({name: struct(64, 64)})
    page = open_page(plan.to_html())
    assert name in page.locator("#collectives").inner_text()
    assert "<script>alert(2)</script> [bold]" in page.locator("#source").inner_text()


def test_the_notebook_view_and_an_empty_plan(open_page):
    page = open_page(sp.jit(lambda: None).plan()._repr_html_())
    assert page.frame_locator("iframe").locator("h1").inner_text().startswith("Plan for <lambda>")
