"""The table under the step slider: what a run cost, beside the textbook formulas."""

from rankbook._core.records import Buffer
from rankbook._diagnose.schedule import Message
from rankbook._plot.captions import bold, muted
from rankbook._plot.layout import MARGIN
from rankbook._plot.sheet import Sheet


def add_costs(sheet: Sheet, steps: list[list[Message]], p: int, buffer: Buffer | None) -> None:
    def row(*texts: str) -> None:
        sheet.line(*zip((MARGIN, 200, 320), texts, strict=False))

    path = sum(max(message.nbytes for message in step) for step in steps)
    sheet.height += 10
    row(*map(bold, ("", "steps", "bytes on the critical path")))
    row(*map(bold, ("Counted in this run", f"{len(steps):,}", f"{path:,}")))
    if buffer and p > 1:
        row(muted(f"Formulas for an all_reduce of n = {buffer.nbytes:,} B, p = {p} ranks:"))
        for name, *costs in _formulas(p, buffer.nbytes):
            row(*map(muted, (f"\N{EM SPACE}{name}", *costs)))


def _formulas(p: int, n: int) -> list[tuple[str, str, str]]:
    """Name, steps, and bytes on the critical path, for an all_reduce of n bytes on p ranks."""
    levels = (p - 1).bit_length()
    log = "log₂p" if p.bit_count() == 1 else "⌈log₂p⌉"
    chunked = f"2n(p−1)/p = {2 * n * (p - 1) / p:,.0f}"
    rows = [
        ("ring", f"2(p−1) = {2 * (p - 1)}", chunked),
        ("binomial tree", f"2 {log} = {2 * levels}", f"2n {log} = {2 * n * levels:,}"),
        ("recursive doubling", f"log₂p = {levels}", f"n log₂p = {n * levels:,}"),
        ("halving and doubling", f"2 log₂p = {2 * levels}", chunked),
    ]
    return rows if p.bit_count() == 1 else rows[:2]
