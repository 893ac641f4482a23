import pytest

from rankbook._core.records import Call, CellResult, Channel, SequenceNumber
from rankbook._plot.call_grid import call_grid


def failed(ending):
    """Ranks 0 and 2 are in a barrier that rank 1 is not known to have reached."""
    sequence = SequenceNumber(Channel("default"), 0)
    calls = [Call(rank, 1, "barrier", "default", (0, 1, 2), _sequence=sequence) for rank in (0, 2)]
    return CellResult(calls=calls, _marked=calls, _endings={0: "stopped", 1: ending, 2: "stopped"})


@pytest.mark.parametrize(("ending", "box"), [("finished", "[no call]"), ("died", "[no record]")])
def test_only_a_living_rank_is_said_to_have_made_no_call(ending, box):
    lines = [" ".join(line.split()) for line in call_grid(failed(ending))["text/plain"].split("\n")]
    assert lines == ["ranks 0, 2 [barrier()] stopped", f"rank 1 {box} {ending}"]


def test_a_cell_without_calls_has_no_grid():
    assert call_grid(CellResult()) is None


def test_a_long_label_leaves_two_earlier_calls_and_the_last_column():
    def call(number, **more):
        sequence = SequenceNumber(Channel("default"), number)
        return Call(
            0, number, "all_reduce", "default", (0, 1), start=number, _sequence=sequence, **more
        )

    calls = [*map(call, range(9)), call(9, module="layers.0.attention." * 4)]
    result = CellResult(calls=calls, _marked=calls[-1:], _endings={0: "stopped", 1: "finished"})
    page = call_grid(result)["text/html"]
    assert (page.count(">all_reduce<"), page.count("…"), page.count("no call")) == (2, 2, 1)
