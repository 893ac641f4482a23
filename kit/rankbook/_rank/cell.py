"""Runs one cell on a rank, and gathers what it leaves behind."""

import ast
import contextlib
import linecache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.display import display

from rankbook._core.protocol import Cell, Outcome
from rankbook._features.memory.on_rank.sampler import Sampler
from rankbook._features.memory.on_rank.tracker import Tracker
from rankbook._features.show.on_rank.calls import Snapshotter
from rankbook._rank import compat, stacks
from rankbook._rank.debug import script
from rankbook._rank.recovery.suspects import Suspects

if TYPE_CHECKING:
    from rankbook._rank.agent import Agent


def run(agent: "Agent", outcome: Outcome, cell: Cell) -> None:
    watcher = agent.watcher
    namespace = {"__name__": "__main__", **agent.names} if cell.scratch else agent.namespace
    agent.modules.refresh(Path(cell.file).parent if cell.script else None)
    if cell.script:
        agent.frames.release()
    tracker = Tracker(agent.device) if cell.memory and compat.supports("memory") else None
    sampler = agent.sampler = Sampler(agent.device, tracker)
    # Following buffers keeps them alive for longer, which memory curves would show.
    snapshotter = Snapshotter(not cell.memory, agent.clock)
    suspects = Suspects(cell.code, namespace) if agent.aborts else None
    wanted = (
        (snapshotter, cell.show),
        (sampler, cell.memory or "leak" not in agent.ignore),
        (agent.frames, cell.script),
        (suspects, True),
    )
    extra = [observer for observer, is_wanted in wanted if observer and is_wanted]
    watcher.observers += extra
    watcher.prompt_release = tracker is not None
    try:
        with tracker.tracking() if tracker else contextlib.nullcontext():
            if tracker:
                sampler.take()
            _attempt(agent, outcome, cell, namespace, sampler)
    finally:
        agent.sampler, watcher.prompt_release = None, False
        watcher.observers = [observer for observer in watcher.observers if observer not in extra]
    snapshotter.finish()
    if (first := agent.read_device(outcome)) and suspects:
        outcome.suspects = suspects.after(first, watcher.step)
    # Inline matplotlib figures are drawn on this event.
    agent.shell.events.trigger("post_execute")
    agent.modules.note()
    agent.gather(outcome)


def _attempt(
    agent: "Agent", outcome: Outcome, cell: Cell, namespace: dict[str, Any], sampler: Sampler
) -> None:
    lines = cell.code.splitlines(keepends=True)
    # With no modification time, linecache keeps the entry although there is no such file.
    linecache.cache[cell.file] = len(cell.code), None, lines, cell.file
    try:
        with agent.interruptible(), agent.awaiting_peers():
            if cell.script:
                script.execute(cell, agent.names, namespace, agent.frames.note_main)
            else:
                _execute(agent.shell, cell, namespace)
    except BaseException as error:
        outcome.raised = agent.explain(error)
        full = outcome.raised.out_of_memory
        frame = stacks.last_user_frame(error)
        # Measured here, while the frames that hold the memory are still alive.
        _measure(outcome, sampler, namespace | dict(frame.f_locals if frame else {}), full)
        if full:
            agent.frames.mains.clear()
        if not cell.scratch:
            # Frames that filled the device would leave no room for the next cell.
            agent.frames.keep(None if full else error, script=bool(cell.script))
    else:
        if cell.script:
            agent.frames.keep(None, script=True)
        _measure(outcome, sampler, namespace, False)
    outcome.lent = bool(agent.frames.lent)


def _measure(outcome: Outcome, sampler: Sampler, names: dict[str, Any], full: bool) -> None:
    tracker = sampler.tracker
    if tracker or sampler.samples or full:
        sampler.take()
    if full and tracker is None:
        tracker = Tracker(sampler.device)
        tracker.find_live()
    outcome.memory, outcome.exact = sampler.samples, sampler.exact
    outcome.largest = tracker.largest(names) if tracker else []
    # Too few samples show no growth, and asking costs more than a small cell does.
    outcome.capacity = sampler.free() if len(sampler.samples) > 4 else None


def _execute(shell: Any, cell: Cell, namespace: dict[str, Any]) -> None:
    """As IPython runs a cell, but with no history that would keep tensors alive."""
    blank = next((i for i, line in enumerate(cell.code.split("\n")) if line.strip()), 0)
    tree = None
    with contextlib.suppress(SyntaxError):
        tree = ast.parse(cell.code, cell.file)
    # Magics, shell escapes or a uniform indent. IPython drops leading blank lines.
    tree = tree or ast.parse("\n" * blank + shell.transform_cell(cell.code), cell.file)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr) or shell.displayhook.semicolon_at_end_of_expression(
        cell.code
    ):
        exec(compile(tree, cell.file, "exec", dont_inherit=True), namespace)
        return
    tree.body.pop()
    statements = compile(tree, cell.file, "exec", dont_inherit=True)
    expression = compile(ast.Expression(last.value), cell.file, "eval", dont_inherit=True)
    exec(statements, namespace)
    if (value := eval(expression, namespace)) is not None:
        display(value)
