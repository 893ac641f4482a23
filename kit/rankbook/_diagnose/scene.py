"""Everything known about the ranks at one moment, and how messages lay it out."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rankbook._core.protocol import Death, Frame, Raised, State
from rankbook._core.records import Call
from rankbook._core.text import TYPED, alike, line_label, plural, ranks_label

MOST_ROWS = 16
Row = tuple[str, str]


@dataclass
class Scene:
    # The cell's file name, and the ranks that it was sent to.
    cell: str
    sent_to: tuple[int, ...]
    states: Mapping[int, State] = field(default_factory=dict)
    raised: Mapping[int, Raised] = field(default_factory=dict)
    deaths: Mapping[int, Death] = field(default_factory=dict)
    stuck: Mapping[int, Call] = field(default_factory=dict)
    # The ranks that are still in a cell.
    running: Container[int] = ()
    notebook_names: Container[str] = ()
    # The scene is a recorded job's, and not a lab's.
    recorded: bool = False
    # The lab's cell is a script.
    script: bool = False

    def line(self, place: Call | Frame | None) -> str:
        return line_label(place.file, place.line, self.cell) if place else ""

    def site(self, call: Call) -> str:
        """The line of a call that a rank is in and, below it, the cell's line that led there."""
        state = self.states.get(call.rank)
        frames = [frame for frame in state.stack if frame.user] if state else []
        own = frames and (frames[-1].file, frames[-1].line) == (call.file, call.line)
        if own and call.file != TYPED:
            for frame in reversed(frames):
                if frame.file == self.cell and (frame.file, frame.line) != (call.file, call.line):
                    return f"{self.line(call)}\ncalled from {self.line(frame)}"
        return self.line(call)

    def stack(self, frames: Sequence[Frame]) -> list[str]:
        """A line a frame, outermost first."""
        lines = []
        for frame in frames:
            if not frame.user:
                lines.append(f"in {frame.file}.{frame.function}")
            elif frame.function == "<module>":
                lines.append(self.line(frame))
            else:
                lines.append(f"in {frame.function}, {self.line(frame)}")
        return lines


def innermost(frames: Sequence[Frame]) -> Frame | None:
    return next((frame for frame in reversed(frames) if frame.user), None)


def table(rows: Mapping[int, tuple[str, str]]) -> list[str]:
    """What each rank does and on which line, equal rows merged. '{s}' makes a verb agree."""
    shown, rest = folded(alike(rows))
    merged = [
        (ranks_label(ranks), agree(what, ranks), where) for (what, where), ranks in shown.items()
    ]
    return _aligned(merged) + rest


def folded(rows: Mapping[Row, list[int]]) -> tuple[Mapping[Row, list[int]], list[str]]:
    """At most a screenful, with a line for the rest. Of rows that differ only in their numbers,
    the later ones go first."""
    if len(rows) <= MOST_ROWS:
        return rows, []
    seen: Counter[str] = Counter()
    turns = {}
    for row in rows:
        shape = re.sub(r"\d+", "", row[0]) + row[1]
        turns[row] = seen[shape] = seen[shape] + 1
    kept = {*sorted(rows, key=lambda row: (turns[row], len(rows[row])))[: MOST_ROWS // 2]}
    rest = sum(len(ranks) for row, ranks in rows.items() if row not in kept)
    return {row: rows[row] for row in rows if row in kept}, [f"  and {plural(rest, 'more rank')}"]


def _aligned(merged: list[tuple[str, str, str]]) -> list[str]:
    names = max(len(name) for name, _, _ in merged)
    places = {where for _, _, where in merged}
    if len(merged) > 2 and len(places) == 1 and all(places):
        place = places.pop().replace("\n", "\n  ")
        return [*(f"  {n:<{names}}   {what}" for n, what, _ in merged), f"  all at {place}"]
    width = max((len(what) for _, what, where in merged if where), default=0)
    if names + width > 60 or any("\n" in where for where in places):
        indent = "\n" + " " * (names + 7)
        return [
            indent.join([f"  {n:<{names}}   {what}", *where.splitlines()])
            for n, what, where in merged
        ]
    return [f"  {n:<{names}}   {what:<{width}}    {where}".rstrip() for n, what, where in merged]


def agree(text: str, ranks: Sequence[int]) -> str:
    one = len(ranks) == 1
    text = text.replace("{s}", "s" if one else "")
    return text.replace("{is}", "is" if one else "are").replace("{was}", "was" if one else "were")


def step_remark(steps: Iterable[int]) -> list[str]:
    if done := max(steps, default=0):
        return [f"It came after {plural(done, 'step')}: at optimizer step {done}, counting from 0."]
    return []
