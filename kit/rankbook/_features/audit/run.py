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
from rankbook._features.audit.lineup import Array, Lineup, line_up
from rankbook._features.audit.measure import Comparison, TensorError, noise_size, training_rows
from rankbook._features.audit.records import Joint, Log, Orders
from rankbook._features.audit.sightings import Ending
from rankbook._features.audit.twin import Twin, TwinError, fetch, keep_files, open_twin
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
            with open_twin(session, task, before, say) as twin:
                fetch(session, twin.store)
                _compare(twin, verdict)
    except (TwinError, ClusterError, CellError, OSError) as error:
        verdict.not_checked(f"Not checked, because {error}")
    except NoConfinementError as error:
        verdict.not_checked(f"Not checked. {error}")
    except KeyboardInterrupt:
        verdict.not_checked("Not checked, because it was interrupted.")
        raise
    finally:
        live.show({})
        verdict.conclude(session.settings.ignore)


def _compare(twin: Twin, verdict: AuditVerdict) -> None:
    logs, options, size = verdict.logs, twin.task.cell.options, twin.session.world_size

    @functools.lru_cache(maxsize=256)
    def load(digest: str) -> Array:
        return np.load(Path(twin.store, digest), mmap_mode="r")  # type: ignore[no-any-return]

    met = 1 + max((piece.step for log in logs for piece in log.pieces.values()), default=0)
    first = Orders(str(twin.store), met, logs[0].generator)
    scouts = twin.run([first] * size, "lining up the tensors")
    lineup = line_up(logs, scouts, load)
    orders = [_orders(first, process, logs, scouts, lineup, options) for process in range(size)]
    twins = twin.run(orders, "running the twin")
    noise = noise_size(max(log.eps for log in [*logs, *twins]) or _stored_eps(logs))
    evidence = Comparison(logs, twins, lineup, load, noise)
    trains = any("backward" in step.places for step in logs[0].steps)
    for sign, seed in TRIALS:
        noisy = [
            dataclasses.replace(each, noise=sign * noise, seed=seed, in_sums=not trains)
            for each in orders
        ]
        evidence.shaken.append(twin.run(noisy, "measuring the rounding"))
        rows = training_rows(evidence) + value_rows(evidence, verdict.entitled())
        if _is_settled(evidence, rows, verdict.code):
            break
    verdict.judge(evidence, rows, twin.doubt)


def _stored_eps(logs: list[Log]) -> float:
    pieces = [
        p for log in logs for p in [*log.pieces.values(), *(v.piece for v in log.values.values())]
    ]
    return max((piece.eps for piece in pieces), default=0)


def _is_settled(evidence: Comparison, rows: list[TensorError], code: str) -> bool:
    row = parity.first_off(evidence, rows)
    if row is None or row.error > max(0.05, 100 * row.tolerance):
        return True
    return isinstance(parity.explain(evidence, row, rows, code), Ending)


def _orders(
    first: Orders,
    process: int,
    logs: list[Log],
    scouts: list[Log],
    lineup: Lineup,
    options: CellOptions,
) -> Orders:
    settings: list[dict[int, dict[str, object]]] = [{} for _ in range(options.steps)]
    for (rank, number), (_, tensor, _) in sorted(lineup.spots.items(), reverse=True):
        for found, step in zip(settings, logs[rank].steps, strict=False):
            found[tensor] = step.settings.get(number, {})
    # A twin that accumulates over more batches has the global batch already.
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
        views=lineup.views[process],
        given=lineup.given[process],
        joints=joints,
        lengths=lengths,
        settings=settings,
    )


def _joints(logs: list[Log], process: int, size: int) -> dict[int, Joint]:
    """For the passes that were trained on. Ranks that share a batch count once."""
    joints = {}
    for number in range(max(len(log.rounds) for log in logs)):
        rounds = [log.rounds[number] for log in logs if number < len(log.rounds)]
        distinct = list({tuple(each.batches): each for each in rounds}.values())
        if any(each.trained for each in rounds) and len(distinct) % size == 0:
            share = len(distinct) // size
            own = distinct[process * share : (process + 1) * share]
            batches = [
                [each.batches[index] for each in own if index < len(each.batches)]
                for index in range(max(len(each.batches) for each in own))
            ]
            # A trainer may count the batches, and never ask for one too many.
            ended = all(each.ended or len(each.batches) == each.length for each in own)
            joints[number] = Joint(batches, own[0].length, ended)
    return joints
