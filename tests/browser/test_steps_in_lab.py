from pathlib import Path

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.broad

LESSON = Path(__file__).parents[2] / "notebooks" / "06-algorithms.ipynb"


@pytest.mark.slow
def test_the_slider_and_the_selector_of_a_saved_lesson_work_without_a_run(open_notebook):
    notebook = open_notebook(LESSON, keep_outputs=True)
    ring = notebook.output(4)
    ring.scroll_into_view_if_needed()
    # JupyterLab shows the picture until the mouse enters it.
    ring.locator("img").hover(force=True)
    plot = notebook.plot(4)
    rail = plot.locator(".slider-rail-touch-rect")
    rail.click(position={"x": rail.bounding_box()["width"] - 2, "y": 8}, force=True)
    expect(plot.locator(".slider-container")).to_contain_text("step 6", timeout=60_000)
    expect(plot.locator(".bartext", has_text="1111")).to_have_count(12 + 16, timeout=60_000)

    messages = notebook.output(1)
    messages.scroll_into_view_if_needed()
    messages.locator("img").hover(force=True)
    plot = notebook.plot(1)
    plot.locator(".updatemenu-header").click()
    plot.locator(".updatemenu-dropdown-button", has_text="0→3").click()
    expect(plot).to_contain_text("to rank 3", timeout=60_000)
    expect(plot.locator(".bartext")).to_have_text(["1111"] * 8)
