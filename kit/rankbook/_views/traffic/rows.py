"""One rank's calls, bytes and time, added up by the keys that the user chose."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from rankbook._core.totals import Site, Totals

KEYS = ("mesh_dim", "module", "phase", "op", "line")
USUAL = KEYS[:-1]


class TrafficRow(NamedTuple):
    # Any one of those that were added up.
    site: Site
    calls: int
    nbytes: int
    seconds: float

    def as_dict(self, keys: Iterable[str]) -> dict[str, Any]:
        sums = {"calls": self.calls, "nbytes": self.nbytes, "seconds": self.seconds}
        return {key: getattr(self.site, key) for key in keys} | sums


def read_keys(by: str | Iterable[str] | None) -> list[str]:
    if by is None:
        return list(USUAL)
    given = by.split(",") if isinstance(by, str) else by if isinstance(by, Iterable) else [by]
    words = " ".join(re.sub(r"mesh[ -]dim", "mesh_dim", str(key).lower()) for key in given)
    keys = list(dict.fromkeys(words.split()))
    if not keys or not {*keys} <= {*KEYS}:
        raise ValueError(f"`by` takes one or more of {', '.join(KEYS)}, not {by!r}.")
    return keys


def add_up(totals: Totals, keys: list[str]) -> list[TrafficRow]:
    """The most bytes first."""
    fields = [*keys, "file"] if "line" in keys else keys
    rows: dict[object, TrafficRow] = {}
    for site, total in totals.items():
        key = tuple(getattr(site, name) for name in fields)
        _, calls, nbytes, seconds = rows.get(key, (site, 0, 0, 0.0))
        rows[key] = TrafficRow(
            site, calls + total.calls, nbytes + total.nbytes, seconds + total.seconds
        )
    return sorted(rows.values(), key=lambda row: (-row.nbytes, -row.seconds))
