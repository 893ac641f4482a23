"""One step of a plan: its traffic, its global batch, and an estimate of its time."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

from rankbook._core.records import MEMORY_KINDS, Call
from rankbook._features.plan.links import FORMULAS, on_the_wire

if TYPE_CHECKING:
    from rankbook._features.plan.result import Plan

NO_MESH = "no mesh"
_REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")


class Pipeline(NamedTuple):
    ranks: int
    stages: int
    microbatches: int

    @property
    def stretch(self) -> float:
        """A step's time over a stage's work, as the pipeline fills and drains."""
        return 1 + (self.ranks - 1) / (self.microbatches * self.stages / self.ranks)


class GlobalBatch(NamedTuple):
    unit: str
    # What one copy of the model is given, and the copies that get different data.
    rows: int
    copies: int

    @property
    def size(self) -> int:
        return self.rows * self.copies


class StepEstimate(NamedTuple):
    """Seconds, of the slowest planned rank."""

    compute: float
    traffic: float
    # With all traffic hidden behind the computing, and with none.
    least: float
    most: float


def step_calls(plan: Plan, rank: int) -> list[Call]:
    """From one optimizer step to the next. A first step is counted without what sets it up."""
    calls, steps = [call for call in plan.calls if call.rank == rank], plan._outcomes[rank].steps
    if steps == 0:
        return calls
    return [call for call in calls if call._step == steps - 1 and (steps > 1 or not _sets_up(call))]


def _sets_up(call: Call) -> bool:
    return bool(call._via) and not call.phase


def traffic_rows(plan: Plan, rank: int) -> list[dict[str, Any]]:
    """The most bytes first."""
    network = plan._network
    gathered: dict[tuple[Any, ...], list[Call]] = defaultdict(list)
    for call in step_calls(plan, rank):
        spans = network.spans(call) if network else None
        gathered[call.mesh_dim, call.op, len(call._parties), spans].append(call)
    rows = [
        {
            "rank": rank,
            "mesh_dim": dimension,
            "op": op,
            "group_size": size,
            "calls": len(calls),
            "nbytes": sum(call.nbytes for call in calls),
            "wire_bytes": round(sum(map(on_the_wire, calls))),
            "seconds": sum(call.end or 0 for call in calls) if network else None,
            "formula": FORMULAS[op].text,
            "link": network and ("between" if spans else "inside"),
        }
        for (dimension, op, size, spans), calls in gathered.items()
    ]
    return sorted(rows, key=lambda row: -row["wire_bytes"])


def by_dimension(plan: Plan, rank: int, field: str, key: str = "mesh_dim") -> Counter[str]:
    """A link carries both ways at once, so a collective's formula counts one. So does this."""
    outward: Counter[str] = Counter()
    inward: Counter[str] = Counter()
    for row in traffic_rows(plan, rank):
        name, amount = row[key] or NO_MESH, row[field] or 0
        outward[name] += amount * (row["op"] != "recv")
        inward[name] += amount * (row["op"] != "send")
    return Counter({name: max(outward[name], inward[name]) for name in outward})


def pipeline(plan: Plan) -> Pipeline | None:
    outcomes = plan._outcomes
    if found := next(
        (each.work.pipeline for each in outcomes.values() if each.work.pipeline), None
    ):
        return Pipeline(*found)
    # Written by hand, its ends have one neighbour each: the first sends first, the last receives.
    for rank, outcome in outcomes.items():
        messages = [call for call in step_calls(plan, rank) if call.op in ("send", "recv")]
        peers, passes = {call.peer for call in messages}, outcome.work.backward_passes
        inside = any(call.module is not None for call in messages)
        if len(peers) == 1 and passes and not inside and (peer := messages[0].peer) is not None:
            members = messages[0].members
            ranks = len(members) // (abs(members.index(peer) - members.index(rank)) or len(members))
            return Pipeline(ranks, ranks, passes)
    return None


def global_batch(plan: Plan) -> GlobalBatch | None:
    """Ranks that add up their gradients have had different data."""
    rank = next((rank for rank, each in plan._outcomes.items() if each.work.rows), None)
    if rank is None:
        return None
    outcome = plan._outcomes[rank]
    forward: Counter[tuple[int, ...]] = Counter()
    later: Counter[tuple[int, ...]] = Counter()
    wrapped: Counter[tuple[int, ...]] = Counter()
    for call in step_calls(plan, rank):
        if call.op in _REDUCTIONS:
            (forward if call.phase == "forward" else later)[call.members] += call.nbytes
            wrapped[call.members] += call.nbytes * (call._via.library in ("DDP", "FSDP"))
    moments = outcome.breakdown.moments if outcome.breakdown else []
    gradients = max((each.sizes[MEMORY_KINDS.index("gradients")] for each in moments), default=0)
    # FSDP also sums a few gradients over the ranks of tensor parallelism, which share their data.
    by_library = {group for group in later if wrapped[group] > later[group] / 2}
    sharing = {group for group in forward if forward[group] >= later[group] / 10} - by_library
    by_hand = {group for group in later if later[group] >= gradients / 4} - sharing
    if (copies := _product(by_library | by_hand)) == 1:
        stages = found.ranks if (found := pipeline(plan)) else 1
        copies = max(plan.world_size // (_product(sharing) * stages), 1)
    return GlobalBatch(outcome.work.unit, outcome.work.rows, copies)


def _product(groups: set[tuple[int, ...]]) -> int:
    """The ranks that a rank's groups span together, as the dimensions of a mesh do."""
    kept: list[set[int]] = []
    for group in sorted(groups, key=len, reverse=True):
        kept += [{*group}] * all(len(other & {*group}) == 1 for other in kept)
    return math.prod(map(len, kept))


def estimate(plan: Plan) -> StepEstimate | None:
    if plan._speed is None:
        return None
    stretch, each = found.stretch if (found := pipeline(plan)) else 1, []
    for rank, outcome in plan._outcomes.items():
        compute = plan._speed.seconds(outcome.work.flops)
        traffic = by_dimension(plan, rank, "seconds").total()
        # The links inside a machine and between machines can work at the same time.
        links = by_dimension(plan, rank, "seconds", "link").values()
        least, most = max([compute * stretch, *links]), (compute + traffic) * stretch
        each.append(StepEstimate(compute, traffic, least, most))
    slowest = StepEstimate(*map(max, zip(*each, strict=True)))
    return slowest if slowest.least else None
