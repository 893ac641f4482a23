"""The time of a call by the textbook's formulas, from a link's latency α and bandwidth β."""

import contextlib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rankbook._core import totals
from rankbook._core.curves import Curve, Measured
from rankbook._core.ops import bus_factor
from rankbook._core.records import Call

_USAGE = (
    'A link is a Sweep, or a latency and a bandwidth such as "5us, 50GB/s" or (5e-6, 50e9). '
    'For two, write {"inside": ..., "between": ...}.'
)
_AMOUNT = re.compile(r"(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)\s*([a-zµμ]*(?:/s)?)", re.IGNORECASE)
_SECONDS = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ns": 1e-9}
_RATE = re.compile(r"([kmgt]?)(i?)(b|bit)(/s|ps)", re.IGNORECASE)


class Formula(NamedTuple):
    text: str
    # The latencies that it takes on p ranks. The fraction of n comes from the op's bus factor.
    steps: Callable[[int], int]


_RING = Formula("(p−1)α + (p−1)/p·n/β", lambda p: p - 1)
_TREE = Formula("⌈log₂p⌉α + n/β", lambda p: (p - 1).bit_length())
FORMULAS = {
    "all_reduce": Formula("2(p−1)α + 2(p−1)/p·n/β", lambda p: 2 * (p - 1)),
    **dict.fromkeys(("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"), _RING),
    **dict.fromkeys(("broadcast", "reduce"), _TREE),
    **dict.fromkeys(("send", "recv"), Formula("α + n/β", lambda p: 1)),
    "barrier": Formula("⌈log₂p⌉α", _TREE.steps),
}


class Link(NamedTuple):
    latency: float
    bandwidth: float

    def __str__(self) -> str:
        return f"α = {self.latency * 1e6:,.4g} µs, β = {self.bandwidth / 1e9:,.4g} GB/s"


# By op. "" serves those that have none of their own.
Links = dict[str, Link]


@dataclass(frozen=True)
class Network:
    inside: Links
    between: Links
    per_machine: int
    # Nothing was given or measured between machines, so the link inside one stands in.
    borrowed: bool = False

    def spans(self, call: Call) -> bool:
        return min(call._parties) // self.per_machine != max(call._parties) // self.per_machine

    def link(self, call: Call) -> Link:
        links = self.between if self.spans(call) else self.inside
        return links.get(call.op, links[""])

    def seconds(self, call: Call) -> float:
        if (p := len(call._parties)) == 1:
            return 0.0
        link = self.link(call)
        return FORMULAS[call.op].steps(p) * link.latency + on_the_wire(call) / link.bandwidth


def on_the_wire(call: Call) -> float:
    sums: totals.Totals = {}
    totals.add(sums, call)
    return sum(totals.on_the_wire(site, total, call.rank) for site, total in sums.items())


def network(given: Any, per_machine: int) -> Network:
    borrowed = False
    if isinstance(given, Measured):
        spans = {
            spread: [c for c in given.curves if (c._machines > 1) == spread] for spread in (0, 1)
        }
        inside, between = _measured(spans[0] or spans[1]), _measured(spans[1] or spans[0])
        borrowed = not spans[1]
    elif isinstance(given, Mapping) and given and {*given} <= {"inside", "between"}:
        either = next(iter(given.values()))
        inside, between = (_links(given.get(key, either)) for key in ("inside", "between"))
        borrowed = "between" not in given
    else:
        inside = between = _links(given)
    return Network(inside, between, per_machine, borrowed)


def _links(given: Any) -> Links:
    if isinstance(given, Measured):
        return _measured(list(given.curves))
    with contextlib.suppress(TypeError, ValueError, KeyError):
        parts = given
        if isinstance(given, Mapping):
            parts = [given["latency"], given["bandwidth"], *[None] * (len(given) - 2)]
        elif isinstance(given, str):
            parts = [found[0] for found in _AMOUNT.finditer(given)]
            if _AMOUNT.sub("", given).strip(" \t\r\n,;()[]"):
                raise ValueError
        latency, bandwidth = parts
        link = Link(
            _amount(latency, lambda unit: _SECONDS[unit.lower()]), _amount(bandwidth, _rate)
        )
        # A swapped pair, or microseconds and GB/s with no units, is not taken at its word.
        if 0 <= link.latency < 1 and 1e4 <= link.bandwidth < math.inf:
            return {"": link}
    raise ValueError(f"{given!r} is not a link. {_USAGE}")


def _amount(given: Any, scale: Callable[[str], float]) -> float:
    if not isinstance(given, str):
        return float(given)
    if not (found := _AMOUNT.fullmatch(given.strip())):
        raise ValueError
    return float(found[1]) * scale(found[2])


def _rate(unit: str) -> float:
    """Gbps, Gbit/s and Gb/s are bits. GB/s, in any other case, is bytes."""
    if not unit:
        return 1
    if not (found := _RATE.fullmatch(unit)):
        raise ValueError
    prefix, binary, size, per = found.groups()
    bits = size.lower() == "bit" or (size == "b" and (per.lower() == "ps" or prefix.isupper()))
    power = " kmgt".index(prefix.lower() or " ")
    return float((1024 if binary else 1000) ** power / (8 if bits else 1))


def _measured(curves: list[Curve]) -> Links:
    """Each curve's fitted line, read through its op's formula at the sweep's number of ranks."""
    links: Links = {}
    for curve in sorted(curves, key=lambda curve: curve.using is None):
        op = curve.op if curve.op in FORMULAS else "send"
        if curve.ranks < 2 or not curve.rows or not (factor := bus_factor(op, curve.ranks)):
            continue
        ends = min(row.time for row in curve.rows), max(row.algbw for row in curve.rows)
        latency, bandwidth = curve.fit or ends
        links[op] = Link(latency / FORMULAS[op].steps(curve.ranks), bandwidth * factor)
    if not links:
        raise ValueError("The sweep moved no data between ranks, so it says nothing of a link.")
    usual = links.get("all_reduce") or next(iter(links.values()))
    return links | {"": usual, "recv": links.get("send", usual)}
