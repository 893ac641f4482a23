"""Finds code in the notebook cell that is running, so that its lines are named as they are seen."""

from rankbook._core.text import Screen
from rankbook._plot.display import running_cell


def locate(code: str) -> Screen | None:
    """None if there is no such cell, or the code is not written out in it."""
    number, text = running_cell()
    wanted = [line.strip() for line in code.rstrip().split("\n")]
    shown = [line.strip() for line in text.split("\n")]
    # `%px` or quotes may surround the code. The match with the least extra text wins.
    fits = [
        (sum(map(len, lines)), above)
        for above in range(len(shown) - len(wanted) + 1)
        if all(map(str.__contains__, lines := shown[above : above + len(wanted)], wanted))
    ]
    return Screen(number, min(fits)[1]) if number and fits else None
