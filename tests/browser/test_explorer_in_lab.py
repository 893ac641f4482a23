from playwright.sync_api import expect

expect.set_options(timeout=60_000)


def counting(start, stop, step=1):
    return [str(number) for number in range(start, stop, step)]


def test_changing_op_and_shape_redraws_the_numbers(open_notebook):
    notebook = open_notebook("import rankbook\nrankbook.explore(ranks=2, device='cpu')")
    notebook.run_all()
    explorer = notebook.output(0)
    drawn, status = explorer.locator(".bartext"), explorer.locator(".widget-html b")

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
    expect(explorer.locator("pre").last).to_contain_text("dist.all_gather(parts, x)")
    expect(explorer.get_by_label("dim")).to_be_visible()
    expect(explorer.locator(".js-plotly-plot")).to_have_count(2)

    explorer.get_by_label("op", exact=True).select_option("reduce_scatter")
    set_shape("3")
    expect(status).to_contain_text("its size is 3")
    expect(drawn).to_have_count(0)

    set_shape("[2]")
    expect(drawn).to_have_text(["0", "1", "2", "2", "3", "4"])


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
