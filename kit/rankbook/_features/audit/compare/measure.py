"""Compares the ranks' gradients and updates with the reference's, within its own rounding."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankbook._core.records import Call
from rankbook._features.audit.compare.matching import Load, Matching
from rankbook._features.audit.records import (
    FINAL,
    GRADIENT,
    UNCLIPPED,
    LocalTensor,
    Log,
    Sketch,
    StepLog,
    length,
)

# The tolerance is this many times what the noise did.
MARGIN = 4
# Fewer elements than this say little about their own error, or about a factor.
FEW = 16
# A tolerance at which a comparison says nothing.
BLIND = 0.5


def noise_size(eps: float) -> float:
    """A 16-bit result is rounded once, but a wider one at every term of its sum."""
    eps = eps or 2.0**-23
    return eps if eps > 1e-4 else 8 * eps


@dataclass
class Comparison:
    logs: list[Log]
    references: list[Log]
    matching: Matching
    load: Load
    noise: float
    # The reference's runs with noise.
    perturbed: list[list[Log]] = field(default_factory=list)
    # How many times larger than its own the batches were that the reference was given.
    growth: float = 1.0
    # It was given tensors that were concatenated, and the values of the model's very arguments.
    concatenated: bool = False
    overridden: bool = False
    # Some of the ranks' data could not be given to it.
    withheld: bool = False
    # Those of the real run.
    calls: Sequence[Call] = ()
    # The runs with noise cover only this many steps, whose tolerance also serves the later ones.
    noisy_steps: float = math.inf

    def own_calls(self, *ops: str) -> list[Call]:
        """Beyond those of DDP and FSDP."""
        own = (call for call in self.calls if call._via.library not in ("DDP", "FSDP"))
        return [call for call in own if call.op in ops or not ops]

    @property
    def steps(self) -> int:
        return min(log.recorded for log in [*self.logs, *self.references])


class Part(NamedTuple):
    """One rank's shard of a tensor, and the reference's. Copies have the same view."""

    rank: int
    number: int
    view: int
    ours: Sketch
    theirs: Sketch


@dataclass
class TensorError:
    """One tensor at one step. Errors are relative to the length of the reference's."""

    step: int
    kind: str
    label: str
    parts: list[Part]
    perturbed: list[Sketch]
    size: int
    # The reference's process and tensor.
    key: tuple[int, int] = (0, 0)
    # For a gradient, when it was read.
    stage: str = FINAL
    tolerance: float = 0.0
    # How far rounding may move the factor, which is less far.
    scale_tolerance: float = math.inf
    floor: float = 0.0
    # For a named value: it is no float, and its elements are the bytes of a text.
    exact: bool = False
    is_text: bool = False

    def __post_init__(self) -> None:
        self.ours = np.concatenate([part.ours for part in self.parts])
        self.theirs = np.concatenate([part.theirs for part in self.parts])
        self.length = _finite_length(self.theirs) or _finite_length(self.ours)
        self.error = distance(self.ours, self.theirs) / (self.length or 1)
        gaps = [distance(other, self.theirs) for other in self.perturbed]
        self.noise = max(gaps, default=0) / (self.length or 1)

    @property
    def off(self) -> bool:
        if self.error > self.tolerance:
            return True
        # The factor is no further from 1 than the error is from 0.
        if self.size < FEW or self.error <= self.scale_tolerance:
            return False
        found = factor(self.ours, self.theirs)
        return found is not None and abs(found - 1) > self.scale_tolerance

    @property
    def ranks(self) -> tuple[int, ...]:
        """Those that contribute to the error."""
        gaps = [(distance(part.ours, part.theirs), part.rank) for part in self.parts]
        worst = max(gaps)[0]
        # Whole numbers have no tolerance, and then any gap counts.
        least = min(self.tolerance * self.length or 1e-300, worst) / math.sqrt(len(gaps))
        return tuple(sorted({rank for gap, rank in gaps if gap >= least}))


def _finite_length(sketch: Sketch) -> float:
    return found if math.isfinite(found := length(sketch)) else length(np.nan_to_num(sketch))


def distance(ours: Sketch, theirs: Sketch) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    gap = length(ours[~same] - theirs[~same])
    return math.inf if math.isnan(gap) else gap


def factor(ours: Sketch, theirs: Sketch, slack: float = 0.0) -> float | None:
    """If `ours` is a multiple of `theirs`, up to `slack` or to a small part of their difference."""
    if ours.shape != theirs.shape or not 0 < length(theirs) < math.inf:
        return None
    found = _projection(ours, theirs)
    rest = length(ours - found * theirs)
    return found if rest <= max(length(ours - theirs) / 20, slack * length(ours)) else None


def _projection(ours: Sketch, theirs: Sketch) -> float:
    return float(ours @ theirs / (theirs @ theirs))


def training_rows(comparison: Comparison) -> list[TensorError]:
    """By step: the gradients in the order of the backward pass, then the changes."""
    rows: list[TensorError] = []
    worst: dict[object, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
    for step in range(comparison.steps):
        unclipped, gradients = (
            rows_at(comparison, step, each)[::-1] for each in (UNCLIPPED, FINAL)
        )
        changes = rows_at(comparison, step, "")
        for group in (unclipped, gradients, changes):
            _set_tolerances([row for row in group if row.length], comparison.noise, worst)
        # Adam makes a full step of a gradient that is only rounding, as a key's bias has.
        blind = {row.key for row in gradients if row.length and row.tolerance > BLIND}
        rows += [row for row in (*unclipped, *gradients) if row.length]
        rows += [row for row in changes if row.length and row.key not in blind]
    return rows


def rows_at(comparison: Comparison, number: int, stage: str) -> list[TensorError]:
    """The gradients at a stage, or with no stage the changes."""

    def table(step: StepLog) -> dict[int, Sketch]:
        return step.stages.get(stage, {}) if stage else step.changes

    parts: dict[tuple[int, int], list[Part]] = defaultdict(list)
    steps = [log.steps[number] for log in comparison.logs]
    for (rank, own_number), (process, tensor, view) in comparison.matching.spots.items():
        ours = (
            _reduced(steps, rank, own_number, stage)
            if stage
            else steps[rank].changes.get(own_number)
        )
        theirs = table(comparison.references[process].steps[number]).get(view)
        if ours is not None and theirs is not None and ours.size:
            parts[process, tensor].append(Part(rank, own_number, view, ours, theirs))
    rows = []
    for (process, tensor), own in sorted(parts.items()):
        whole = comparison.references[process].local_tensors.get(tensor)
        if whole is None or whole.statistic:
            continue
        perturbed = []
        for run in comparison.perturbed:
            found = [table(step) for step in run[process].steps[number : number + 1]]
            if found and all(part.view in found[0] for part in own):
                perturbed.append(np.concatenate([found[0][part.view] for part in own]))
        label = _label(whole, [comparison.logs[p.rank].local_tensors[p.number] for p in own])
        kind, size = GRADIENT if stage else whole.kind, math.prod(whole.shape)
        row = TensorError(
            number, kind, label, own, perturbed, size, (process, tensor), stage or FINAL
        )
        if not stage:
            # The change is a difference of two rounded values.
            lengths = comparison.references[process].steps[number].lengths
            row.floor = 2 * whole.eps * math.hypot(*(lengths[part.view] for part in own))
        if comparison.perturbed and not perturbed and number < comparison.noisy_steps:
            row.noise = math.inf
        rows.append(row)
    return rows


def _label(whole: LocalTensor, local_tensors: list[LocalTensor]) -> str:
    """The reference's name tells the stages' layers apart, unless its code is different."""
    same_code = whole.label.partition(".")[0] == local_tensors[0].label.partition(".")[0]
    return whole.label if same_code else local_tensors[0].label


def _reduced(steps: list[StepLog], rank: int, number: int, stage: str) -> Sketch | None:
    ranks, weight = steps[rank].partial.get((stage, number), ((rank,), 1))
    found = [own[number] for peer in ranks if number in (own := steps[peer].stages.get(stage, {}))]
    whole = len(found) == len(ranks) and len({each.shape for each in found}) == 1
    return weight * np.sum(found, axis=0) if whole else None


def _set_tolerances(
    rows: list[TensorError], noise: float, worst: dict[object, tuple[float, float]]
) -> None:
    """One run is a small sample, so each tensor also goes by its own past and by the others."""
    if not rows:
        return
    usual = max(noise, statistics.median_low(row.noise for row in rows))
    element = statistics.median(row.length / math.sqrt(row.size) for row in rows)
    for row in rows:
        moved = [abs(_projection(s, row.theirs) - 1) for s in row.perturbed if row.theirs.any()]
        past, past_scale = worst[row.kind, row.stage, row.key]
        now = max(past, row.noise), max([past_scale, *moved])
        worst[row.kind, row.stage, row.key] = now
        typical = element * math.sqrt(row.size)
        tiny = row.size < FEW or row.length < MARGIN * noise * typical
        others = usual * (max(1, typical / row.length) if tiny else 1)
        row.tolerance = MARGIN * max(now[0], others) + row.floor / row.length
        row.scale_tolerance = (
            MARGIN * max(now[1], noise, row.tolerance / 50) + row.floor / row.length
        )
