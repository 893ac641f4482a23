"""Answers, from another thread, where a rank is and whether it can go on by itself."""

import itertools
import linecache
import threading
from collections.abc import Iterator
from types import FrameType

from rankbook._core.protocol import Frame, State
from rankbook._core.records import MESH, Call, Channel, SequenceNumber, along_dimension
from rankbook._rank import stacks
from rankbook._rank.compat import dispatcher, tensors
from rankbook._rank.watch import threads
from rankbook._rank.watch.pending_call import PendingCall
from rankbook._rank.watch.recorder import Recorder
from rankbook._rank.watch.streams import StreamEntry, Streams
from rankbook._rank.watch.watcher import Watcher

# With one of these innermost, a thread whose clock stands still is waiting for a collective.
_WAITS_NATIVELY = {"autograd", "DDP", "FSDP", "DTensor", "functional", "c10d", "distributed", "kit"}
_COMMUNICATES = {"user", "c10d", "checkpoint"}


def locate(
    state: State, frames: dict[int, FrameType], watcher: Recorder, streams: Streams | None
) -> list[Call]:
    """Fill in the state of the rank's threads. Returns the calls ahead of its device."""
    running, waiting = state.job is not None, dict(watcher.waiting)
    in_calls = [pending.call for pending in waiting.values() if pending]
    wanted = [*in_calls, *filter(None, [watcher.held])]
    blockers, behind = streams.position(wanted) if streams else ([], [])
    progress: list[object] = [watcher.progress, [call.seq for call in blockers]]
    unfinished = [f.call for f in watcher.all_pending() if f.transport_work and not f.call.end]
    participants = dict(_participants(frames, running))
    for thread, frame in participants.items():
        main = thread is threading.main_thread()
        place = _note_place(state, frame, main)
        pending = waiting.get(thread.ident or 0)
        held = watcher.held if watcher.held and _is_in(frame, Watcher.hold) else None
        call = pending.call if pending else held
        if call in behind or call in blockers or (main and streams and streams.draining):
            state.maybe = blockers
        elif pending:
            state.waits.append(pending.call)
            state.maybe = blockers
        elif thread.ident in waiting:
            state.active = True
        elif held:
            state.held = held
        elif _is_joining(frame, frames):
            continue
        elif threads.is_parked(thread, frame) and not threads.may_release(
            frame, frames, participants
        ):
            # A callback may release it when a call ends.
            state.maybe = state.maybe or blockers or unfinished
            progress.append((id(frame), frame.f_lasti, threads.cpu_time(thread)))
            state.parked = place if main else state.parked
        elif blockers:
            # The thread blocks wherever it next needs a result, and may spin while it does.
            state.maybe = blockers
            state.may_wake = state.may_wake or _may_wake(frame)
            progress.append((id(frame), frame.f_lasti))
        elif unfinished and stacks.owner(frame.f_code.co_filename) in _WAITS_NATIVELY:
            state.maybe = unfinished
            progress.append((id(frame), frame.f_lasti, threads.cpu_time(thread)))
        else:
            state.active = True
    if running and not (state.waits or state.maybe or state.held or state.parked):
        state.active = True
    state.progress = tuple(progress)
    return behind


def _note_place(state: State, frame: FrameType, main: bool) -> Frame | None:
    """Returns the thread's innermost line of the user's."""
    stack = stacks.describe(frame)
    own = [place for place in stack if place.user][-1:]
    if main:
        state.stack = stack
    else:
        state.threads += own
    return next(iter(own), None)


def _may_wake(frame: FrameType) -> bool:
    """Whether a thread that stands still is asleep or in a library, and so reads no tensor."""
    file = frame.f_code.co_filename
    if stacks.owner(file) == "user":
        return "sleep" in linecache.getline(file, frame.f_lineno)
    return stacks.owner(file) == "library" and not frame.f_globals["__name__"].startswith("torch")


def _participants(
    frames: dict[int, FrameType], running: bool
) -> Iterator[tuple[threading.Thread, FrameType]]:
    for thread in threading.enumerate():
        if frame := frames.get(thread.ident or 0):
            main = thread is threading.main_thread()
            if running if main else _may_communicate(thread, frame):
                yield thread, frame


def _may_communicate(thread: threading.Thread, frame: FrameType) -> bool:
    """torch.compile, a DataLoader and tqdm leave idle threads behind, which must not count."""
    return isinstance(thread, threading.Timer) or any(
        stacks.owner(outer.f_code.co_filename) in _COMMUNICATES for outer in stacks.walk(frame)
    )


def _is_in(frame: FrameType, function: object) -> bool:
    code = getattr(function, "__code__", None)
    return any(outer.f_code is code for outer in stacks.walk(frame))


def _is_joining(frame: FrameType, frames: dict[int, FrameType]) -> bool:
    """Waiting without a timeout for a thread, which is checked separately if it matters."""
    for outer in itertools.islice(stacks.walk(frame), 2):
        if outer.f_code is threading.Thread.join.__code__:
            joined, timeout = outer.f_locals["self"], outer.f_locals["timeout"]
            other = frames.get(joined.ident)
            return timeout is None and other is not None and _may_communicate(joined, other)
    return False


def look_up(
    state: State,
    watcher: Watcher,
    behind: list[Call],
    channels: set[Channel],
    sequences: set[SequenceNumber],
) -> None:
    """Fill in how far the rank has come on `channels`, and the calls it made with `sequences`."""
    state.counts = {channel: watcher.counts.get(channel, 0) for channel in channels}
    for channel, number in (
        call._sequence for call in behind if call._sequence.channel in channels
    ):
        state.counts[channel] = min(state.counts[channel], number)
    state.ahead = {call._sequence for call in behind} & sequences
    state.counts_at_start = {c: watcher.counts_at_start.get(c, 0) for c in channels}
    calls = list(watcher.calls)
    state.recent, state.step = calls[-12:], watcher.step
    state.failed = (*watcher.failed.copy().values(), *_failed_on_device(state, watcher))
    if reached := sequences - state.ahead:
        calls[:0] = [pending.call for pending in watcher.all_pending()]
        state.found = _find(reached, calls, watcher, behind)
    if channels and watcher.threaded:
        alive = {thread.name for thread in threading.enumerate()}
        last = {(c._sequence.channel, c.thread): c for c in calls if c.thread in alive}
        for (channel, _), call in last.items():
            if channel in channels:
                state.sharing.setdefault(channel, []).append(call)


def _failed_on_device(state: State, watcher: Watcher) -> list[tuple[Call, str]]:
    """The backend tells this only of a whole group, since a blocking call has no work."""
    queued = [call for call in state.waits + state.maybe if call._queued]
    lost = {
        known.group.name
        for known in (list(watcher.groups.known.values()) if queued else ())
        if any(call.group == known.group.name for call in queued)
        if any(map(dispatcher.has_network_error, known.backends))
    }
    text = "The backend has reported a network error in its group."
    return [(call, text) for call in queued if call.group in lost]


def _find(
    sequences: set[SequenceNumber], calls: list[Call], watcher: Watcher, behind: list[Call]
) -> dict[SequenceNumber, Call]:
    """From the newest call back, and no further than it must: the program waits for the GIL."""
    found: dict[SequenceNumber, Call] = {}
    own = {
        sequence
        for sequence in sequences
        if sequence.number < watcher.counts.get(sequence.channel, 0)
    }
    across = {sequence for sequence in sequences if sequence.channel.group.startswith(MESH)}
    for call in reversed(calls):
        if not (own or across):
            break
        if own and call._sequence in own:
            own.remove(call._sequence)
            found[call._sequence] = call
        if across and call.mesh_dim and call not in behind:
            start = watcher.counts_at_start.get(call._sequence.channel, 0)
            if sequence := along_dimension(call, start):
                if sequence in across:
                    found[sequence] = call
                across = {
                    s for s in across if s.channel != sequence.channel or s.number < sequence.number
                }
    return found


def partial_names(
    watcher: Watcher, queued: list[StreamEntry], namespace: dict[str, object]
) -> list[str]:
    """The variables that unfinished calls may have half written."""
    pending_calls: list[PendingCall] = [
        *watcher.all_pending(),
        *filter(None, list(watcher.waiting.values())),
    ]
    pending_calls = [
        pending for pending in pending_calls if not (pending.call.end or pending.call._queued)
    ]
    with stacks.main_thread() as main:
        # Chance decides which of the calls that disagree is held back, so that one counts too.
        holding = (each for each in stacks.walk(main) if each.f_code is Watcher.hold.__code__)
        pending_calls += [frame.f_locals["pending"] for frame in holding]
        calls = [pending.call for pending in pending_calls] + [entry.call for entry in queued]
        for frame in stacks.user_frames(main) if calls else ():
            namespace = dict(frame.f_locals) | namespace
    names = ["the gradients"] * any(call._via.backward for call in calls)
    with tensors.plain_functions():
        storage = tensors.storage_address
        written = {storage(tensor) for pending in pending_calls for tensor in pending.outputs}
        written = written.union(*(entry.written for entry in queued)) - {0}
        for name, value in list(namespace.items()) if written else ():
            parts = value.values() if isinstance(value, dict) else value
            items = list(parts)[:256] if isinstance(value, dict | list | tuple) else [value]  # type: ignore[call-overload]
            if not name.startswith("_") and any(storage(item) in written for item in items):
                names.append(f"`{name}`")
    return names[:8]
