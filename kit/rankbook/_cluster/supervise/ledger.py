"""What the notebook knows of the ranks and their jobs, updated from their replies."""

from collections.abc import Collection, Container

from rankbook._cluster.cluster import Cluster
from rankbook._cluster.supervise.kept_failure import KeptFailure
from rankbook._cluster.supervise.poller import Poller
from rankbook._cluster.supervise.task import Task
from rankbook._core.findings import Finding
from rankbook._core.protocol import Death, Frame, Raised
from rankbook._core.records import Call
from rankbook._diagnose.scene import Scene


class TaskLedger:
    def __init__(self, cluster: Cluster, notebook_names: Container[str]) -> None:
        self.cluster, self.notebook_names = cluster, notebook_names
        self.poller = Poller(cluster)
        self.kept_failure = KeptFailure(cluster)
        self.tasks: list[Task] = []
        self.deaths: dict[int, Death] = {}
        # The variables that a stop may leave half written, from the ranks that have prepared.
        self.partial: dict[int, list[str]] = {}
        # Some rank has said, during a stop, that its groups are lost.
        self.aborting, self.stop_token = False, 0
        # What went wrong in the polls that a rank has failed since it last answered one.
        self.poll_errors: dict[int, list[Raised]] = {}
        # Presses of the interrupt button that have not been acted on.
        self.interrupts = 0

    def receive(self, timeout: float) -> None:
        for rank, name, token, value in self.cluster.receive(timeout):
            if name == "submit":
                for task in self.tasks:
                    if task.job.id == value.job:
                        task.end(rank, value)
            elif name == "poll":
                self.poll_errors.pop(rank, None)
                self.poller.answer(rank, token, value)
                for task in self.tasks:
                    if task.job.id == value.job and rank not in task.outcomes:
                        task.note(rank, value)
            elif name == "blind":
                self.poll_errors.setdefault(rank, []).append(value)
            elif name == "prepare_abort":
                self.partial[rank] = value
            elif name == "stop":
                self.aborting = self.aborting or (value and token == self.stop_token)
            elif name == "died":
                self._note_death(rank, *value)

    def _note_death(self, rank: int, death: Death, written: dict[str, str]) -> None:
        last = self.poller.last.get(rank)
        if not death.stack and last and last.stack:
            stack: list[Frame] = [frame for frame in last.stack if frame.user]
            death = death._replace(stack=stack, stale=True)
        self.deaths[rank] = death
        for task in self.tasks:
            if rank in task.ranks and rank not in task.outcomes:
                task.write(rank, [(stream, text) for stream, text in written.items() if text])
                break

    def running(self, tasks: Collection[Task]) -> set[int]:
        ranks = {rank for task in tasks for rank in task.ranks if rank not in task.outcomes}
        return ranks & {*self.cluster.engines}

    def device_errors(self) -> dict[int, Raised]:
        return {
            rank: outcome.device_error
            for task in self.tasks
            for rank, outcome in task.outcomes.items()
            if outcome.device_error
        }

    def scene(self, task: Task | None, stuck: dict[int, Call] | None = None) -> Scene:
        raised = {
            rank: outcome.raised
            for other in self.tasks
            for rank, outcome in other.outcomes.items()
            if outcome.raised
        }
        return Scene(
            task.cell.file if task else "",
            task.ranks if task else (),
            {r: s for r, s in self.poller.last.items() if r in self.deaths} | self.poller.states,
            raised,
            dict(self.deaths),
            stuck or {},
            self.running(self.tasks),
            self.notebook_names,
            script=bool(task and task.cell.script),
        )

    def complete(self, task: Task, found: list[Finding], scene: Scene, marked: list[Call]) -> None:
        task.complete(found)
        if found:
            result = task.result
            for rank in {*task.ranks} - {*task.outcomes}:
                result.calls += self.poller.last[rank].recent if rank in self.poller.last else []
            result.calls.sort(key=lambda call: call.rank)
            disconnected = {rank for rank, raised in scene.raised.items() if raised.transport}
            result._marked = marked + [
                c for c in result.calls if c.rank in disconnected and not c.end
            ]
            result._endings = {rank: _ending(rank, scene) for rank in self.cluster.ranks}
        self.kept_failure.note(task)
        if task in self.tasks:
            self.tasks.remove(task)


def _ending(rank: int, scene: Scene) -> str:
    if rank in scene.deaths:
        return "died"
    if rank in scene.raised:
        return "disconnected" if scene.raised[rank].transport and scene.deaths else "raised"
    if rank in scene.running:
        return "stopped"
    return "finished" if rank in scene.sent_to else "not sent"
