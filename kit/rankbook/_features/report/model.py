"""What a report is made of."""

from dataclasses import dataclass
from typing import Any

from rankbook._cluster.history.entry import Entry, Symptom

# Where a report's notebook writes the files that it includes, apart from the reader's own.
FOLDER = "rankbook_files"
# Seconds that a replay gives a cell which was interrupted by hand.
PATIENCE = 30


@dataclass
class Report:
    title: str
    expected: str
    # The arguments of `start`.
    start: dict[str, Any]
    # Path and text of each included file.
    modules: list[tuple[str, str]]
    cells: list[Entry]
    # The finding that the report is about, and the index of its cell.
    symptom: Symptom | None
    subject: int
    # Short facts, which replay compares, and the full details for a reader.
    facts: dict[str, str]
    environment: str
    # What it lacks.
    missing: list[str]
    # Those of the sentences that are about one variable, module or file, each after its name.
    named: list[tuple[str, str]]
    # The environment variables that the ranks were started with, and whose values it lacks.
    withheld: list[str]
