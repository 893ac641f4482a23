import copy
import re

import nbformat
import pytest
from helpers import notebook_client
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from rankbook._plot.theme import PLOTLY_MIME

pytestmark = pytest.mark.broad

expect.set_options(timeout=60_000)

PICTURES = """() => [...jupyterapp.shell.currentWidget.content.model.cells][0].outputs.toJSON()
    .filter(output => output.data?.["image/png"]).length === 2"""
MARKED_AS_OLD = """() => [...document.querySelectorAll(".rankbook-status b")].some(status =>
    status.checkVisibility() && getComputedStyle(status, "::before").content.includes("earlier"))"""


def counting(start, stop, step=1):
    return [str(number) for number in range(start, stop, step)]


def test_changing_op_and_shape_redraws_the_numbers(open_notebook):
    notebook = open_notebook("import rankbook\nrankbook.explore(ranks=2, device='cpu')")
    notebook.run_all()
    explorer = notebook.output(0)
    drawn, status = explorer.locator(".bartext"), explorer.locator(".rankbook-status b")

    def set_shape(text):
        explorer.get_by_label("shape").fill(text)
        explorer.get_by_label("shape").press("Enter")

    sums = counting(8, 24, 2)
    expect(drawn).to_have_text(counting(0, 8) + sums + counting(8, 16) + sums)
    expect(explorer.get_by_label("dim")).to_be_hidden()

    explorer.get_by_label("op", exact=True).select_option("all_gather")
    set_shape("2x3")
    joined = counting(0, 12)
    expect(drawn).to_have_text(counting(0, 6) + joined + counting(6, 12) + joined)
    expect(status).to_contain_text("Equals the expected result")
    expect(explorer.locator(".jp-RenderedHTML pre").last).to_contain_text(
        "dist.all_gather(parts, x)"
    )
    expect(explorer.get_by_label("dim")).to_be_visible()
    expect(explorer.locator(".js-plotly-plot")).to_have_count(2)

    explorer.get_by_label("op", exact=True).select_option("reduce_scatter")
    set_shape("3")
    expect(status).to_contain_text("its size is 3")
    expect(drawn).to_have_count(0)

    set_shape("[2]")
    expect(drawn).to_have_text(["0", "1", "2", "2", "3", "4"])

    # While the kernel is busy, the menu of algorithms still has those of the op before.
    explorer.get_by_label("op", exact=True).select_option("all_reduce")
    expect(explorer.locator(".gtitle").first).to_contain_text("all_reduce")
    gate = notebook.path.with_suffix(".open")
    busy = f"import os, time\nwhile not os.path.exists({gate.name!r}): time.sleep(0.05)"
    kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
    notebook.page.evaluate(f"code => {{ {kernel}.requestExecute({{code}}) }}", busy)
    explorer.get_by_label("op", exact=True).select_option("all_gather")
    explorer.get_by_label("algorithm").select_option("tree")
    gate.touch()
    expect(explorer.locator(".gtitle").first).to_contain_text("all_gather")
    notebook.wait_idle()
    expect(explorer.get_by_label("algorithm")).to_have_value("built-in")

    # The style outlasts the output of the start, which the next run does not make.
    notebook.run_all()
    expect(explorer).not_to_contain_text("ranks ready")
    expect(explorer.locator(".jp-RenderedPlotly").first).to_have_css("min-width", "840px")


@pytest.mark.slow
def test_the_selector_and_the_hover_of_a_shown_cell(open_notebook):
    notebook = open_notebook(
        "import rankbook\nlab = rankbook.start(2, device='cpu')",
        "%%px --show\nfor n in range(1, 6):\n    dist.all_reduce(torch.full((n,), 10 * n + rank))",
    )
    notebook.run_all()
    plot = notebook.plot(1)
    drawn = plot.locator(".bartext")
    expect(drawn).to_have_text(["10", "21", "11", "21"])

    plot.locator(".updatemenu-header").click()
    plot.locator(".updatemenu-dropdown-button").nth(1).click()
    expect(drawn).to_have_text(["20", "20", "41", "41", "21", "21", "41", "41"])
    drawn.last.hover(force=True)
    expect(plot.locator(".hovertext")).to_contain_text("20 + 21")


@pytest.mark.slow
def test_what_was_on_screen_at_the_save_is_there_on_reopening(open_notebook):
    notebook = open_notebook("import rankbook\nrankbook.explore(ranks=2, device='cpu')")
    notebook.page.set_viewport_size({"width": 640, "height": 1600})
    notebook.run_all()
    notebook.output(0).get_by_label("op", exact=True).select_option("all_gather")
    expect(notebook.output(0).locator(".gtitle").first).to_contain_text("all_gather")
    notebook.page.wait_for_function(PICTURES)
    notebook.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    reopened = open_notebook(notebook.path, keep_outputs=True).output(0)
    expect(reopened).to_contain_text("dist.all_gather(parts, x)")
    assert reopened.locator("img.plot-img").first.evaluate("image => image.naturalWidth") == 840
    assert "widget" not in reopened.inner_text()
    page, _ = HTMLExporter().from_filename(notebook.path)
    assert page.count('src="data:image/png') == 2


def seen(notebook, selector):
    return notebook.output(0).locator(selector).filter(visible=True)


def expect_redraw(notebook, op):
    seen(notebook, "select").first.select_option(op)
    expect(seen(notebook, ".gtitle").first).to_contain_text(op)
    expect(seen(notebook, ".rankbook-status b")).to_contain_text(["Equals the expected result"])
    expect(seen(notebook, ".jp-RenderedHTML pre")).to_contain_text([f"dist.{op}("])
    expect(seen(notebook, ".jp-RenderedPlotly")).to_have_count(2)
    assert not notebook.page.evaluate(MARKED_AS_OLD)


def expect_no_kernel(notebook):
    expect(seen(notebook, "select")).to_have_count(0)
    notebook.page.wait_for_function(MARKED_AS_OLD)


@pytest.mark.slow
def test_it_redraws_after_a_reload_and_shows_when_its_kernel_is_gone(open_notebook):
    notebook = open_notebook("import rankbook\nrankbook.explore(ranks=2, device='cpu')")
    page = notebook.page
    notebook.run_all()
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    expect_redraw(notebook, "all_gather")

    # The file still holds the all_reduce.
    page.reload()
    expect(seen(notebook, ".gtitle").first).to_contain_text("all_gather")
    expect_redraw(notebook, "broadcast")

    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    notebook.command("docmanager:open", path=notebook.path.name)
    expect_redraw(notebook, "scatter")

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect_no_kernel(notebook)
    page.reload()
    page.wait_for_function("window.jupyterapp")
    notebook.wait_idle()
    expect_no_kernel(notebook)


@pytest.mark.slow
def test_it_shows_that_its_kernel_was_shut_down(open_notebook):
    notebook = open_notebook("import rankbook\nrankbook.explore(ranks=2, device='cpu')")
    notebook.run_all()
    expect_redraw(notebook, "all_gather")
    context = "jupyterapp.shell.currentWidget.sessionContext"
    notebook.page.evaluate(f"{context}.shutdown()")
    expect_no_kernel(notebook)
    notebook.page.evaluate(f"async () => {{ await {context}.changeKernel({{name: 'python3'}}) }}")
    notebook.wait_idle()
    expect_no_kernel(notebook)


@pytest.mark.slow
def test_an_export_that_no_front_end_saw_draws_its_figures(browser, tmp_path):
    code = "import rankbook\nrankbook.explore(ranks=2, device='cpu', shape=2)"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    notebook_client(notebook).execute(cwd=tmp_path)
    # JupyterLab's own export sanitizes, and prints as text the tags that it does not allow.
    texts = copy.deepcopy(notebook)
    texts.cells[0].outputs = [o for o in texts.cells[0].outputs if PLOTLY_MIME not in o.data]
    sanitized = HTMLExporter(sanitize_html=True).from_notebook_node(texts)[0]
    assert "2 ranks ready" in sanitized
    assert not re.search(r"&lt;/?(style|br|p|th)\b|\.rankbook-explorer", sanitized)
    file = tmp_path / "export.html"
    file.write_text(HTMLExporter().from_notebook_node(notebook)[0], encoding="utf-8")
    with browser.new_context() as context:
        # nbconvert's own page asks other hosts for scripts.
        context.route(lambda url: url.startswith("http"), lambda route: route.abort())
        page = context.new_page()
        page.goto(file.as_uri())
        expect(page.locator(".bartext")).to_have_text(["0", "1", "2", "4", "2", "3", "2", "4"])
        expect(page.locator(".js-plotly-plot")).to_have_count(2)
