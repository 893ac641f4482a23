"""`rankbook.plan`: reads its arguments, has the ranks planned, and assembles the results."""

import ast
import contextlib
import itertools
import math
import operator
import os
import re
import shlex
import textwrap
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, overload

from rankbook._cluster import arguments, screen
from rankbook._cluster.forkserver import place
from rankbook._cluster.scripts import script_cell
from rankbook._core.findings import Finding, Kind, Parts
from rankbook._core.protocol import PLAN_PREFIX, Cell
from rankbook._core.records import MEMORY_KINDS, CellError, CellResult
from rankbook._core.text import line_label, plural, ranks_label, remember_cell
from rankbook._diagnose.scene import innermost
from rankbook._features.plan import links, process, speeds, summary
from rankbook._features.plan.job import MOST_RANKS, Branch, Failure, PlanJob, PlanOutcome
from rankbook._features.plan.result import Plan, Plans

MAX_WORLD, MAX_COUNTS, MAX_STEPS = 2**17, 32, 100
_SCRIPT = re.compile(r"""("[^"\n]+\.py"|'[^'\n]+\.py'|[^\s=(#]+\.py|-m +[\w.]+)([ :].*)?""")
_BORROWED = (
    "No link between machines is known, so the calls that cross machines are timed as if they "
    'stayed inside one. For a true time, give one as "between" or --link.'
)
_BUILT_WHOLE = (
    "The peak comes while the model is being built, before it is sharded. Build it under "
    'torch.device("meta"), shard it, and call to_empty.'
)
_ONE_STEP = (
    "Only one optimizer step ran. The peak is that of a second one, which would begin with the "
    "optimizer's state and whatever else the first has left."
)
_NO_STEP = "No optimizer made a step, so the peak has no optimizer's state."
_BRANCHES = "Placeholders decided these lines, and a real run may go another way:"
_numbers = itertools.count(1)


@overload
def plan(code: str | os.PathLike[str], ranks: int, **options: Any) -> Plan: ...
@overload
def plan(code: str | os.PathLike[str], ranks: Iterable[Any], **options: Any) -> Any: ...
def plan(  # type: ignore[misc]
    code: str | os.PathLike[str],
    ranks: int | Iterable[Any],
    *,
    on: Any = None,
    device_gib: float | None = None,
    link: Any = None,
    per_machine: int = 8,
    steps: int = 3,
    name: str | None = None,
    speed: str | float | None = None,
    efficiency: str | float | None = None,
) -> Plan | Plans:
    """Say what a cell or a script would send and hold on many ranks, without running them.

    Args:
        code: A cell's text, or a script as for `%pxrun`, such as "train.py --lr 0.1".
        ranks: How many, up to 131,072. A list of up to 32 gives a plan for each.
        on: The ranks to plan, up to 128. The default is the first, the last, and each stage of a
            pipeline.
        device_gib: A device's memory, to learn whether the peak fits. Over 80% is called tight.
        link: For the traffic's time: a `Sweep`, a latency and a bandwidth such as "5us, 50GB/s",
            or `{"inside": ..., "between": ...}` for the links inside and between machines.
        per_machine: The ranks of one machine.
        steps: A loop is stopped after this many optimizer steps.
        name: What to call the plan beside others.
        speed: For the time of a step and the throughput: a device's name, such as "H100", or its
            peak in TFLOP/s.
        efficiency: The share of that peak which the computing reaches, 0.4 by default.
    """
    options = on, device_gib, link, per_machine, steps, name, speed, efficiency
    plans = _plans(_cell(code), ranks, *options)
    several = isinstance(ranks, Iterable) and not isinstance(ranks, str)
    return plans if several or len(plans) > 1 else plans[0]


def plan_script(line: str, ranks: str, **options: Any) -> Plans:
    return _plans(script_cell(line), ranks, **options)


def _plans(
    cell: Cell,
    ranks: Any,
    on: Any,
    device_gib: Any,
    link: Any,
    per_machine: Any,
    steps: Any,
    name: str | None,
    speed: Any,
    efficiency: Any,
) -> Plans:
    per_machine, steps = (
        _whole("per_machine", per_machine, MAX_WORLD),
        _whole("steps", steps, MAX_STEPS),
    )
    capacity = None if device_gib is None else _capacity(device_gib)
    network = None if link is None else links.network(link, per_machine)
    on = list(on) if isinstance(on, Iterable) and not isinstance(on, str) else on
    if speed is None and efficiency is not None:
        raise ValueError('An efficiency needs a speed too, such as "H100".')
    device = None if speed is None else speeds.speed(speed, efficiency)
    settings = per_machine, steps, capacity, on is None, *place()
    jobs = [PlanJob(cell, size, _targets(on, size), *settings) for size in _counts(ranks)]
    plans = []
    for job, outcomes in zip(jobs, process.run(jobs), strict=True):
        _raise_failure(job, outcomes)
        # A rank that was only run to answer another is part of the plan, unless some were named.
        kept = {rank: outcomes[rank] for rank in sorted(outcomes if on is None else job.on)}
        result = _result(job, kept)
        for call in result.calls:
            call.end = network.seconds(call) if network else 0.0
        found = dict.fromkeys(branch for each in kept.values() for branch in each.branches)
        notes = _notes(job, list(kept.values()), [*found])
        if network and network.borrowed and any(map(network.spans, result.calls)):
            notes.append(_BORROWED)
        records = result, kept, capacity, network, device
        plans.append(Plan(str(name or ""), job.world_size, notes, [*found], *records))
    return Plans(plans)


def _notes(job: PlanJob, outcomes: list[PlanOutcome], branches: list[Branch]) -> list[str]:
    notes = [*dict.fromkeys(note for outcome in outcomes for note in outcome.notes)]
    notes += [_BUILT_WHOLE] * any(map(_peaks_early, outcomes))
    notes += [_ONE_STEP] * any(outcome.steady for outcome in outcomes)
    notes += [_NO_STEP] * all(each.work.backward_passes and not each.steps for each in outcomes)
    lines = summary.branch_lines(branches, job.cell.file)
    return notes + ["\n  ".join([_BRANCHES, *lines])] * bool(lines)


def _peaks_early(outcome: PlanOutcome) -> bool:
    """It trains, and then holds less than its parameters alone once took."""
    if not (breakdown := outcome.breakdown):
        return False
    training = [moment for moment in breakdown.moments if moment.phase]
    whole = breakdown.top.sizes[MEMORY_KINDS.index("parameters")]
    return bool(training) and whole > max(moment.allocated for moment in training)


def _cell(code: Any) -> Cell:
    if isinstance(code, os.PathLike):
        return script_cell(shlex.quote(os.fspath(code)))
    if not isinstance(code, str):
        raise TypeError(
            f"A plan takes a cell's text or a script's path, not {type(code).__name__}."
        )
    if "\n" not in code and code.endswith(".py") and os.path.isfile(code):  # noqa: PTH113
        return script_cell(shlex.quote(code))
    if _SCRIPT.fullmatch(code.strip()):
        return script_cell(code.strip())
    code = textwrap.dedent(code.removeprefix("\ufeff").replace("\r\n", "\n"))
    # As under %%px, line 1 is the one after the magic.
    code = re.sub(r"\A\s*%%(px|plan)\b.*\n", "", code)
    if not code.strip():
        raise ValueError("There is no code to plan.")
    file = f"{PLAN_PREFIX} {next(_numbers)}>"
    remember_cell(file, code, screen.locate(code))
    try:
        compile(ast.parse(code, file), file, "exec", dont_inherit=True)
    except SyntaxError as error:
        where = line_label(file, error.lineno or 0, file)
        raise ValueError(f"Syntax error: {error.msg}\n  {where}") from None
    return Cell(code, file)


def _whole(what: str, given: Any, most: int) -> int:
    with contextlib.suppress(TypeError, ValueError):
        text = isinstance(given, str)
        number = int(re.sub(r",(?=\d{3}\b)", "", given)) if text else operator.index(given)
        if 1 <= number <= most and not isinstance(given, bool):
            return number
    raise ValueError(f"{what} must be a whole number from 1 to {most:,}, not {given!r}.")


def _counts(ranks: Any) -> list[int]:
    if isinstance(ranks, str):
        words = re.split(r",?\s+", ranks.strip().strip("[]()").strip())
        ranks = [count for word in words for count in _split(word)]
    given = (
        list(itertools.islice(ranks, MAX_COUNTS + 1)) if isinstance(ranks, Iterable) else [ranks]
    )
    if not 0 < len(given) <= MAX_COUNTS:
        raise ValueError(f"ranks takes a number, or a list of up to {MAX_COUNTS}.")
    return list(dict.fromkeys(_whole("ranks", count, MAX_WORLD) for count in given))


def _split(word: str) -> list[str]:
    """A comma may part two counts, as in "8,512", or the thousands of one, as in "12,288"."""
    parts, counts = [part for part in word.split(",") if part], list[str]()
    for part in parts:
        if counts and re.fullmatch(r"[1-9]\d{0,2},\d{3}", f"{counts[-1]},{part}"):
            left, right, whole = int(counts[-1]), int(part), int(counts[-1] + part)
            # A cluster's size is a round number, and a list goes on by multiples.
            is_round = whole // (whole & -whole) < 64 or whole % 100 == 0
            one = (is_round or right % left) and not left.bit_count() == right.bit_count() == 1
            alone = len(parts) == 2 or (
                len(counts) > 1 and counts[-2].isdecimal() and left < int(counts[-2])
            )
            if part.startswith("0") or (one and alone and whole <= MAX_WORLD):
                counts[-1] += part
                continue
        counts.append(part)
    return counts


def _targets(on: Any, size: int) -> tuple[int, ...]:
    chosen = (*dict.fromkeys([0, size - 1]),) if on is None else arguments.targets(on, size, "plan")
    if len(chosen) > MOST_RANKS:
        raise ValueError(
            f"on names {len(chosen):,} ranks, but a plan runs up to {MOST_RANKS}. "
            "Ranks that run the same code have the same plan, so one of them is enough."
        )
    return chosen


def _capacity(given: Any) -> int:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < (gib := float(re.sub(r"(?i)gi?b?\s*$", "", str(given)))) < math.inf:
            return round(gib * 2**30)
    raise ValueError(f"device_gib must be a positive number, such as 80, not {given!r}.")


def _result(job: PlanJob, outcomes: dict[int, PlanOutcome]) -> CellResult:
    result = CellResult(ok=True, _code=job.cell.code, _file=job.cell.file, _ranks=tuple(outcomes))
    for rank, outcome in outcomes.items():
        result.calls += outcome.calls
        result.stdout[rank] = outcome.stdout
        if breakdown := outcome.breakdown:
            result._breakdowns[rank] = breakdown
            result.peak[rank] = dict(zip(MEMORY_KINDS, breakdown.top.sizes, strict=True))
    return result


def _raise_failure(job: PlanJob, outcomes: dict[int, PlanOutcome]) -> None:
    failed = [(o.failure.follows, rank, o.failure) for rank, o in outcomes.items() if o.failure]
    if not failed:
        return
    _, rank, failure = min(failed)
    parts = _parts(job, rank, failure, outcomes[rank])
    file, line = frame[:2] if (frame := innermost(failure.frames)) else ("", 0)
    finding = Finding._of(Kind.ERROR, [rank], file, line, parts, _error=failure.kind)
    raise CellError(replace(_result(job, {rank: outcomes[rank]}), ok=False, findings=[finding]))


def _parts(job: PlanJob, rank: int, failure: Failure, outcome: PlanOutcome) -> Parts:
    first, *rows = failure.text.splitlines()
    verb = "failed" if failure.kind else "stopped"
    headline = (
        f"The plan for {plural(job.world_size, 'rank')} {verb} on {ranks_label([rank])}: {first}"
    )
    for frame in failure.frames:
        inside = "" if frame.function == "<module>" else f"in {frame.function}, "
        rows.append(f"{inside}{line_label(frame.file, frame.line, job.cell.file)}")
    notes = ["Its last output:", outcome.stdout[-600:].rstrip()] * (failure.kind == "SystemExit")
    if lines := summary.branch_lines(outcome.branches, job.cell.file):
        notes += ["Before that, placeholders decided these lines:", *(f"  {n}" for n in lines)]
    return Parts(headline, rows, notes, [failure.advice])
