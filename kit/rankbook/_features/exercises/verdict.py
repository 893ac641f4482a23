"""How an answer did, and the words for it."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import jinja2

from rankbook._core.records import CellResult
from rankbook._core.text import alike, columns, plural, ranks_label
from rankbook._features.exercises.rules import Rules, traffic
from rankbook._plot.markup import BAD, GOOD, code_block, headline

_MAX_PRINTED = 1500
_BLOCKS = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(
    """{% for block in blocks %}
{% if block is string %}
<pre style="margin:8px 0; white-space:pre-wrap; word-break:normal">{{ block }}</pre>
{% else %}
<table style="margin:8px 0; table-layout:auto; font-family:monospace">
{% for row in block %}
{% set head = loop.first %}
<tr>{% for text in row %}<td style="text-align:left; vertical-align:top; padding:3px 10px
{%- if not loop.last %}; white-space:pre{% endif %}
{%- if head %}; font-weight:bold{% endif %}
{%- if text[:1] in colours %}; color:{{ colours[text[0]] }}{% endif %}">{{ text }}</td>
{%- endfor %}</tr>
{% endfor %}
</table>
{% endif %}
{% endfor %}""",
    globals={"colours": {"✓": GOOD, "✗": BAD}},
)

Table = list[list[str]]


class CaseSpec(NamedTuple):
    """One rank's description of a test case, before it runs."""

    label: str
    given: str
    rules: Rules
    expects: bool
    # Its result depends on the other ranks' inputs, and must come through the calls.
    needs_others: bool


class RankResult(NamedTuple):
    """One rank in one test case. A test case that did not end has only what was given."""

    given: str
    got: str = ""
    expected: str = ""
    difference: str = ""
    # For a wrong result, which value was compared.
    remark: str = ""


class Try(NamedTuple):
    label: str
    result: CellResult
    rows: list[RankResult]
    problems: list[str]

    @property
    def ok(self) -> bool:
        return self.result.ok and not self.problems and not any(row.difference for row in self.rows)


class Verdict:
    """True if the exercise is solved. `str` gives what was shown."""

    def __init__(
        self,
        name: str,
        tries: Sequence[Try] = (),
        planned: int = 0,
        note: str = "",
        starter: str = "",
    ) -> None:
        self._name, self._tries, self._planned, self._note = name, tries, planned, note
        self._starter = f"%%px\n{starter}" if starter else ""

    def __bool__(self) -> bool:
        return bool(self._tries) and all(each.ok for each in self._tries)

    def __repr__(self) -> str:
        if self:
            return f"✓ {self._name}: solved, on {plural(self._planned, 'input')}."
        where = f", at input {len(self._tries)} of {self._planned}" if self._tries else ""
        return f"✗ {self._name}: not solved yet{where}."

    def __str__(self) -> str:
        texts = [block if isinstance(block, str) else _text(block) for block in self._blocks()]
        return f"{self!r}\n" + "\n\n".join(filter(None, [*texts, self._starter]))

    def _ipython_display_(self) -> None:
        """It has been shown already, so that a cell may hold several checks."""

    def _bundle(self) -> dict[str, str]:
        page = headline(repr(self), GOOD if self else BAD) + _BLOCKS.render(blocks=self._blocks())
        page += code_block(self._starter) if self._starter else ""
        return {"text/plain": str(self), "text/html": page}

    def _blocks(self) -> list[str | Table]:
        if not self._tries:
            return [self._note + " Start from this:" * bool(self._starter)]
        summary = [
            ["✓" if each.ok else "✗", f"input {n}: {each.label}", _traffic_label(each.result)]
            for n, each in enumerate(self._tries, 1)
        ]
        number = 1 if self else len(self._tries)
        shown = self._tries[number - 1]
        blocks: list[str | Table] = [columns(summary), *shown.problems, _table(number, shown)]
        blocks += dict.fromkeys(row.remark for row in shown.rows if row.remark)
        return [*blocks, *filter(None, [_printed(shown.result), self._note])]


def _table(number: int, shown: Try) -> Table:
    table = [[f"input {number}", "given", "got", "expected", ""]]
    for row, ranks in alike(dict(enumerate(shown.rows))).items():
        mark = f"✗ {row.difference}" if row.difference else "✓"
        table.append([ranks_label(ranks), row.given, row.got, row.expected, mark])
    return table if shown.result.ok else [line[:2] for line in table]


def _text(table: Table) -> str:
    """A cell may have several lines."""
    lines = (zip_longest(*(text.split("\n") for text in row), fillvalue="") for row in table)
    return columns([line for row in lines for line in row])


def _printed(result: CellResult) -> str:
    texts = {rank: text.rstrip()[-_MAX_PRINTED:] for rank, text in result.stdout.items() if text}
    return "\n".join(f"[{ranks_label(ranks)}] {text}" for text, ranks in alike(texts).items())


def _traffic_label(result: CellResult) -> str:
    if not result.ok:
        return ""
    sent, made = (max(counts.values(), default=0) for counts in traffic(result))
    return (
        f"the busiest rank: {plural(made, 'call')}, {sent:,} B sent"
        if made
        else "no rank made a call"
    )
