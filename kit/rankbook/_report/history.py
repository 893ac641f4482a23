"""What has been done on the ranks since they started, in order."""

from typing import Any

from rankbook._protocol import Cell
from rankbook._records import CellResult


class History:
    def __init__(self) -> None:
        self.entries: list[Any] = []

    def sent(self, cell: Cell, result: CellResult, *, block: bool, timeout: float | None) -> None:
        """`result` is filled in when the cell ends."""
        self.entries.append((cell, result, block, timeout))

    def pushed(self, name: str, value: Any) -> None:
        self.entries.append((name, value))
