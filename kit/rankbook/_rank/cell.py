"""Runs one cell on a rank, and gathers what it leaves behind."""

import ast
import contextlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from IPython.display import display

from rankbook._core.protocol import Cell, Outcome
from rankbook._core.records import Call
from rankbook._core.text import remember_cell
from rankbook._rank import stacks
from rankbook._rank.agent import Agent
from rankbook._rank.debug import caught, script, set_order
from rankbook._rank.observer import Observer
from rankbook._rank.recovery.suspects import Suspects

_VALUE = "__value_of_cell__"


def run(agent: Agent, outcome: Outcome, cell: Cell) -> None:
    watcher = agent.watcher
    namespace = {"__name__": "__main__", **agent.names} if cell.scratch else agent.namespace
    agent.modules.prepare()
    agent.console.reached.clear()
    agent.catches.first.clear()
    if cell.script:
        agent.frames.release()
    own = {type(f).__name__: o for f in agent.features if (o := f.observe(agent, cell))}
    suspects = Suspects(cell.code, namespace) if agent.stopper.aborting else None
    extra: list[Observer] = [*own.values(), *filter(None, [suspects, cell.script and agent.frames])]
    observers = agent.observers = agent.installed | own
    watcher.observers += extra
    try:
        with contextlib.ExitStack() as contexts:
            for observer in observers.values():
                contexts.enter_context(observer.around())
            _attempt(agent, outcome, cell, namespace)
    finally:
        agent.observers, watcher.prompt_release = {}, False
        watcher.observers = [observer for observer in watcher.observers if observer not in extra]
    if watcher.clock and watcher.clock.has_failed():
        # Nothing on the device can be read any more.
        outcome.calls, outcome.outputs = list(watcher.calls), agent.capture.take()
        return
    if (first := _read_device(agent, outcome)) and suspects:
        outcome.suspects = suspects.after(first, watcher.step)
    # Inline matplotlib figures are drawn on this event.
    agent.shell.events.trigger("post_execute")
    agent.modules.note()
    if agent.groups.spec["fork"] and not (cell.scratch or watcher.stopping.is_set()):
        set_order.remark(cell, watcher.calls, namespace)
    _gather(agent, outcome, observers)


def _attempt(agent: Agent, outcome: Outcome, cell: Cell, namespace: dict[str, Any]) -> None:
    remember_cell(cell.file, cell.code, cell.screen)
    try:
        with agent.interruptible(), _awaiting_peers(agent):
            if cell.script:
                script.execute(agent, cell)
            else:
                _execute(agent, cell, namespace)
    except BaseException as error:
        outcome.raised = agent.explain(error)
        frame = stacks.last_user_frame(error)
        for observer in agent.observers.values():
            observer.leaving(namespace | dict(frame.f_locals if frame else {}), outcome.raised)
        if full := outcome.raised.out_of_memory:
            agent.frames.mains.clear()
        if not cell.scratch:
            # Frames that filled the device would leave no room for the next cell.
            agent.frames.keep(cell.file, None if full else error, script=bool(cell.script))
    else:
        if cell.script:
            agent.frames.keep(cell.file, None, script=True)
        for observer in agent.observers.values():
            observer.leaving(namespace, None)
    outcome.lent = bool(agent.frames.failure.hidden)


def _execute(agent: Agent, cell: Cell, namespace: dict[str, Any]) -> None:
    """As IPython runs a cell, but with no history that would keep tensors alive."""
    shell = agent.shell
    if not cell.scratch:
        # %autoreload acts on this event.
        info = SimpleNamespace(raw_cell=cell.code, transformed_cell=cell.code, cell_id=None)
        shell.events.trigger("pre_run_cell", info)
    blank = next((i for i, line in enumerate(cell.code.split("\n")) if line.strip()), 0)
    tree = None
    with contextlib.suppress(SyntaxError):
        tree = stacks.parse(cell.code, cell.file)
    # Magics, shell escapes or a uniform indent. IPython drops leading blank lines.
    tree = tree or stacks.parse("\n" * blank + shell.transform_cell(cell.code), cell.file)
    agent.modules.update(cell.code, tree)
    last = tree.body[-1] if tree.body else None
    if isinstance(last, ast.Expr) and not shell.displayhook.semicolon_at_end_of_expression(
        cell.code
    ):
        # Evaluated apart, it would be a second frame, with a return and a call for a debugger.
        target = ast.copy_location(ast.Name(_VALUE, ast.Store()), last)
        tree.body[-1] = ast.copy_location(ast.Assign([target], last.value), last)
    exec(caught.compiled(cell.code, cell.file, tree), namespace)
    if (value := namespace.pop(_VALUE, None)) is not None:
        display(value)


@contextlib.contextmanager
def _awaiting_peers(agent: Agent) -> Iterator[None]:
    """At the end, wait for what the cell's calls returned without waiting for."""
    watcher, streams = agent.watcher, agent.streams
    try:
        yield
    except Exception:
        # Had the host not run ahead of a call that never ends, it would not have raised.
        if streams and not watcher.broken:
            streams.drain(watcher.waits)
        raise
    if watcher.failure:
        watcher.check_sound()
    if streams:
        streams.drain(watcher.waits)
    watcher.barriers.await_outsiders(agent.names["world_size"])


def _read_device(agent: Agent, outcome: Outcome) -> Call | None:
    """Collect what the device has finished. Returns the first awaited call that is lost."""
    if not (streams := agent.streams):
        return None
    watcher = agent.watcher
    if outcome.raised and (watcher.stopping.is_set() or watcher.broken):
        agent.stopper.note_losses()
    if not (lost := dict(streams.lost)):
        watcher.notice_ends(sys.maxsize)
    unfinished = {*lost, *(entry.call for entry in streams.unfinished())}
    streams.clock.finish_cell(unfinished, stuck=bool(outcome.raised and unfinished))
    for call in unfinished:
        call.end = None
    watcher.broken = watcher.broken or bool(lost)
    return next((call for call, entry in lost.items() if entry.awaited), None)


def _gather(agent: Agent, outcome: Outcome, observers: dict[str, Observer]) -> None:
    watcher, raised = agent.watcher, outcome.raised
    if not (watcher.broken or watcher.stopping.is_set()):
        watcher.on_host.date_ends()
    outcome.calls, outcome.earlier = list(watcher.calls), watcher.earlier
    outcome.dropped = watcher.seq - len(outcome.calls)
    outcome.unfinished = any(call.end is None for call in outcome.calls) or bool(
        raised and watcher.barriers.last
    )
    watcher.barriers.last = None
    # Reading a device's memory behind an unfinished call could wait for ever.
    readable = not (agent.streams and (watcher.broken or (raised and outcome.unfinished)))
    outcome.records = {name: each.record(raised, readable) for name, each in observers.items()}
    if agent.watching:
        agent.groups.sweep()
    outcome.outputs = agent.capture.take()
