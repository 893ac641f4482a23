"""Everything known about the ranks at one moment, and how messages lay it out."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import NamedTuple

from rankbook._core.paths import Reading, Route, Trail
from rankbook._core.protocol import Death, Frame, Raised, State
from rankbook._core.records import Call
from rankbook._core.text import TYPED, agree, alike, line_label, plural, ranks_label

MOST_ROWS = 16
# A row that is wider than this has its source line below it.
_WIDEST = 63


class Activity(NamedTuple):
    """What a rank is doing, and where. `verb` is in the plural, so that ranks can share a row."""

    verb: str
    what: str = ""
    place: str = ""
    # The cell's line that led to `place`.
    caller: str = ""

    def of(self, ranks: Sized) -> str:
        return " ".join(filter(None, [agree(self.verb, ranks), self.what]))

    @property
    def where(self) -> list[str]:
        return [*filter(None, [self.place, self.caller and f"called from {self.caller}"])]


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
    # It comes from a recorded job, and not from a lab.
    recorded: bool = False
    # The lab's cell is a script.
    script: bool = False
    # By rank, for a hang or a mismatch: its path, and its readings of the forks of some routes.
    trails: Mapping[int, Trail] = field(default_factory=dict)
    readings: Mapping[int, Mapping[Route, Sequence[Reading | None]]] = field(default_factory=dict)

    @property
    def noun(self) -> str:
        return "script" if self.recorded or self.script else "cell"

    def line(self, place: Call | Frame | None) -> str:
        return line_label(place.file, place.line, self.cell) if place else ""

    def site(self, call: Call) -> tuple[str, str]:
        """The line of a call that a rank is in, and the cell's line that led there, if another."""
        state = self.states.get(call.rank)
        frames = [frame for frame in state.stack if frame.user] if state else []
        own = frames and (frames[-1].file, frames[-1].line) == (call.file, call.line)
        if own and state and not has_gone_on(state, call) and call.file != TYPED:
            for frame in reversed(frames):
                if frame.file == self.cell and (frame.file, frame.line) != (call.file, call.line):
                    return self.line(call), self.line(frame)
        return self.line(call), ""

    def stack(self, frames: Sequence[Frame]) -> list[str]:
        """One line for each frame, outermost first."""
        lines = []
        for frame in frames:
            if not frame.user:
                lines.append(f"in {frame.file}.{frame.function}")
            elif frame.function == "<module>":
                lines.append(self.line(frame))
            else:
                lines.append(f"in {frame.function}, {self.line(frame)}")
        return lines


def has_gone_on(state: State, call: Call) -> bool:
    """Whether the rank's stack may be that of a later call. A library makes several in one go."""
    later = bool(state.recent) and state.recent[-1].seq > call.seq
    return later and (call._queued or not call._via)


def innermost(frames: Sequence[Frame]) -> Frame | None:
    return next((frame for frame in reversed(frames) if frame.user), None)


def table(rows: Mapping[int, Activity]) -> list[str]:
    """What each rank does and on which line. Ranks that do the same share a row."""
    shown, rest = folded(rows)
    names = max(len(ranks_label(ranks)) for ranks in shown.values())
    texts = {
        row: f"{ranks_label(ranks):<{names}}   {row.of(ranks)}" for row, ranks in shown.items()
    }
    places = {(row.place, row.caller) for row in shown}
    if len(shown) > 2 and len(places) == 1 and (where := next(iter(shown)).where):
        return [*texts.values(), f"all at {where[0]}", *where[1:], *rest]
    width = max((len(text) for row, text in texts.items() if row.place), default=0)
    lines = []
    below = width > _WIDEST or any(row.caller for row in shown)
    for row, text in texts.items():
        if below:
            lines += [text, *(" " * (names + 5) + line for line in row.where)]
        else:
            lines.append(f"{text:<{width}}    {row.place}".rstrip())
    return lines + rest


def folded(by_rank: Mapping[int, Activity]) -> tuple[Mapping[Activity, list[int]], list[str]]:
    """The rows that fit a screen, each with its ranks, and a line that counts the other ranks.

    Of rows that differ only in their numbers, the later ones are dropped first.
    """
    rows = alike(by_rank)
    if len(rows) <= MOST_ROWS:
        return rows, []
    seen: Counter[Activity] = Counter()
    turns = {}
    for row in rows:
        shape = row._replace(what=re.sub(r"\d+", "", row.what))
        turns[row] = seen[shape] = seen[shape] + 1
    kept = {*sorted(rows, key=lambda row: (turns[row], len(rows[row])))[: MOST_ROWS // 2]}
    rest = sum(len(ranks) for row, ranks in rows.items() if row not in kept)
    return {row: rows[row] for row in rows if row in kept}, [f"and {plural(rest, 'more rank')}"]


def step_remark(steps: Iterable[int]) -> list[str]:
    done = max(steps, default=0)
    return [f"It happened after {plural(done, 'optimizer step')}."] if done else []
