"""Warns when a DDP model's replicas, or the copies on a device mesh, have diverged."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rankbook._cluster.feature import CellEnd, Feature
from rankbook._core.findings import Finding, Kind, Parts, Reader
from rankbook._core.text import alike, line_label, listed, odd_ones, plural, ranks_label
from rankbook._diagnose.remedies import Advice
from rankbook._rank.observer import Observer

if TYPE_CHECKING:
    from rankbook._rank.agent import Agent


class Replica(NamedTuple):
    """A model's copies on one rank of a group. `key` is the same on every member."""

    key: tuple[Any, ...]
    members: tuple[int, ...]
    name: str
    file: str
    line: int
    changed: bool
    checksums: dict[str, int]
    # For a mesh: its dimension, and the parameters that it only implies to be copies. Each has
    # a checksum from before training, over the submodule that it belongs to.
    dimension: str = ""
    implied: Mapping[str, int] = {}


class Divergence(Feature):
    warning = Kind.DIVERGENCE

    def install(self, agent: "Agent") -> Observer:
        from rankbook._features.warnings.divergence.on_rank import Replicas

        return Replicas(agent)

    def conclude(self, end: CellEnd) -> list[Finding]:
        # A loop that was stopped halfway leaves replicas in a state that cannot be checked.
        return [] if end.failed else divergence(end.records(Divergence), end.result._file)


def divergence(found: Mapping[int, list[Replica]], cell: str) -> list[Finding]:
    models: dict[object, dict[int, Replica]] = defaultdict(dict)
    for rank, own in found.items():
        for replica in own:
            models[replica.key][rank] = replica
    findings: dict[object, Finding] = {}
    for replicas in models.values():
        first = replicas[min(replicas)]
        # A model that this cell left alone has had its warning.
        if {*replicas} != {*first.members} or not any(r.changed for r in replicas.values()):
            continue
        sums = {n: {k: r.checksums.get(n) for k, r in replicas.items()} for n in first.checksums}
        for name in first.implied:
            if len({replica.implied.get(name) for replica in replicas.values()}) > 1:
                del sums[name]
        differing = [name for name, by_rank in sums.items() if len(alike(by_rank)) > 1]
        if not differing:
            continue
        ranks = odd_ones(sums[differing[0]])
        # The groups of a dimension share one finding.
        key = (first.name, first.line, first.dimension) if first.dimension else first.key
        if key in findings:
            ranks = tuple(sorted({*ranks, *findings[key].ranks}))
        parts = _parts(first, ranks, differing, len(sums), cell)
        findings[key] = Finding._of(Kind.DIVERGENCE, ranks, first.file, first.line, parts)
    return list(findings.values())


def _parts(first: Replica, ranks: tuple[int, ...], names: list[str], of: int, cell: str) -> Parts:
    model = f"`{first.name}`" if first.name else "a model" if first.dimension else "a DDP model"
    along = f" along {first.dimension}" if first.dimension else ""
    quoted = [f"`{name}`" for name in names]
    which = f": {listed(quoted, 6)}" if first.dimension else f". The first is {quoted[0]}"
    headline = (
        f"Divergence: the replicas of {model}{along} differ on {ranks_label(ranks)}, in "
        f"{len(names)} of {plural(of, 'parameter')}{which}."
    )
    place = line_label(first.file, first.line, cell)
    rows = [f"{'run' if first.dimension else 'wrapped'} at {place}"] if place else []
    advice = Advice.MESH_REPLICAS if first.dimension else Advice.DDP_REPLICAS
    tips = [(Reader.NOTEBOOK, f'lab.diff("{first.name}") shows by how much.')] if first.name else []
    return Parts(headline, rows, advice=[advice.format(dimension=first.dimension)], tips=tips)
