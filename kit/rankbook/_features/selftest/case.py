"""A case is the body of a cell, with headers that say what a lab must make of it.

tests/cases/README.md lists the headers. The cases that the self-test runs are in `FOLDER`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from rankbook._core.findings import FAILURES, Kind

FOLDER = Path(__file__).with_name("cases")
OK, MARK = "ok", "# here"


@dataclass(frozen=True)
class Case:
    code: str
    # Any of these kinds of finding will do. OK means no finding.
    kinds: tuple[str, ...] = (OK,)
    # The ranks that the finding names, or None for any. -1 is the last rank.
    ranks: tuple[int, ...] | None = None
    # A regular expression for the message, or for the summary of an audit with no finding.
    says: str = ""
    size: int = 3
    on: tuple[int, ...] | None = None
    # The ranks that must be replaced although they are alive.
    replaced: tuple[int, ...] = ()
    # The cell's `audit` option, and the outcome that the audit must have.
    audit: bool | str = False
    outcome: str | None = None
    # Why it cannot apply, by the name of a backend or a device type.
    not_on: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        code = path.read_text("utf-8-sig")
        found = re.findall(r"^# *([\w ,]+?) *: *(.*?) *$", code, re.MULTILINE)
        header = {key.lower(): value for key, value in reversed(found)}
        kinds = tuple(header["expect"].split(" or "))
        audit = "run" in header and (header["run"].removeprefix("audit").strip() or True)
        usual = "match" if kinds == (OK,) else "differ"
        return cls(
            code,
            kinds,
            None if kinds == (OK,) or header["ranks"] == "any" else _ranks(header["ranks"]),
            header.get("says", "agree" if audit and kinds == (OK,) else ""),
            int(header["world_size"]),
            replaced=_ranks(header["replaced"]) if "replaced" in header else (),
            audit=audit,
            outcome=header.get("outcome", usual) if audit else None,
            not_on={
                name: why
                for key, why in header.items()
                if key.startswith("not on ")
                for name in re.findall(r"\w+", key.removeprefix("not on "))
            },
        )

    @property
    def fails(self) -> bool:
        return self.kinds[0] in FAILURES

    def obstacle(self, *names: str) -> str:
        """Why it cannot apply where these backends and device types are, if it cannot."""
        return next((why for name, why in self.not_on.items() if name in names), "")

    def resized(self, size: int) -> Self:
        """For a program that works on any number of ranks. Two have no majority to differ from."""
        tied = size == 2 and self.kinds[0] in (Kind.HANG, Kind.MISMATCH)
        return replace(self, size=size, ranks=None if tied else self.ranks)

    def numbered(self, ranks: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.size - 1 if rank == -1 else rank for rank in ranks)


def _ranks(text: str) -> tuple[int, ...]:
    return (-1,) if text == "last" else tuple(map(int, text.replace(",", " ").split()))
