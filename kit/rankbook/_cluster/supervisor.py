"""Sends jobs to the ranks and watches over them: every job ends in a result, never in a wait."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Collection, Container, Iterator
from typing import Any

from rankbook._cluster import recovery
from rankbook._cluster.cluster import Cluster
from rankbook._cluster.helper import place
from rankbook._cluster.keyboard import Keyboard
from rankbook._cluster.survey import Survey
from rankbook._cluster.task import Task
from rankbook._diagnose import failures, stalls, waiting
from rankbook._diagnose.scene import Scene, agree
from rankbook._protocol import Death, Frame, Job
from rankbook._records import Call, Finding, Kind
from rankbook._text import file_label, ranks_label

# All in seconds. When a wait is first mentioned, and when every rank's stack is added to that.
SLOW, LONG = 3.0, 20.0
# How long a certain failure waits for the other ranks to come to a stop.
QUORUM = 1.2
# How long a rank may take to stop, when it is blocked in a call or nobody is there to interrupt.
GRACE = 5.0

# Shown the task and some lines on its state, whenever there may be news.
Listener = Callable[[Task, list[str]], None]


class Supervisor:
    def __init__(self, cluster: Cluster, notebook_names: Container[str]) -> None:
        self.cluster, self.notebook_names = cluster, notebook_names
        self.survey = Survey(cluster)
        self.keyboard = Keyboard(cluster)
        self.tasks: list[Task] = []
        self.deaths: dict[int, Death] = {}
        self.partial: dict[int, list[str]] = {}
        self.interrupts = 0
        self._abandoned = 0.0
        self.lock = threading.RLock()

    def submit(self, function: str, args: tuple[Any, ...], ranks: tuple[int, ...]) -> Task:
        with self.lock, self._counting_interrupts():
            task = Task(Job(next(self.cluster.tokens), function, args, place()), ranks, self.device)
            self._receive(0)
            if self.deaths and not self.tasks:
                self._fail([task], self._scene(task), remark="This was found before the cell ran.")
                return task
            if not self.tasks:
                self.survey.last.clear()
                self.cluster.set_clocks()
            self.tasks.append(task)
            self.cluster.send(ranks, "submit", task.job)
            return task

    @property
    def device(self) -> str:
        return self.cluster.plan.device

    def wait(self, task: Task, timeout: float | None, listen: Listener) -> None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        self.survey.restart()
        self._abandoned = 0.0
        with self._counting_interrupts():
            while not task.done:
                with self.lock:
                    self._receive(min(self.survey.due(), deadline - time.monotonic(), 0.1))
                    self._conclude()
                    if task.done:
                        break
                    if self.interrupts:
                        self._halt(task, "Interrupted.", listen, None)
                    elif time.monotonic() > deadline:
                        self._halt(task, f"Stopped at the timeout of {timeout:g} s.", listen, GRACE)
                    elif self.survey.advance():
                        self._judge(task, listen)
                        deadline += self._serve_debuggers()
                # Lets another thread's `stacks` have the lock.
                time.sleep(0)

    def _serve_debuggers(self) -> float:
        """Returns the seconds spent at a prompt, which do not count against a timeout."""
        began = time.monotonic()
        try:
            self.keyboard.serve(self.survey.states)
        except KeyboardInterrupt:
            self.interrupts += 1
        return time.monotonic() - began

    def stacks(self) -> list[str]:
        with self.lock:
            self._look()
            task = self.tasks[-1] if self.tasks else None
            return failures.stacks(self._scene(task), self.cluster.ranks)

    def query(self, name: str, *args: Any) -> dict[int, Any]:
        """Ask the ranks something that their control threads answer. Silent ones are left out."""
        with self.lock:
            self._receive(0)
            return self.cluster.ask(
                list(self.cluster.engines), name, *args, timeout=1, strict=False
            )

    def _look(self) -> None:
        """Two rounds: the second asks about the calls that the first found ranks blocked in."""
        self.survey.restart()
        for _ in range(2):
            while not self.survey.advance(hurry=True):
                self._receive(0.05)
            if not any(map(waiting.blocked_in, self.survey.states.values())):
                break

    def _receive(self, timeout: float) -> None:
        for rank, name, token, value in self.cluster.receive(timeout):
            if name == "submit":
                for task in self.tasks:
                    if task.job.id == value.job:
                        task.end(rank, value)
            elif name == "poll":
                self.survey.answer(rank, token, value)
                for task in self.tasks:
                    if task.job.id == value.job and rank not in task.outcomes:
                        task.note(rank, value)
            elif name == "brace":
                self.partial[rank] = value
            elif name == "died":
                self._mourn(rank, *value)

    def _mourn(self, rank: int, death: Death, written: dict[str, str]) -> None:
        last = self.survey.last.get(rank)
        if not death.stack and last and last.stack:
            stack: list[Frame] = [frame for frame in last.stack if frame.user]
            death = death._replace(stack=stack, stale=True)
        self.deaths[rank] = death
        for task in self.tasks:
            if rank in task.ranks and rank not in task.outcomes:
                task.write(rank, [(stream, text) for stream, text in written.items() if text])
                break

    def _running(self, tasks: Collection[Task]) -> set[int]:
        ranks = {rank for task in tasks for rank in task.ranks if rank not in task.outcomes}
        return ranks & {*self.cluster.engines}

    def _scene(self, task: Task | None, stuck: dict[int, Call] | None = None) -> Scene:
        raised = {
            rank: outcome.raised
            for other in self.tasks
            for rank, outcome in other.outcomes.items()
            if outcome.raised
        }
        return Scene(
            task.cell.file if task else "",
            task.ranks if task else (),
            {r: s for r, s in self.survey.last.items() if r in self.deaths} | self.survey.states,
            raised,
            dict(self.deaths),
            stuck or {},
            self._running(self.tasks),
            self.notebook_names,
        )

    def _conclude(self) -> None:
        """Complete the tasks that have ended on every rank."""
        for task in list(self.tasks):
            if task.done or self._running([task]):
                continue
            outcomes = task.outcomes.values()
            raised = any(outcome.raised for outcome in outcomes)
            self.survey.restart()
            if self.deaths or any(o.broken or (raised and o.unfinished) for o in outcomes):
                self._fail([task], self._scene(task))
                continue
            scene = self._scene(task)
            scene.raised = {r: o.raised for r, o in task.outcomes.items() if o.raised}
            self._complete(task, failures.diagnose(scene)[0] if raised else [], scene, [])
            self.cluster.send(list(scene.raised), "resume")

    def _judge(self, task: Task, listen: Listener) -> None:
        if not task.cell.file and (task.troubled or self.deaths):
            # The kit's own jobs go unwatched, so the peers of a rank that failed would wait unseen.
            self._abandoned = self._abandoned or time.monotonic()
            if time.monotonic() > self._abandoned + SLOW:
                self._fail([task], self._scene(task), listen=listen)
                return
        states = self.survey.states
        still = self.survey.still(self.deaths)
        stuck = waiting.stuck(states, still, self.deaths)
        # While the notebook waits for this task it sends nothing, so an idle rank stays idle. A
        # --noblock cell that holds up no rank of this task may yet be helped by a later cell.
        awaited = self._running([task, *(other for other in self.tasks if other.troubled)])
        if not awaited & {*stuck} or not self._has_quorum(stuck, still):
            listen(task, self._status(self._scene(task)))
            return
        # The cell is lost, so those who have only just come to a stop are counted in.
        resting = {rank for rank, state in states.items() if not state.active}
        stuck |= waiting.stuck(states, resting, self.deaths)
        jobs = {states[rank].job for rank in stuck}
        culprits = [other for other in self.tasks if other.job.id in jobs or other.troubled]
        self._fail(culprits, self._scene(culprits[0], stuck), listen=listen)

    def _has_quorum(self, stuck: Collection[int], still: set[int]) -> bool:
        """Ranks that are still on their way get a moment: they decide who the odd ones are."""
        settled = {*self.cluster.engines} <= still
        return settled or max(map(self.survey.still_for, stuck)) >= QUORUM

    def _status(self, scene: Scene) -> list[str]:
        if any(state.prompt for state in scene.states.values()):
            return []
        now = time.time()
        lines = stalls.slow(scene, now, SLOW)
        if lines and stalls.slow(scene, now, LONG):
            lines += ["Where each rank is:", *failures.stacks(scene, self.cluster.ranks)]
        if any(now > raised.time + SLOW for raised in scene.raised.values()):
            cause = failures.diagnose(scene)[0][0].message.splitlines()[0]
            lines = [cause, "The other ranks are running on.", *lines]
        return lines

    def _halt(self, task: Task, reason: str, listen: Listener, grace: float | None) -> None:
        self.interrupts = 0
        self._look()
        self._conclude()
        if not task.done:
            scene = self._scene(task)
            self._fail([task], scene, failures.halted(scene, reason), listen=listen, grace=grace)

    def _fail(
        self,
        culprits: list[Task],
        scene: Scene,
        *extra: Finding,
        remark: str = "",
        listen: Listener | None = None,
        grace: float | None = None,
    ) -> None:
        """Name the cause, stop every task, and give the ranks a working group again."""
        findings, marked = failures.diagnose(scene)
        findings += extra
        blocked = {rank for rank, state in scene.states.items() if waiting.blocked_in(state)}
        marked = marked or [c for rank in blocked for c in waiting.blocked_in(scene.states[rank])]
        abandoned = self._stop(culprits[0], findings, blocked, listen, grace)
        gone = {*self.deaths, *abandoned}
        outcomes = [outcome for task in self.tasks for outcome in task.outcomes.values()]
        remarks = [remark]
        if abandoned:
            remarks.append(f"{ranks_label(abandoned).capitalize()} did not stop in time.")
        if gone or any(o.broken or o.unfinished or (o.stopped and o.calls) for o in outcomes):
            cut = {rank: self.partial.get(rank, []) for rank in blocked}
            cut |= {rank: names for rank, names in self.partial.items() if names}
            remarks.append(recovery.recover(self.cluster, gone, cut))
        else:
            self.cluster.send(self.cluster.ranks, "resume")
            remarks.append("Your variables are kept.")
        if findings:
            findings[-1].message += "\n" + " ".join(filter(None, remarks))
        for task in [*culprits, *(other for other in self.tasks if other not in culprits)]:
            own = findings
            if task not in culprits:
                own = _bystander(task, culprits[0], findings, remarks)
            self._complete(task, own, scene, marked if task in culprits else [])
        self.deaths, self.partial = {}, {}
        self.survey.restart()

    def _stop(
        self,
        task: Task,
        findings: list[Finding],
        blocked: set[int],
        listen: Listener | None,
        grace: float | None,
    ) -> set[int]:
        """Stop every job. Returns the ranks that had to be killed for that."""
        self.cluster.send(self.cluster.ranks, "brace")
        began, sent = time.monotonic(), 0.0
        while {*self.cluster.engines} - {*self.partial} and time.monotonic() < began + 0.5:
            self._receive(0.05)
        freeing = GRACE if recovery.in_place(self.cluster) else 0.5
        while running := self._running(self.tasks):
            now = time.monotonic()
            if now > sent + 0.1:
                sent = now
                self.cluster.send(self.cluster.ranks, "stop")
            self._receive(0.05)
            waited = now - began
            # Even after a second interrupt, the ranks that can stop get a moment to.
            overdue = waited > (1.5 if self.interrupts else grace or float("inf"))
            if overdue or (running <= blocked and waited > freeing):
                running = self._running(self.tasks)
                self.cluster.kill(running)
                return running
            if listen and waited > 1:
                text = (
                    f"{ranks_label(running)} {{is}} in native code and will stop when it returns."
                )
                lines = [finding.message for finding in findings[:1]]
                hint = "Interrupt again to replace it now, without its variables."
                listen(task, [*lines, agree(text, list(running)).capitalize(), hint])
        return set()

    def _complete(self, task: Task, found: list[Finding], scene: Scene, marked: list[Call]) -> None:
        task.complete(found, self.cluster.settings.ignore)
        if found:
            result = task.result
            for rank in {*task.ranks} - {*task.outcomes}:
                result.calls += self.survey.last[rank].recent if rank in self.survey.last else []
            result.calls.sort(key=lambda call: call.rank)
            result._marked = marked
            result._endings = {rank: _ending(rank, scene) for rank in self.cluster.ranks}
        if task in self.tasks:
            self.tasks.remove(task)

    @contextlib.contextmanager
    def _counting_interrupts(self) -> Iterator[None]:
        """A KeyboardInterrupt raised at any point could lose a message or a recovery halfway."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def count(*_: object) -> None:
            self.interrupts += 1

        self.interrupts = 0
        previous = signal.signal(signal.SIGINT, count)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)


def _bystander(
    task: Task, culprit: Task, causes: list[Finding], remarks: list[str]
) -> list[Finding]:
    """The findings of a task that was under way or queued when another one failed."""
    outcomes = task.outcomes.values()
    if len(outcomes) == len(task.ranks) and not any(o.stopped or o.raised for o in outcomes):
        return []
    other = file_label(culprit.cell.file) or "another job"
    text = f"This cell did not run to its end: the ranks were stopped because of {other}."
    text += "" if causes else " " + " ".join(filter(None, remarks))
    return [*causes, Finding(Kind.ERROR, task.ranks, task.cell.file, 0, text)]


def _ending(rank: int, scene: Scene) -> str:
    if rank in scene.deaths:
        return "died"
    if rank in scene.raised:
        return "cut off" if scene.raised[rank].transport and scene.deaths else "raised"
    if rank in scene.running:
        return "stopped"
    return "finished" if rank in scene.sent_to else "not sent"
