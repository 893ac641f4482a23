"""Decides which failure the ranks keep the frames of."""

from rankbook._cluster.cluster import Cluster
from rankbook._cluster.supervise.task import Task
from rankbook._core.records import CellResult


class KeptFailure:
    """An error in a cell that made no call is unrelated, and the failure before it is kept."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        # The last cell that failed, and the failure that %pxdebug opens, which may be an older one.
        self.latest: CellResult | None = None
        self.subject: CellResult | None = None
        # What the kept frames are worth: see `_weight`.
        self.weight = 0

    def note(self, task: Task) -> None:
        """Called when a task has ended."""
        result, cell = task.result, task.cell
        if not cell.file or cell.scratch:
            return
        weight = _weight(task)
        if result.ok:
            if cell.script:
                self.subject, self.weight = None, weight
            elif {call.rank for call in result.calls} == {*self.cluster.ranks}:
                # The work has gone on. Only a typo in a cell's own lines still leaves the frames.
                self.subject, self.weight = None, min(self.weight, 1)
            return
        self.latest = result
        if weight >= self.weight:
            self.subject, self.weight = result, weight
            if not cell.script:
                self.cluster.send(task.ranks, "confirm", cell.file)

    def forget(self) -> None:
        self.subject, self.weight = None, 0


def _weight(task: Task) -> int:
    """2 for a script or a cell with calls, 1 for a stop or an error in a function, or else 0."""
    stopped = any(outcome.stopped for outcome in task.outcomes.values())
    # Without the watcher, a rank that had to be stopped is the only sign of a call.
    if task.cell.script or task.result.calls or (stopped and not task.result._watched):
        return 2
    frames = (frame for o in task.outcomes.values() if o.raised for frame in o.raised.frames)
    return int(stopped or any(f.user and not f.function.startswith("<") for f in frames))
