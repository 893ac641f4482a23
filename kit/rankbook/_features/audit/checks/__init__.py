"""The checks on the real run. They need no reference, and hold whatever is random in it."""

from rankbook._features.audit.checks import checkpoints, replicas, samples, schedules, sums
from rankbook._features.audit.checks.fault import RunFault
from rankbook._features.audit.records import Log


def faults(logs: list[Log], trained_before: bool) -> list[RunFault]:
    """The earliest first. `trained_before` says that an earlier cell has trained something."""
    found = [
        *checkpoints.faults(logs),
        *samples.faults(logs),
        *replicas.faults(logs, trained_before),
        *schedules.faults(logs),
        *sums.faults(logs),
    ]
    return sorted(found, key=lambda fault: fault.step)
