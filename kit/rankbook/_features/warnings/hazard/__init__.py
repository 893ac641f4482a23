"""Warns of buffers that are misused around a call."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from rankbook._cluster.feature import CellEnd, Feature
from rankbook._core.findings import Finding, Kind, Parts
from rankbook._core.text import line_label, ranks_label
from rankbook._rank.observer import Observer

if TYPE_CHECKING:
    from rankbook._rank.agent import Agent


class Notice(NamedTuple):
    """A rank's warning. Equal ones from several ranks become one finding."""

    file: str
    line: int
    what: str
    advice: str
    op: str


class Hazard(Feature):
    warning = Kind.HAZARD

    def install(self, agent: "Agent") -> Observer:
        from rankbook._features.warnings.hazard.on_rank import Hazards

        return Hazards(agent.watcher)

    def conclude(self, end: CellEnd) -> list[Finding]:
        return hazards(end.records(Hazard), end.result._file)


def hazards(notices: Mapping[int, list[Notice]], cell: str) -> list[Finding]:
    ranks: dict[Notice, list[int]] = defaultdict(list)
    for rank in sorted(notices):
        for notice in notices[rank]:
            ranks[notice].append(rank)
    findings = []
    for (file, line, what, advice, op), group in ranks.items():
        headline = f"Hazard on {ranks_label(group)}. {what}"
        parts = Parts(headline, [line_label(file, line, cell)], advice=[advice])
        findings.append(Finding._of(Kind.HAZARD, group, file, line, parts, _op=op))
    return findings
