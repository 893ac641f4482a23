"""Warns when the replicas of a DDP model have come to differ."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rankbook._core.feature import CellEnd, Feature, Observer
from rankbook._core.records import Finding, Kind
from rankbook._core.text import alike, line_label, odd_ones, plural, ranks_label

if TYPE_CHECKING:
    from rankbook._rank.agent import Agent


class Replica(NamedTuple):
    """A DDP model on one rank. `key` is the same on every member."""

    key: tuple[Any, ...]
    members: tuple[int, ...]
    name: str
    file: str
    line: int
    changed: bool
    checksums: dict[str, int]


class Divergence(Feature):
    warning = Kind.DIVERGENCE

    def install(self, agent: "Agent") -> Observer:
        from rankbook._features.warnings.divergence.on_rank import Replicas

        return Replicas(agent)

    def conclude(self, end: CellEnd) -> list[Finding]:
        # A loop that was stopped halfway leaves replicas in no state to judge.
        return [] if end.failed else divergence(end.records(Divergence), end.result._file)


def divergence(found: Mapping[int, list[Replica]], cell: str) -> list[Finding]:
    models: dict[object, dict[int, Replica]] = defaultdict(dict)
    for rank, own in found.items():
        for replica in own:
            models[replica.key][rank] = replica
    findings = []
    for replicas in models.values():
        first = replicas[min(replicas)]
        # A model that this cell left alone has had its warning.
        if {*replicas} != {*first.members} or not any(r.changed for r in replicas.values()):
            continue
        sums = {n: {k: r.checksums.get(n) for k, r in replicas.items()} for n in first.checksums}
        differing = [name for name, by_rank in sums.items() if len(alike(by_rank)) > 1]
        if not differing:
            continue
        ranks = odd_ones(sums[differing[0]])
        model = f"`{first.name}`" if first.name else "a DDP model"
        message = (
            f"Divergence: the replicas of {model} differ on {ranks_label(ranks)}, in "
            f"{len(differing)} of {plural(len(sums), 'parameter')}. "
            f"The first is `{differing[0]}`.\n"
            f"  wrapped at {line_label(first.file, first.line, cell)}\n"
            "Usual causes: a forward pass through `.module`, an optimizer step after `no_sync()`, "
            "and a learning rate, clipping or loaded state that differs between ranks."
        )
        if first.name:
            message += f'\nlab.diff("{first.name}") shows by how much.'
        findings.append(Finding(Kind.DIVERGENCE, ranks, first.file, first.line, message))
    return findings
