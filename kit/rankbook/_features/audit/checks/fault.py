"""What a check on the real run finds."""

from typing import NamedTuple

from rankbook._features.audit.records import Place


class RunFault(NamedTuple):
    # The row of the table that it belongs to.
    row: str
    step: int
    ranks: tuple[int, ...]
    place: Place
    headline: str
    why: str
    fix: str
    # It is legal, and only rarely meant.
    suspect: bool = False
    # The comparison with the reference run says more about it, if that sees it as early.
    vague: bool = False
