"""One rank's calls, bytes and time, added up by the keys that the user chose."""

import operator
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from rankbook._core.totals import Site, Totals, on_the_wire

KEYS = ("mesh_dim", "module", "phase", "op", "line")
USUAL = KEYS[:-1]


class TrafficRow(NamedTuple):
    # Any one of those that were added up.
    site: Site
    calls: int
    nbytes: int
    seconds: float
    # On the wire. A link carries both ways at once, so a collective counts for both.
    sent: float
    received: float
    # The part that lies in the busier direction of its mesh dimension. These add up.
    load: float

    @property
    def wire_bytes(self) -> int:
        return round(max(self.sent, self.received))

    def as_dict(self, keys: Iterable[str]) -> dict[str, Any]:
        sums = {name: getattr(self, name) for name in ("calls", "nbytes", "wire_bytes", "seconds")}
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


def add_up(totals: Totals, keys: list[str], rank: int) -> list[TrafficRow]:
    """The most bytes on the wire first."""
    fields = [*keys, "file"] if "line" in keys else keys
    wire = {site: round(on_the_wire(site, total, rank)) for site, total in totals.items()}
    sums: Counter[tuple[str | None, str]] = Counter()
    for site, size in wire.items():
        sums[site.mesh_dim, site.op] += size
    rows: dict[object, TrafficRow] = {}
    for site, total in totals.items():
        key, size = tuple(getattr(site, name) for name in fields), wire[site]
        lesser = "send" if sums[site.mesh_dim, "send"] < sums[site.mesh_dim, "recv"] else "recv"
        ways = (size * (site.op != op) for op in ("recv", "send", lesser))
        own = (total.calls, total.nbytes, total.seconds, *ways)
        before = rows[key][1:] if key in rows else (0,) * len(own)
        rows[key] = TrafficRow(site, *map(operator.add, before, own))
    return sorted(rows.values(), key=lambda row: (-row.wire_bytes, -row.nbytes, -row.seconds))
