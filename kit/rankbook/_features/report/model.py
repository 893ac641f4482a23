"""What a report is made of."""

from dataclasses import dataclass, field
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
    # The included files that are not Python, by their paths.
    data: list[tuple[str, str | bytes]] = field(default_factory=list)
    # Whether the program runs inside the folder of its files. If it does: the folders there that it
    # imports from, and the paths of the files that it would take from beside the report.
    inside: bool = False
    roots: list[str] = field(default_factory=list)
    beside: list[str] = field(default_factory=list)

    @property
    def prefix(self) -> str:
        """What leads from the program's working directory to its files."""
        return "" if self.inside else f"{FOLDER}/"
