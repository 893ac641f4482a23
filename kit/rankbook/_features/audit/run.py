"""Carries out an audit once the ranks have run the cell."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from rankbook._cluster.cluster import ClusterError
from rankbook._cluster.scripts import script_cell
from rankbook._cluster.session import Session
from rankbook._cluster.supervise.task import Task
from rankbook._confine.sandbox import NoConfinementError
from rankbook._core.options import CellOptions
from rankbook._core.records import CellError
from rankbook._core.text import plural
from rankbook._features.audit import parity
from rankbook._features.audit.files import FilesBefore
from rankbook._features.audit.matching import Array, Matching, match_tensors
from rankbook._features.audit.measure import Comparison, TensorError, noise_size, training_rows
from rankbook._features.audit.observations import NotChecked
from rankbook._features.audit.records import JoinedPass, Log, RunConfig
from rankbook._features.audit.reference import (
    ReferenceRun,
    ReferenceRunError,
    fetch,
    keep_files,
    open_reference,
)
from rankbook._features.audit.values import value_rows
from rankbook._features.audit.verdict import AuditVerdict
from rankbook._plot.display import Live

# The sign and the seed of the noise in each run. Where a number lies on the edge of a decision,
# such as a ReLU's zero or the sign that Adam takes, one of two opposite noises tips it over.
TRIALS = (1, 0), (-1, 0), (1, 1), (-1, 1)


def check(session: Session, options: CellOptions, ranks: tuple[int, ...]) -> None:
    size = session.world_size
    if len(ranks) < size:
        raise ValueError("An audit runs on all ranks, so it takes no choice of them.")
    if options.against >= max(size, 2):
        raise ValueError(f"against= must be less than the lab's {plural(size, 'rank')}.")
    if options.reference_script:
        script_cell(options.reference)


class _Pending:
    """What the lab holds from the start of an audited cell to the end of its audit."""

    before: FilesBefore | None = None


def prepare(session: Session) -> None:
    before = session.state(_Pending).before = FilesBefore()
    keep_files(session, before)


def follow_up(session: Session, task: Task) -> None:
    pending = session.state(_Pending)
    before, pending.before = pending.before, None
    if before:
        try:
            if task.result.ok:
                _audit(session, task, before)
        finally:
            before.scratch.remove()


def _audit(session: Session, task: Task, before: FilesBefore) -> None:
    logs: list[Log] = [task.outcomes[rank].records.pop("Audit") for rank in task.ranks]
    verdict, live = AuditVerdict(task, logs), Live()

    def say(stage: str) -> None:
        live.show({"text/plain": f"Audit: {stage}"})

    try:
        if verdict.has_work():
            with open_reference(session, task, before, say) as reference:
                fetch(session, reference.store)
                _compare(reference, verdict)
    except (ReferenceRunError, ClusterError, CellError, OSError) as error:
        verdict.not_checked(f"Not checked, because {error}")
    except NoConfinementError as error:
        verdict.not_checked(f"Not checked. {error}")
    except KeyboardInterrupt:
        verdict.not_checked("Not checked, because it was interrupted.")
        raise
    finally:
        live.show({})
        verdict.conclude(session.settings.ignore)


def _compare(reference: ReferenceRun, verdict: AuditVerdict) -> None:
    logs, options, size = verdict.logs, reference.task.cell.options, reference.session.world_size

    @functools.lru_cache(maxsize=256)
    def load(digest: str) -> Array:
        return np.load(Path(reference.store, digest), mmap_mode="r")  # type: ignore[no-any-return]

    met = 1 + max(
        (local_tensor.step for log in logs for local_tensor in log.local_tensors.values()),
        default=0,
    )
    first = RunConfig(str(reference.store), met, logs[0].generator)
    scouts = reference.run([first] * size, "matching the tensors")
    matching = match_tensors(logs, scouts, load)
    config = [_config(first, process, logs, scouts, matching, options) for process in range(size)]
    references = reference.run(config, "running the reference")
    noise = noise_size(max(log.eps for log in [*logs, *references]) or _stored_eps(logs))
    comparison = Comparison(logs, references, matching, load, noise)
    trains = any("backward" in step.places for step in logs[0].steps)
    for sign, seed in TRIALS:
        noisy = [
            dataclasses.replace(each, noise=sign * noise, seed=seed, in_sums=not trains)
            for each in config
        ]
        comparison.perturbed.append(reference.run(noisy, "measuring rounding error"))
        rows = training_rows(comparison) + value_rows(comparison, verdict.entitled())
        if _is_settled(comparison, rows, verdict.code):
            break
    verdict.judge(comparison, rows, reference.doubt)


def _stored_eps(logs: list[Log]) -> float:
    local_tensors = [
        p
        for log in logs
        for p in [*log.local_tensors.values(), *(v.local_tensor for v in log.values.values())]
    ]
    return max((local_tensor.eps for local_tensor in local_tensors), default=0)


def _is_settled(comparison: Comparison, rows: list[TensorError], code: str) -> bool:
    row = parity.first_off(comparison, rows)
    if row is None or row.error > max(0.05, 100 * row.tolerance):
        return True
    return isinstance(parity.explain(comparison, row, rows, code), NotChecked)


def _config(
    first: RunConfig,
    process: int,
    logs: list[Log],
    scouts: list[Log],
    matching: Matching,
    options: CellOptions,
) -> RunConfig:
    settings: list[dict[int, dict[str, object]]] = [{} for _ in range(options.steps)]
    for (rank, number), (_, tensor, _) in sorted(matching.spots.items(), reverse=True):
        for found, step in zip(settings, logs[rank].steps, strict=False):
            found[tensor] = step.settings.get(number, {})
    # A reference that accumulates over more batches has the global batch already.
    accumulates = scouts[process].steps[0].fetched > max(log.steps[0].fetched for log in logs)
    joints = {} if accumulates else _joints(logs, process, len(scouts))
    lengths = {
        own.length: joint.length
        for number, own in enumerate(scouts[process].rounds)
        if (joint := joints.get(number)) and joint.length and own.length
    }
    return dataclasses.replace(
        first,
        steps=options.steps,
        finish=bool(options.compare),
        views=matching.views[process],
        given=matching.given[process],
        joints=joints,
        lengths=lengths,
        settings=settings,
    )


def _joints(logs: list[Log], process: int, size: int) -> dict[int, JoinedPass]:
    """For the passes that were trained on. Ranks that share a batch count once."""
    joints = {}
    for number in range(max(len(log.rounds) for log in logs)):
        rounds = [log.rounds[number] for log in logs if number < len(log.rounds)]
        distinct = list({tuple(each.batches): each for each in rounds}.values())
        if any(each.trained for each in rounds) and len(distinct) % size == 0:
            each = len(distinct) // size
            own = distinct[process * each : (process + 1) * each]
            batches = [
                [each.batches[index] for each in own if index < len(each.batches)]
                for index in range(max(len(each.batches) for each in own))
            ]
            # A trainer may count the batches, and never ask for one too many.
            ended = all(each.ended or len(each.batches) == each.length for each in own)
            joints[number] = JoinedPass(batches, own[0].length, ended)
    return joints
