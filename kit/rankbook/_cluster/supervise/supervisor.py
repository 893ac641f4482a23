"""Sends jobs to the ranks and monitors them, so that every job ends in a result."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Collection, Container, Iterator
from typing import Any

from rankbook._cluster.cluster import Cluster
from rankbook._cluster.forkserver import place
from rankbook._cluster.supervise.halting import GRACE, Listener, fail
from rankbook._cluster.supervise.keyboard import Keyboard
from rankbook._cluster.supervise.ledger import TaskLedger
from rankbook._cluster.supervise.task import Task
from rankbook._core.findings import Finding, Kind, Parts, indented
from rankbook._core.protocol import Job
from rankbook._diagnose import deadlock, failures, stalls
from rankbook._diagnose.scene import Scene

# All in seconds. When a wait is first mentioned, and when every rank's stack is added to that.
SLOW, LONG = 3.0, 20.0
# How long a certain failure waits for the other ranks to come to a stop.
QUORUM = 1.2
# Polls in a row that may fail on a rank. One can, by a race with the code that it looks at.
MAX_POLL_ERRORS = 3


class Supervisor:
    def __init__(self, cluster: Cluster, notebook_names: Container[str]) -> None:
        self.cluster = cluster
        self.ledger = TaskLedger(cluster, notebook_names)
        self.poller = self.ledger.poller
        self.keyboard = Keyboard(cluster)
        self._abandoned = 0.0
        self.lock = threading.RLock()

    def submit(
        self, function: Callable[..., Any], args: tuple[Any, ...], ranks: tuple[int, ...]
    ) -> Task:
        with self.lock, self._counting_interrupts():
            job = Job(next(self.cluster.tokens), function, args, place())
            task = Task(job, ranks, self.cluster.plan.device, self.cluster.settings.features)
            self.ledger.receive(0)
            if self.ledger.deaths and not self.ledger.tasks:
                fail(
                    self.ledger,
                    [task],
                    self.ledger.scene(task),
                    remark="This was found before the cell ran.",
                )
                return task
            if not self.ledger.tasks:
                self.poller.last.clear()
                self.cluster.set_clocks()
            self.ledger.tasks.append(task)
            self.cluster.send(ranks, "submit", job, token=job.id)
            return task

    def wait(self, task: Task, timeout: float | None, listen: Listener) -> None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with self._counting_interrupts():
            with self.lock:
                self.poller.restart()
                self._abandoned = 0.0
            while not task.done:
                with self.lock:
                    if task.done:  # Another thread has seen to that.
                        break
                    self.ledger.receive(min(self.poller.due(), deadline - time.monotonic(), 0.1))
                    self._conclude()
                    if task.done:
                        break
                    if self.ledger.interrupts:
                        self._halt(task, None, listen)
                    elif time.monotonic() > deadline:
                        self._halt(task, timeout, listen)
                    elif self.poller.advance():
                        self._judge(task, listen)
                        deadline += self._serve_debuggers()
                # Lets another thread's `stacks` have the lock.
                time.sleep(0)

    def _serve_debuggers(self) -> float:
        """Returns the seconds spent at a prompt, which do not count against a timeout."""
        began = time.monotonic()
        try:
            self.keyboard.serve(self.poller.states)
        except KeyboardInterrupt:
            self.ledger.interrupts += 1
        return time.monotonic() - began

    def stacks(self) -> list[str]:
        with self.lock:
            self._look()
            task = self.ledger.tasks[-1] if self.ledger.tasks else None
            return indented(failures.stacks(self.ledger.scene(task), self.cluster.ranks))

    def query(self, name: str, *args: Any) -> dict[int, Any]:
        """Ask the ranks something that their control threads answer. Silent ones are left out."""
        with self.lock:
            self.ledger.receive(0)
            return self.cluster.ask(
                list(self.cluster.engines), name, *args, timeout=1, strict=False
            )

    def _look(self) -> None:
        """Two rounds: the second asks about the calls that the first found ranks blocked in."""
        self.poller.restart()
        for _ in range(2):
            while not self.poller.advance(hurry=True):
                self.ledger.receive(0.05)
            if not any(map(deadlock.blocked_in, self.poller.states.values())):
                break

    def _conclude(self) -> None:
        """Complete the tasks that have ended on every rank."""
        for task in list(self.ledger.tasks):
            if task.done or self.ledger.running([task]):
                continue
            outcomes = task.outcomes.values()
            raised = any(outcome.raised for outcome in outcomes)
            self.poller.restart()
            # Models are repaired on all ranks at once, so no rank may be in another job.
            unsettled = raised and any(o.unfinished or o.trained for o in outcomes)
            if self.ledger.deaths or unsettled or any(o.broken for o in outcomes):
                fail(self.ledger, [task], self.ledger.scene(task))
                continue
            scene = self.ledger.scene(task)
            scene.raised = {r: o.raised for r, o in task.outcomes.items() if o.raised}
            self.ledger.complete(task, failures.diagnose(scene)[0] if raised else [], scene, [])
            self.cluster.send(list(scene.raised), "resume")

    def _judge(self, task: Task, listen: Listener) -> None:
        if not task.cell.file and (task.troubled or self.ledger.deaths):
            # Internal jobs are not watched, so the peers of a rank that failed would wait unseen.
            self._abandoned = self._abandoned or time.monotonic()
            if time.monotonic() > self._abandoned + SLOW:
                fail(self.ledger, [task], self.ledger.scene(task), listen=listen)
                return
        for rank, errors in self.ledger.poll_errors.items():
            if len(errors) >= MAX_POLL_ERRORS:
                text = f"rankbook could not watch rank {rank}, and stopped the ranks: "
                parts = Parts(text + errors[-1].text)
                finding = Finding._of(Kind.ERROR, [rank], task.cell.file, 0, parts)
                fail(self.ledger, [task], self.ledger.scene(task), finding, listen=listen)
                return
        states = self.poller.states
        still = self.poller.still(self.ledger.deaths)
        stuck = deadlock.stuck(states, still, self.ledger.deaths)
        # While the notebook waits for this task it sends nothing, so an idle rank stays idle. A
        # --noblock cell that holds up no rank of this task may yet be helped by a later cell.
        awaited = self.ledger.running(
            [task, *(other for other in self.ledger.tasks if other.troubled)]
        )
        if not awaited & {*stuck} or not self._has_quorum(stuck, still):
            listen(task, self._status(self.ledger.scene(task)))
            return
        # The cell has failed, so the ranks that have only just stopped are included.
        resting = {rank for rank, state in states.items() if not state.active}
        stuck |= deadlock.stuck(states, resting, self.ledger.deaths)
        jobs = {states[rank].job for rank in stuck}
        culprits = [other for other in self.ledger.tasks if other.job.id in jobs or other.troubled]
        fail(self.ledger, culprits, self.ledger.scene(culprits[0], stuck), listen=listen)

    def _has_quorum(self, stuck: Collection[int], still: set[int]) -> bool:
        """Ranks that are still running get a moment, since they decide the majority."""
        settled = {*self.cluster.engines} <= still
        return settled or max(map(self.poller.still_for, stuck)) >= QUORUM

    def _status(self, scene: Scene) -> list[str]:
        if any(state.prompt for state in scene.states.values()):
            return []
        now = time.time()
        lines = stalls.slow(scene, now, SLOW)
        if lines and stalls.slow(scene, now, LONG):
            lines += ["Where each rank is:", *indented(failures.stacks(scene, self.cluster.ranks))]
        if any(now > raised.time + SLOW for raised in scene.raised.values()):
            cause = failures.diagnose(scene)[0][0]._parts.headline
            lines = [cause, "The other ranks are still running.", *lines]
        return lines

    def _halt(self, task: Task, timeout: float | None, listen: Listener) -> None:
        """At a timeout, or else on an interrupt."""
        self.ledger.interrupts = 0
        self._look()
        self._conclude()
        if not task.done:
            scene = self.ledger.scene(task)
            finding, grace = failures.halted(scene, timeout), GRACE if timeout else None
            fail(self.ledger, [task], scene, finding, listen=listen, grace=grace)

    @contextlib.contextmanager
    def _counting_interrupts(self) -> Iterator[None]:
        """A KeyboardInterrupt raised at any point could lose a message or a recovery halfway."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def count(*_: object) -> None:
            self.ledger.interrupts += 1

        self.ledger.interrupts = 0
        previous = signal.signal(signal.SIGINT, count)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)
