import pytest
from helpers import passes, run

from rankbook._diagnose.schedule import schedule
from rankbook._plot.sheet import UNKNOWN
from rankbook._views.tensors.collective import collective_figure
from rankbook._views.tensors.steps import steps_figure

DIGITS = "from rankbook.algorithms import *\nx = torch.full((4,), 10.0**rank, device=device)\n"
NEIGHBOURS = "right, left = (rank + 1) % world_size, (rank - 1) % world_size\n"


def routes(result):
    return [sorted((m.src, m.dst) for m in step) for step in schedule(result.calls)]


def page(figure, step):
    """The cells' numbers and colours, once the slider has been moved to `step`."""
    cells = figure.data[0]
    update = figure.layout.sliders[0].steps[step - 1].args[0] if figure.layout.sliders else {}
    numbers = update.get("text", [cells.text])[0]
    return list(numbers), list(update.get("marker.color", [cells.marker.color])[0])


def after(figure, step, length=4):
    numbers, _ = page(figure, step)
    return [" ".join(numbers[n : n + length]) for n in range(length, len(numbers), 2 * length)]


def footer(figure):
    return " | ".join(figure.data[3].text)


@pytest.mark.parametrize(
    ("name", "ranks", "steps", "path"),
    [
        ("ring", 4, 6, 24),
        ("tree", 4, 4, 64),
        ("recursive_doubling", 4, 2, 32),
        ("halving_doubling", 4, 4, 24),
        ("tree", 3, 4, 64),
        ("ring", 2, 2, 16),
    ],
)
def test_the_counts_equal_the_formulas_and_the_last_step_has_the_sum(
    labs, name, ranks, steps, path
):
    figure = steps_figure(passes(labs(ranks), f"{DIGITS}{name}_all_reduce(x)", show=True))
    assert figure.layout.title.text.endswith(": x, float32[4]")
    assert f"Counted in this run</b> | <b>{steps}</b> | <b>{path}</b>" in footer(figure)
    assert f"= {steps}<" in footer(figure)
    assert f"= {path}<" in footer(figure)
    assert after(figure, steps) == [" ".join(["1" * ranks] * 4)] * ranks


def test_a_step_marks_what_is_sent_and_what_changes(labs):
    figure = steps_figure(passes(labs(2), f"{DIGITS}ring_all_reduce(x)", show=True))
    assert after(figure, 1) == ["11 11 1 1", "10 10 11 11"]
    marked = "".join(".#"[colour != UNKNOWN] for colour in page(figure, 1)[1])
    assert marked == "..####..##....##"


def test_a_rank_that_only_receives_into_a_temporary_has_its_buffer_drawn(labs):
    code = """
        x = torch.full((4,), 10**rank, device=device)
        if rank:
            dist.send(x.clone(), 0)
        for other in () if rank else (1, 2):
            incoming = torch.empty_like(x)
            dist.recv(incoming, other)
            x = x + incoming
    """
    result = passes(labs(3), code, show=True)
    assert routes(result) == [[(1, 0)], [(2, 0)]]
    assert [after(steps_figure(result), n)[0] for n in (1, 2)] == ["11 11 11 11", "111 111 111 111"]
    assert "incoming" in steps_figure(result, " incoming").layout.title.text
    with pytest.raises(ValueError, match=r"No tensor called 'y'.* Choose from x, incoming"):
        steps_figure(result, "y")


def test_a_list_of_tensors_inside_a_function_that_has_returned(labs):
    code = f"""{NEIGHBOURS}
def work():
    parts = [torch.full((2,), 10**rank, device=device) for _ in range(2)]
    got = torch.zeros(2, dtype=torch.int64, device=device)
    sending = dist.isend(parts[0], right)
    dist.recv(got, left)
    sending.wait()
    parts[1] = parts[1] + got
work()"""
    assert after(steps_figure(passes(labs(2), code, show=True)), 1) == ["1 1 11 11", "10 10 11 11"]


def test_a_rank_sends_one_message_a_step_and_in_any_order_of_posting(labs):
    code = """
        x = torch.zeros(1, device=device)
        if rank == 0:
            late = dist.irecv(torch.zeros_like(x), 2)
            for work in [dist.isend(x, 1), dist.isend(x, 2), late]:
                work.wait()
        else:
            dist.recv(x)
        if rank == 2:
            dist.send(x, 0)
    """
    assert routes(passes(labs(3), code, show=True)) == [[(0, 1)], [(0, 2)], [(2, 0)]]


def test_show_keeps_a_message_apart_from_those_it_depends_on(labs):
    code = """
        x = torch.zeros(1, device=device)
        if rank < 3:
            dist.recv(x, rank + 1)
        if rank > 0:
            dist.send(x, rank - 1)
        dist.all_reduce(x)
        if rank in (2, 3):
            (dist.send if rank == 2 else dist.recv)(x, 5 - rank)
    """
    figure = collective_figure(passes(labs(4), code, show=True).calls)
    panels = [button.label.split(" ")[-1] for button in figure.layout.updatemenus[0].buttons]
    assert panels == ["3→2", "2→1", "1→0", "SUM)", "2→3"]
    assert figure.layout.title.text == "5 steps"


def test_a_hang_is_drawn_as_far_as_it_got(labs):
    result = run(labs(2), f"{DIGITS}{NEIGHBOURS}dist.send(x, right)", show=True)
    assert [finding.kind for finding in result.findings] == ["hang"]
    assert steps_figure(result).data[1].text.count("its message never arrived") == 2


def test_a_message_that_nobody_sent_is_neither_drawn_nor_counted(labs):
    figure = steps_figure(run(labs(2), f"{DIGITS}if rank: dist.recv(x, 0)", show=True))
    assert figure.layout.title.text == "0 steps, 0 messages, and 1 call unanswered"
    assert "rank 0 sent nothing" in figure.data[1].text
    assert not figure.data[2].x
    assert "Counted in this run</b> | <b>0</b> | <b>0</b>" in footer(figure)


def test_data_for_an_irecv_that_was_posted_ahead_arrives_in_its_own_step(labs):
    code = f"""{DIGITS}
import ctypes, time
boxes = [torch.zeros(2, device=device) for _ in range(2)]
if rank:
    dist.send(x[:2], 0)
else:
    works = [dist.irecv(box, other) for other, box in enumerate(boxes, 1)]
    # Reading a box as a tensor would be a hazard.
    for box in boxes if device.type == "cpu" else ():
        while not any(ctypes.string_at(box.data_ptr(), box.nbytes)): time.sleep(0.001)
    for work, box in zip(works, boxes):
        work.wait()
        x[:2] += box"""
    result = passes(labs(3), code, show=True)
    for name, states in [
        ("x", ["11 11 1 1", "111 111 1 1"]),
        ("boxes", ["10 10 0 0", "10 10 100 100"]),
    ]:
        assert [after(steps_figure(result, name), n)[0] for n in (1, 2)] == states


@pytest.mark.parametrize(
    ("sent", "title"), [("x", "x, before"), ("x.clone()", "x, before"), ("-x", "sent")]
)
def test_before_is_what_was_sent_and_not_another_variable(labs, sent, title):
    code = f"""{DIGITS}{NEIGHBOURS}
got, tally = torch.full_like(x, 7), torch.full((8,), 5, device=device)
work = dist.isend({sent}, right)
dist.recv(got, left)
work.wait()
tally += 1"""
    figure = steps_figure(passes(labs(2), code, show=True))
    assert {f"<b>{title}</b>", "<b>got, after</b>"} < {*figure.data[1].text}
    assert [text.lstrip("-") for text in page(figure, 1)[0][:8]] == ["1"] * 4 + ["10"] * 4


def test_an_older_cell_is_called_one(labs):
    lab = labs(2)
    passes(lab, f"{DIGITS}ring_all_reduce(x)", show=True)
    assert not lab.steps().layout.annotations
    passes(lab, "tree_all_reduce(x)")
    for figure in lab.steps(), lab.show():
        assert "an earlier one" in figure.layout.annotations[0].text


def test_what_is_left_out_is_said(labs):
    code = "x = torch.ones(1000, device=device)\nfor _ in range(40): ring_all_reduce(x)"
    text = footer(steps_figure(passes(labs(2), f"{DIGITS}{code}\ndist.barrier()", show=True)))
    assert "16 evenly spaced elements of 1,000" in text
    assert "the first 50 of 80 steps" in text
    assert "Neither drawn nor counted" in text
    measured = passes(labs(2), f"{DIGITS}ring_all_reduce(x)", show=True, memory=True)
    assert "No buffers were recorded" in footer(steps_figure(measured))
    no_messages = passes(labs(2), "dist.barrier()", show=True)
    assert steps_figure(no_messages).layout.title.text == "No steps to draw"


def test_tensors_of_every_kind_may_be_in_view(labs):
    code = f"""{DIGITS}
odd = [torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.nn.UninitializedParameter()]
sparse, meta, lazy = odd
nothing, scalar, half = torch.ones(0, 3), torch.tensor(True), torch.ones(3, 2).bfloat16().t()
conjugate, learned = torch.ones(2, dtype=torch.cfloat).conj(), torch.nn.Parameter(torch.ones(2)) * 2
x[0] = torch.nan
y = ring_all_reduce(x)"""
    result = run(labs(2), code, show=True)
    assert result.ok
    for name in (None, "nothing", "scalar", "half", "conjugate", "learned"):
        assert (name or "x") in steps_figure(result, name).layout.title.text
