"""Sums over one rank's calls, which stay small however many calls there are."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from rankbook._core.ops import bus_factor

if TYPE_CHECKING:
    from rankbook._core.records import Call, CellResult


class Site(NamedTuple):
    """What calls must share to be added up."""

    op: str
    mesh_dim: str | None
    module: str | None
    model: str
    phase: str | None
    file: str
    line: int
    members: tuple[int, ...]


@dataclass
class Total:
    calls: int = 0
    nbytes: int = 0
    seconds: float = 0.0
    # For all_to_all, the rows that were sent to each rank.
    rows: Counter[int] = field(default_factory=Counter)


Totals = dict[Site, Total]


def site_of(call: Call) -> Site:
    where = call.mesh_dim, call.module, call._model, call.phase, call.file, call.line
    return Site(call.op, *where, call.members)


def add(totals: Totals, call: Call) -> None:
    add_alike(totals, call, 1, max((call.end or 0) - call.start, 0))


def add_alike(totals: Totals, call: Call, calls: int, seconds: float) -> None:
    """Add that many calls like this one, which took `seconds` together."""
    site = site_of(call)
    total = totals.get(site) or totals.setdefault(site, Total())
    total.calls += calls
    total.nbytes += calls * call.nbytes
    total.seconds += seconds
    if call.splits:
        sent = zip(call.members, call.splits[0], strict=True)
        total.rows.update({member: calls * rows for member, rows in sent})


def on_the_wire(site: Site, total: Total, rank: int) -> float:
    """The bytes through the rank's link, in one direction, if each op takes the shortest way."""
    if (size := len(site.members)) == 1:
        return 0
    if rows := total.rows.total():
        return total.nbytes * (1 - total.rows[rank] / rows)
    # These record the rank's shard, and the factor is that of the whole tensor.
    shards = size if site.op in ("all_gather", "gather", "scatter") else 1
    return total.nbytes * shards * bus_factor(site.op, size)


def by_rank(result: CellResult) -> dict[int, Totals]:
    """Over every call of a cell, those that are no longer on record too."""
    found: dict[int, Totals] = {rank: {} for rank in result._ranks}
    for rank, earlier in result._earlier.items():
        found[rank] = {
            site: Total(total.calls, total.nbytes, total.seconds, total.rows.copy())
            for site, total in earlier.items()
        }
    for call in result.calls:
        add(found.setdefault(call.rank, {}), call)
    return found
