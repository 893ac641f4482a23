import weakref

from rankbook._cluster.history import history
from rankbook._core.options import CellOptions
from rankbook._core.protocol import Cell
from rankbook._core.records import CellResult


def run(log, text="", **flags):
    result = CellResult(ok=True, _ranks=(0,))
    log.sent(Cell("pass", "<px cell 1>", CellOptions(**flags)), result, timeout=None, size=1)
    result._outputs[0] = [("stdout", text)]
    return weakref.ref(result)


def test_thousands_of_cells_hold_few_results_and_bounded_output():
    log = history.History()
    results = [run(log, f"{number}\n" * 5000, show=True) for number in range(2000)]
    log.settle()
    assert sum(result() is not None for result in results) == history.MAX_RESULTS
    assert len(history.printed(log.entries)["0"]) < 1.1 * history.MAX_OUTPUTS
    assert log.entries[-1].stdout[0].endswith("1999\n")


def test_outputs_that_differ_only_in_what_is_left_out_still_differ():
    log = history.History()
    for middle in "ab":
        run(log, "x\n" * 9000 + middle + "x\n" * 9000)
    log.settle()
    assert log.entries[0].stdout != log.entries[1].stdout


def test_a_push_is_kept_as_it_was():
    log, value = history.History(), [1]
    log.pushed("value", value)
    value.append(2)
    assert log.entries[0].code.endswith("value = [1]")
