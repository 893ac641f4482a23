from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.broad

LESSON = min((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def cell_with(text):
    cells = [cell for cell in nbformat.read(LESSON, 4).cells if cell.cell_type == "code"]
    return next(n for n, cell in enumerate(cells) if text in cell.source)


def test_run_all_gets_through_the_tour(open_notebook):
    notebook = open_notebook(LESSON)
    notebook.run_all(check=False)
    [error] = notebook.errors()
    assert "Hang at collective 1" in error
    expect(notebook.output(cell_with("x.tolist()"))).to_contain_text("x: [60, 64, 68, 72]")
    expect(notebook.output(cell_with("check_exercise"))).to_contain_text("not solved yet")
    expect(notebook.plot(cell_with("--memory"))).to_contain_text("20.0 MiB on every rank")
    rows = [[*range(10 * rank, 10 * rank + 4), 60, 64, 68, 72] for rank in range(4)]
    numbers = notebook.plot(cell_with("dist.all_reduce(x)")).locator(".bartext")
    expect(numbers).to_have_text([str(number) for row in rows for number in row])
    explorer = cell_with("rankbook.explore(")
    notebook.plot(explorer)
    expect(notebook.output(explorer)).to_contain_text("Equals the expected result")


@pytest.mark.slow
def test_a_saved_figure_turns_interactive_under_the_mouse(open_notebook):
    notebook = open_notebook(LESSON, keep_outputs=True)
    cell = cell_with("dist.all_reduce(x)")
    notebook.output(cell).locator("img").hover(force=True)
    expect(notebook.plot(cell)).to_contain_text("60")
    expect(notebook.output(cell).locator("img")).to_be_hidden()
    expect(notebook.page.locator(".jp-RenderedMarkdown").nth(2)).to_contain_text("20 + 30 = 60,")
