"""A scheduler must be stepped as often as its length assumes."""

from collections.abc import Iterator

from rankbook._core.text import plural
from rankbook._features.audit.checks.fault import RunFault
from rankbook._features.audit.checks.samples import training_passes
from rankbook._features.audit.records import Log, Place, Schedule, Update
from rankbook._features.audit.table import SCHEDULE


def faults(logs: list[Log]) -> Iterator[RunFault]:
    for schedule in logs[0].schedules:
        for step, headline, why, fix in _ends_early(schedule, _updates(logs, schedule), len(logs)):
            yield RunFault(SCHEDULE, step, *_where(logs, schedule), headline, why, fix)
            return


def _updates(logs: list[Log], schedule: Schedule) -> list[Update]:
    return [each for each in logs[0].updates if each.optimizer == schedule.optimizer]


def _where(logs: list[Log], schedule: Schedule) -> tuple[tuple[int, ...], Place]:
    place = schedule.place if schedule.place[1] else _updates(logs, schedule)[0].place
    return tuple(range(len(logs))), place


def is_confirmed(logs: list[Log]) -> bool:
    """Whether a scheduler has just reached its end with the run."""
    found = [each for each in logs[0].schedules if each.length]
    return any(abs(each.last - (each.length or 0)) <= 1 + each.last // 10 for each in found)


def _ends_early(
    schedule: Schedule, updates: list[Update], ranks: int
) -> Iterator[tuple[int, str, str, str]]:
    length, pace = schedule.length, round((schedule.last - schedule.first) / len(updates))
    idle = next((n for n, each in enumerate(reversed(updates)) if any(each.rates)), 0)
    if length and schedule.first < length and _is_about(schedule.last, length, ranks, pace):
        end = next((n for n, each in enumerate(updates) if each.scheduled >= length), len(updates))
    elif idle > 2 and 3 * idle > len(updates):
        end = len(updates) - idle
    else:
        return
    headline = (
        f"The learning rate schedule ends after {end:,} of {plural(len(updates), 'step')}"
        f"{', and the rate is 0 from then on' * (idle > 1)}."
    )
    step = updates[min(end, len(updates) - 1)].step
    if pace > 1:
        why = f"The scheduler is stepped {pace} times for each step of the optimizer."
        yield step, headline, why, f"Step it once, or multiply its length by {pace}."
    else:
        why = "Its length is too short, as when it is divided by the world size twice."
        yield step, headline, why, "Give it the number of steps that each rank takes."


def _is_about(last: int, length: int, ranks: int, pace: int) -> bool:
    """A schedule may be meant to end early, but hardly by just the number of ranks."""
    return last >= 1.5 * length and (pace > 1 or (ranks > 1 and abs(last / ranks - length) <= 1))


def too_long(logs: list[Log], alone: Log, growth: float) -> Iterator[RunFault]:
    """A run may be meant to stop early, so this needs one process to show where the length fits.

    That process has smaller batches by `growth`, and would take as many times more steps.
    """
    passes, lengths = training_passes(logs), {each.length for each in alone.schedules}
    ended = passes and all(own.ended for each in passes for own in each.values())
    for schedule in logs[0].schedules if ended and growth > 1 else ():
        updates, length = _updates(logs, schedule), schedule.length or 0
        each_step = schedule.last >= max(4, len(updates) - 1) and updates[-1] is logs[0].updates[-1]
        off = abs(schedule.last * growth - length)
        if each_step and length in lengths and off <= min(growth * len(passes), length // 8):
            fix = (
                "Compute the length from the batches of one rank, as in epochs * len(loader) with "
                "the sharded loader."
            )
            if (count := logs[0].steps[0].backwards) == alone.steps[0].backwards > 1:
                fix += (
                    f" Or divide the {count} accumulation steps by the number of ranks: the global "
                    f"batch is now {growth:.3g} times that of one process."
                )
            yield RunFault(
                SCHEDULE,
                updates[-1].step,
                *_where(logs, schedule),
                f"The run ends after {schedule.last:,} of the {length:,} steps of its learning "
                "rate schedule.",
                "That length counts the batches of all ranks, but the ranks take their batches "
                "side by side, so the rate never finishes its decay.",
                fix,
            )
            return
