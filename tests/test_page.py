"""The HTML page, in headless Chromium."""

import os
import runpy
import shutil

import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AbstractMesh
from playwright.sync_api import sync_playwright

import shardprop as sp
from examples import llama
from shardprop.units import parse_bytes
from tests.helpers import struct
from tests.planned import BATCH, STATE, planned
from tests.staged_programs import balanced, timetable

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

    kinds = column(page, 3)
    assert len(set(kinds)) > 1
    for descending in False, True:
        page.get_by_role("button", name="kind").click()
        assert column(page, 3) == sorted(kinds, reverse=descending)
    page.get_by_role("button", name="trips").click()
    assert column(page, 6) == sorted(column(page, 6), key=int, reverse=True)
    page.fill("#search", kinds[0].upper())
    assert column(page, 3) == [kinds[0]] * kinds.count(kinds[0])

    page.select_option("#tensor", label="state/layers/*/down f32[256@model,64]")
    assert page.locator("#placement .device").all_text_contents() == [
        f"model={i}" for i in range(4)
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


@pytest.fixture(scope="module")
def llama_plan():
    options = {"mesh": AbstractMesh((32, 8), ("data", "model")), "hardware": "h100"}
    step = sp.jit(llama.train_step, donate_argnums=0, **options)
    return step.plan(llama.state_shapes(llama.SIZES["70b"]), struct(256, 4097, dtype="int32"))


def test_the_timeline_has_collectives_beside_kernels(open_page, llama_plan):
    page = open_page(llama_plan.to_html())
    script = "all => all.map(x => [x.x.baseVal.value, x.x.baseVal.value + x.width.baseVal.value])"
    kernels, collectives = (
        page.locator(f"#timeline .{kind}").evaluate_all(script)
        for kind in ("kernels", "collective")
    )
    assert any(a + 2 < end and start + 2 < b for a, b in kernels for start, end in collectives)
    assert 1190 < max(end for _, end in kernels + collectives) < 1200
    assert "39 times" in page.locator("#timeline").text_content()


def test_a_narrow_window_scrolls_the_tables_and_not_the_page(open_page, llama_plan):
    page = open_page(llama_plan.to_html())
    page.set_viewport_size({"width": 400, "height": 800})
    for cells in "#collectives .wrap", "#source .text":
        assert page.locator(cells).first.bounding_box()["width"] >= 300
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_the_controls_and_the_picture_agree_after_back(open_page, llama_plan):
    page = open_page(llama_plan.to_html())

    def shown():
        return [page.locator(part).inner_text() for part in ("#caption", "#count")]

    page.select_option("#tensor", index=3)
    page.fill("#search", "reduce_scatter")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_timeout(100)
    after_back = shown()
    page.dispatch_event("#tensor", "change")
    page.dispatch_event("#search", "input")
    assert shown() == after_back


def in_file(path, lines_before):
    """A function that gathers its argument, on a given line of a given file."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        "\n" * lines_before + "def data(x): return __import__('jax').numpy.sort(x, 0)\n"
    )
    return runpy.run_path(str(path))["data"]


def test_search_tells_lines_files_and_axes_apart(open_page, tmp_path):
    sorts = [
        in_file(tmp_path / f"{folder}/f.py", n) for folder, n in [("a", 2), ("a", 30), ("b", 2)]
    ]
    pins = {"data": P("x"), "y": P("x"), "z": P("data")}

    def fn(tree):
        return [sort(tree[name]) for sort, name in zip(sorts, pins)]

    mesh, args = sp.cpu_mesh(data=2, x=4), dict.fromkeys(pins, struct(4096))
    plan = sp.jit(fn, mesh=mesh, in_shardings=(pins,), out_shardings=P()).plan(args)
    page = open_page(plan.to_html())

    def found(words):
        page.fill("#search", words)
        return sorted(column(page, 8))

    assert found("") == ["a/f.py:3", "a/f.py:31", "b/f.py:3"] and "b/f.py:3" in str(plan)
    assert found("f.py:3") == ["a/f.py:3", "b/f.py:3"]
    assert found("data") == ["b/f.py:3"]  # and not the line that reads tree/data


def test_the_count_is_of_collectives(open_page, llama_plan):
    page, count = open_page(llama_plan.to_html()), sum(c.trips for c in llama_plan.collectives)
    assert f"in {count} collectives" in page.locator("#totals").inner_text()
    assert page.locator("#count").inner_text().startswith(f"{count} of {count} collectives, in")


def test_tiles_are_named_by_their_place_and_can_be_reached_by_keyboard(open_page):
    page = open_page(planned().plan(STATE, BATCH).to_html())
    page.select_option("#tensor", label="state/layers/*/up f32[64@data,256@model]")
    page.focus("#tensor")
    for key in "Tab", "ArrowDown", "ArrowRight", "ArrowRight":
        page.keyboard.press(key)
    assert page.locator("#shard").inner_text() == "On the devices with data=1, model=2"


def test_the_list_at_the_peak_adds_up_and_tells_copies_from_weights(open_page, llama_plan):
    page = open_page(llama_plan.to_html())
    rows = [row.split("\t") for row in page.locator("#held tr").all_inner_texts()]
    assert rows[-1][1] == "all the rest"
    listed = sum(parse_bytes(size, "size") for size, *_ in rows)
    assert listed == pytest.approx(llama_plan.peak_bytes, rel=0.01)
    gathered = [t.name for t, _ in llama_plan.details.at_peak if t.name and not t.layout.cut_axes]
    assert gathered and all(name.startswith("resharded copy of state/") for name in gathered)


def test_a_pipelines_ticks_are_drawn(open_page):
    fn, args = balanced(True)
    with timetable():
        plan = sp.jit(fn, mesh=sp.cpu_mesh(x=4), stages=4, microbatches=8).plan(*args)
    page = open_page(plan.to_html())
    assert "bubble 27%" in page.locator("#totals").inner_text()
    assert [page.locator(f"#pipeline .{each}").count() for each in ("forward", "backward")] == [
        32,
        32,
    ]
    assert open_page(planned().plan(STATE, BATCH).to_html()).locator("#stages").is_hidden()
