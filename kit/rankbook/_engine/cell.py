"""Runs one cell on a rank, and gathers what it leaves behind."""

import ast
import contextlib
import linecache
from typing import TYPE_CHECKING, Any

from IPython.display import display

from rankbook._engine import internals, stacks
from rankbook._engine.memory import Sampler
from rankbook._engine.snapshots import snapshots
from rankbook._engine.tracker import Tracker
from rankbook._engine.watcher import Flight, Observer
from rankbook._protocol import Cell, Outcome

if TYPE_CHECKING:
    from rankbook._engine.agent import Agent

MAX_SHOWN_CALLS = 100


class _Camera(Observer):
    def __init__(self) -> None:
        self.left = MAX_SHOWN_CALLS

    def starting(self, flight: Flight) -> None:
        if self.left:
            self.left -= 1
            flight.notes["shown"] = True
            flight.call.before = snapshots(flight.inputs)

    def issued(self, flight: Flight) -> None:
        collective = flight.call.op not in ("send", "recv")
        if "shown" in flight.notes and flight.direct and collective and not flight.blocking:
            flight.call._in_flight = snapshots(flight.outputs)

    def ended(self, flight: Flight) -> None:
        if "shown" in flight.notes:
            flight.call.after = snapshots(flight.outputs)


def run(agent: "Agent", outcome: Outcome, cell: Cell) -> None:
    watcher = agent.watcher
    namespace = {"__name__": "__main__", **agent.names} if cell.scratch else agent.namespace
    tracker = Tracker(agent.device) if cell.memory and internals.supports("memory") else None
    sampler = agent.sampler = Sampler(agent.device, tracker)
    extra = [_Camera()] * cell.show + [sampler] * (cell.memory or "leak" not in agent.ignore)
    watcher.observers += extra
    watcher.prompt_release = tracker is not None
    try:
        with tracker.tracking() if tracker else contextlib.nullcontext():
            if tracker:
                sampler.take()
            try:
                with agent.interruptible():
                    _execute(agent.shell, cell, namespace)
                    agent.await_peers()
            except BaseException as error:
                outcome.raised = agent.explain(error)
                # Measured here, while the frames that hold the memory are still alive.
                if outcome.raised.out_of_memory:
                    if tracker is None:
                        tracker = Tracker(agent.device)
                        tracker.find_live()
                    frame = stacks.last_user_frame(error)
                    outcome.largest = tracker.largest(namespace | (frame.f_locals if frame else {}))
                    outcome.memory = _last_sample(sampler)
            if not outcome.memory and (tracker or sampler.samples):
                outcome.memory = _last_sample(sampler)
                outcome.largest = tracker.largest(namespace) if tracker else []
    finally:
        agent.sampler, watcher.prompt_release = None, False
        watcher.observers = [observer for observer in watcher.observers if observer not in extra]
    outcome.exact = sampler.exact
    if len(outcome.memory) > 4:
        outcome.capacity = sampler.free()
    # Inline matplotlib figures are drawn on this event.
    agent.shell.events.trigger("post_execute")
    agent.gather(outcome)


def _last_sample(sampler: Sampler) -> list[Any]:
    sampler.take()
    return sampler.samples


def _execute(shell: Any, cell: Cell, namespace: dict[str, Any]) -> None:
    """As IPython runs a cell, but with no history that would keep tensors alive."""
    lines = cell.code.splitlines(keepends=True)
    # With no modification time, linecache keeps the entry although there is no such file.
    linecache.cache[cell.file] = len(cell.code), None, lines, cell.file
    blank = next((i for i, line in enumerate(lines) if line.strip()), 0)
    try:
        tree = ast.parse(cell.code, cell.file)
    except SyntaxError:
        # Magics, shell escapes or a uniform indent. IPython drops leading blank lines.
        tree = ast.parse("\n" * blank + shell.transform_cell(cell.code), cell.file)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr) or shell.displayhook.semicolon_at_end_of_expression(cell.code):
        exec(compile(tree, cell.file, "exec", dont_inherit=True), namespace)
        return
    tree.body.pop()
    statements = compile(tree, cell.file, "exec", dont_inherit=True)
    expression = compile(ast.Expression(last.value), cell.file, "eval", dont_inherit=True)
    exec(statements, namespace)
    if (value := eval(expression, namespace)) is not None:
        display(value)
