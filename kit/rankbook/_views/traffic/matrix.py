"""The rows that each rank sends to each in an all_to_all."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rankbook._core.records import Call
from rankbook._core.totals import Site, Totals, add, site_of

# A rank that receives this many times the mean is named.
OVERLOADED = 1.5
_NUMBERED = 12


class Exchange(NamedTuple):
    site: Site
    # By sender, then by receiver.
    rows: dict[int, Counter[int]]

    @property
    def received(self) -> dict[int, int]:
        return {rank: sum(own[rank] for own in self.rows.values()) for rank in self.site.members}

    def verdict(self) -> str:
        received = self.received
        rank = max(received, key=received.__getitem__)
        times = received[rank] * len(received) / (sum(received.values()) or 1)
        if times < OVERLOADED:
            return ""
        return f"Rank {rank} receives {times:.1f} times the mean."


def busiest(totals: Mapping[int, Totals], calls: Iterable[Call], rank: int) -> Exchange | None:
    """Of a rank's all_to_all calls, those that bring the most bytes to one member.

    A sum over all of them would hide the load, as tokens return the way that they came.
    """
    rows: dict[Site, dict[int, Counter[int]]] = defaultdict(dict)
    sizes: dict[Site, float] = {}
    for sender, own in totals.items():
        for site, total in own.items():
            if rank in site.members and total.rows.total():
                rows[site][sender] = total.rows
                sizes[site] = total.nbytes / total.rows.total()
    made: dict[tuple[Site, int], list[Call]] = defaultdict(list)
    for call in calls:
        if call.splits:
            made[site_of(call), call.rank].append(call)
    for site, senders in rows.items():
        each = {sender: made[site, sender] for sender in senders}
        on_record = all(len(own) == totals[sender][site].calls for sender, own in each.items())
        if on_record and _there_and_back(list(each.values())):
            senders.update({sender: _rows(own[::2]) for sender, own in each.items()})
    found = [Exchange(*item) for item in rows.items()]
    return max(found, key=lambda e: sizes[e.site] * max(e.received.values()), default=None)


def _there_and_back(ranks: list[list[Call]]) -> bool:
    """Every second call undoes the one before, as when one function serves both ways."""
    splits = [[call.splits or () for call in calls] for calls in ranks]
    mirrored = all(own[::2] == [pair[::-1] for pair in own[1::2]] for own in splits)
    return mirrored and any(own[::2] != own[1::2] for own in splits)


def _rows(calls: list[Call]) -> Counter[int]:
    sums: Totals = {}
    for call in calls:
        add(sums, call)
    return sums[site_of(calls[0])].rows


def heatmap(exchange: Exchange, top: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """The trace and its axes, which take the plotting area up to the height `top`."""
    members, received = exchange.site.members, exchange.received
    senders, few = sorted(exchange.rows), len(members) <= _NUMBERED
    trace = {
        "type": "heatmap",
        "name": "all_to_all",
        "x": [str(rank) for rank in members],
        "y": [str(rank) for rank in senders],
        "z": [[exchange.rows[sender][rank] for rank in members] for sender in senders],
        "zmin": 0,
        "colorscale": [[0, "#f6f8fa"], [1, "#5aa9d9"]],
        "textfont": {"color": "#1f2328"},
        "showscale": False,
        "xgap": 2 * few,
        "ygap": 2 * few,
        "texttemplate": "%{z:,}" if few else "",
        "hovertemplate": "rank %{y} sends %{z:,} rows to rank %{x}<extra></extra>",
        "xaxis": "x3",
        "yaxis": "y3",
    }
    common = {"type": "category", "fixedrange": True, "showgrid": False}
    across = common | {"anchor": "y3", "title": {"text": "to rank", "standoff": 6}}
    if few:
        ticks = [f"{rank}<br>Σ {received[rank]:,}" for rank in members]
        across |= {"tickvals": trace["x"], "ticktext": ticks, "tickangle": 0}
    down = common | {"anchor": "x3", "domain": [0, top], "autorange": "reversed"}
    return trace, {
        "xaxis3": across,
        "yaxis3": down | {"tickprefix": "from rank ", "ticksuffix": " "},
    }
