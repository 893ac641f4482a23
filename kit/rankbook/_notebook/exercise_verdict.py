"""How an answer did, and the words for it."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from rankbook._diagnose.scene import alike
from rankbook._records import CellResult
from rankbook._text import columns, line_label, plural, ranks_label

# Both read on a light and on a dark theme.
GOOD, BAD = "#2a9d55", "#e0533d"
_MAX_PRINTED = 1500


class Try(NamedTuple):
    """One input. `rows` has, for each rank, what it got, what was expected, and the difference."""

    given: str
    result: CellResult
    rows: list[tuple[str, str, str]]
    problems: list[str]

    @property
    def ok(self) -> bool:
        return self.result.ok and not self.problems and not any(row[2] for row in self.rows)


class Verdict:
    """True, as is its `ok`, if the exercise is solved. `str` gives what was shown."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._planned = 0
        self._tries: list[Try] = []
        self._notes: list[str] = []

    @property
    def ok(self) -> bool:
        return bool(self._tries) and all(each.ok for each in self._tries)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            return f"✓ {self._name}: solved, on {plural(self._planned, 'input')}."
        where = f", at input {len(self._tries)} of {self._planned}" if self._tries else ""
        return f"✗ {self._name}: not solved yet{where}."

    def __str__(self) -> str:
        return f"{self!r}\n{self._body()}"

    def _ipython_display_(self) -> None:
        """It has been shown already, so that a cell may hold several checks."""

    def _bundle(self) -> dict[str, str]:
        heading = f"<b style='color:{GOOD if self.ok else BAD}'>{html.escape(repr(self))}</b>"
        style = "margin:6px 0; line-height:1.4; white-space:pre-wrap"
        body = f"<pre style='{style}'>{html.escape(self._body())}</pre>"
        return {"text/plain": str(self), "text/html": heading + body}

    def _body(self) -> str:
        if not self._tries:
            return "\n".join(self._notes)
        summary = [
            ["✓" if each.ok else "✗", f"input {n}: {each.given}", _traffic(each.result)]
            for n, each in enumerate(self._tries, 1)
        ]
        number = 1 if self.ok else len(self._tries)
        shown = self._tries[number - 1]
        parts = [columns(summary), _table(number, shown), *shown.problems, _printed(shown.result)]
        return "\n\n".join(filter(None, [*parts, *self._notes]))


def _table(number: int, shown: Try) -> str:
    grouped = alike(dict(enumerate(shown.rows)))
    rows = [[ranks_label(ranks), *row[:2], row[2] or "✓"] for row, ranks in grouped.items()]
    return columns([[f"input {number}", "got", "expected", ""], *rows]) if rows else ""


def _printed(result: CellResult) -> str:
    texts = {rank: text.rstrip()[-_MAX_PRINTED:] for rank, text in result.stdout.items() if text}
    return "\n".join(f"[{ranks_label(ranks)}] {text}" for text, ranks in alike(texts).items())


def _usage(result: CellResult) -> tuple[Counter[int], Counter[int]]:
    """Each rank's bytes sent, and its calls. A collective counts the tensors that it is given."""
    sent, made = Counter[int](), Counter[int]()
    for call in result.calls:
        sent[call.rank] += 0 if call.op == "recv" else call.nbytes
        made[call.rank] += call.op != "new_group"
    return sent, made


def _traffic(result: CellResult) -> str:
    sent, made = (max(counts.values(), default=0) for counts in _usage(result))
    if not result.ok:
        return ""
    return f"at most {plural(made, 'call')} and {sent:,} B sent by a rank" if made else "no calls"


def broken_rules(
    result: CellResult, forbid: Collection[str], max_bytes: float | None, max_calls: float | None
) -> list[str]:
    problems = []
    banned = {part for op in forbid for part in op.split("/")}
    if call := next((call for call in result.calls if call.op in banned), None):
        place = "" if call.file == result._file else line_label(call.file, call.line)
        problems.append(f"{call.op} is not allowed in this exercise.\n  {place}".rstrip())
    limits = (max_bytes, "sent {:,} B", "B"), (max_calls, "made {:,} calls", "")
    for counts, (limit, did, unit) in zip(_usage(result), limits, strict=True):
        for rank, count in counts.most_common(1):
            if limit is not None and count > limit:
                most = f"{int(limit):,} {unit}".strip()
                problems.append(f"Rank {rank} {did.format(count)}, and the limit is {most}.")
    if result.dropped and (banned or (max_bytes, max_calls) != (None, None)):
        problems.append(f"Too many calls to check: {result.dropped:,} are no longer on record.")
    return problems
