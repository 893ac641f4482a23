"""Reads the file that `rankbook record` keeps for a rank, also while it is being written."""

import codecs
import json
import re
import signal
import time
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from rankbook._core.protocol import Frame, is_users
from rankbook._core.records import Call, MemorySample
from rankbook._core.totals import Site, Total
from rankbook._features.recording import format as stored
from rankbook._features.recording.format import Json, Status, each, optional, typed
from rankbook._features.recording.read.trace import Last, Rows, Trace, UnreadableError

# Sixteen times what this release writes.
MAX_BYTES = 64 << 20
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}) in (.*)$', re.MULTILINE)
# As faulthandler names them.
_SIGNALS = {
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
    "Segmentation fault": signal.SIGSEGV,
}
# A living rank writes four times a second.
_SILENCE = 10.0
_LASTING = {"step", "left", "raised", "child", "exit", "exit_unknown"}
_NAME = re.compile(r"rank-\d+.*\.jsonl")
_WORDS = ("machine", "host", "job", "restart", "run", "script", "device")


def read_header(path: Path) -> Json | None:
    """None for a file of another kind."""
    with path.open("rb") as file:
        line = file.readline(1 << 16)
    if stored.MARK.encode() not in line[:40]:
        if _NAME.match(path.name):
            check_text(line)
            if f'{{"{stored.MARK}'.encode().startswith(line):
                raise UnreadableError("it is cut short in its first line")
        return None
    try:
        header: Json = json.loads(line)
        number = typed(int, header[stored.MARK])
        if number == stored.FORMAT:
            each(str, (header[key] for key in _WORDS))
            each(int, (header[key] for key in ("rank", "world_size", "pid", "parent")))
            header["began"], header["born"] = float(header["began"]), float(header["born"])
            if not 0 <= header["rank"] < header["world_size"] <= stored.MAX_RANKS:
                raise ValueError(header["rank"])
    except stored.MALFORMED:
        damage = "its first line is damaged"
        whole = line.endswith(b"\n")
        raise UnreadableError(damage if whole else "it is cut short in its first line") from None
    if number != stored.FORMAT:
        raise UnreadableError(
            f"it has format {number}, and this rankbook reads format {stored.FORMAT}; upgrade it"
        )
    return header


def check_text(start: bytes) -> None:
    try:
        if "\0" not in codecs.getincrementaldecoder("utf-8")().decode(start):
            return
    except UnicodeDecodeError:
        pass
    raise UnreadableError("it is not UTF-8 text. If it is compressed, unpack it first")


def read_journal(path: Path, header: Json) -> Trace:
    # Asked first, so that a rank that ends meanwhile is not taken to have vanished.
    alive = _is_alive(header)
    if path.stat().st_size > MAX_BYTES:
        raise UnreadableError(f"it is larger than {MAX_BYTES >> 20} MiB, which no recording is")
    if alive is False and header.get("tail"):
        _await_last_calls(path)
    lines, words, torn = _split(path.read_bytes())
    try:
        trace = _assemble(header, lines)
    except stored.MALFORMED as error:
        raise UnreadableError(f"it is damaged ({type(error).__name__}: {error})") from None
    last, keys = trace.last, set().union(*lines)
    exited, sealed = last.exit is not None, "gone" in keys
    last.alive, last.silent = alive, bool(alive) and time.time() - last.time > _SILENCE
    last.cut = torn and not (alive or exited or last.abandoned)
    last.vanished = alive is False and not last.cut and (sealed or not header.get("tail"))
    last.lacks_calls = not (exited or (sealed and "overflow" not in keys) or alive)
    last.lacks_calls |= last.abandoned
    if words and not last.exit:
        _add_crash_log(last, words)
    if _was_ended(last):
        _restore_wait(last, lines)
    return trace


def _was_ended(last: Last) -> bool:
    """Whether its end came from outside, or through a peer's."""
    if last.raised:
        return last.raised.transport or last.raised.kind == "KeyboardInterrupt"
    return last.exit == -signal.SIGTERM or (last.exit is None and not last.alive)


def _restore_wait(last: Last, lines: list[Json]) -> None:
    """A signal wakes a waiting rank, whose last lines then no longer say that it stood still."""
    state: Json = {}
    wait: tuple[Json, Json] | None = None
    # What was appended after the rank's death may repeat calls that are on record already.
    ended = {row[0] for line in lines for row in line.get("calls", ()) if row[4] == Status.ENDED}
    newest = max((row[0] for line in lines for row in line.get("calls", ())), default=0)
    for line in lines:
        state = line.get("state", state)
        late = [row for row in [line.get("last_call")] if row and row[0] not in ended]
        late = [row for row in late if row[0] > newest or row[4] == Status.ENDED]
        if any(row[4] != Status.FAILED for row in [*line.get("calls", ()), *late]):
            wait = None
        if "time" not in line or "raised" in state:
            continue
        last.left_in_order |= bool(state.get("left"))
        longest = not wait or line["still"] >= wait[1]["still"]
        if longest and state.keys() & {"waits", "maybe", "parked"}:
            wait = state, line
    if not wait:
        return
    seen = _last(*wait)
    # A call stays open, but a rank that only may have waited could have gone on to other work.
    if seen.still > last.still and (seen.waits or last.time - seen.time < _SILENCE):
        last.waits, last.maybe, last.behind = seen.waits, seen.maybe, seen.behind
        last.still, last.parked, last.may_wake = seen.still, seen.parked, seen.may_wake
        last.stack, last.threads = last.stack or seen.stack, seen.threads


def _await_last_calls(path: Path) -> None:
    """They are appended a moment after the rank's death."""
    for _ in range(50):
        ending = path.read_bytes()
        if b'"gone":' in ending or b'"exit":' in ending or time.time() - path.stat().st_mtime > 2:
            return
        time.sleep(0.02)


def _is_alive(header: Json) -> bool | None:
    if header["machine"] != stored.machine():
        return None
    try:
        process = psutil.Process(header["pid"])
        same = abs(process.create_time() - header["born"]) < 5
        return bool(same and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, OverflowError, ValueError):
        return None


def _split(data: bytes) -> tuple[list[Json], str, bool]:
    """The whole lines, what faulthandler wrote as the process died, and if the last is torn."""
    lines, words, torn, cut = [], [], False, False
    for line in filter(bytes.strip, data.splitlines()[1:]):
        cut = False
        if not line.startswith(b"{"):
            words.append(line)
            continue
        try:
            lines.append(json.loads(line))
        except (ValueError, RecursionError):
            torn = cut = True
            words.append(line[-100:])
            continue
        if torn and "time" in lines[-1]:
            raise UnreadableError("a line in its middle is damaged")
    if not any("time" in line for line in lines):
        raise UnreadableError("it is cut short before its first record")
    return lines, b"\n".join(words).decode(errors="replace").strip(), cut


def _add_crash_log(last: Last, words: str) -> None:
    before, _, _ = words.partition("Fatal Python error")
    if "(most recent call first)" in before:
        number = signal.SIGTERM
        # The main thread's stack is the last, unless a second signal has cut them short.
        words = before.rpartition("(most recent call first)")[2]
        words *= "Stack (most" in before or " in <module>" in words
    elif fatal := re.search(r"Fatal Python error: (.*)", words):
        number = next((n for name, n in _SIGNALS.items() if name in fatal[1]), signal.SIGABRT)
        # A backend's own thread has no stack. The main thread's is the last.
        own = words.partition("Current thread")[2].partition("\n\n")[0]
        words = own if _FRAME.search(own) else words.rpartition("Thread 0x")[2]
    else:
        return
    if last.exit == 0:
        last.late_signal = number
    else:
        last.exit = -number
    last.stack = [
        Frame(file, int(line), function, True)
        for file, line, function in reversed(_FRAME.findall(words))
        if is_program(file)
    ] or last.stack


def is_program(file: str) -> bool:
    """Whether a file is the user's, on a machine whose Python may lie elsewhere than here."""
    return is_users(file) and not re.search(
        r"/lib/python3[\d.t]*/|/rankbook/_|/bin/rankbook$", file
    )


def _assemble(header: Json, lines: list[Json]) -> Trace:
    rank, began = header["rank"], header["began"]
    templates: dict[int, Call] = {}
    samples: list[Any] = []
    state: Json = {}
    merged: Json = {}
    for line in lines:
        templates |= {
            int(n): stored.load_template(d, rank) for n, d in line.get("forms", {}).items()
        }
        samples = ([] if line.get("memory_anew") else samples) + line.get("memory", [])
        state = line.get("state", state)
        merged |= line
    written = [*chain(*(line.get("calls", ()) for line in lines))]
    unwritten = _unwritten(written, [line["last_call"] for line in lines if "last_call" in line])
    if any(row[4] != Status.FAILED for row in unwritten):
        # The rank has moved on from where it was last seen.
        state = {key: state[key] for key in state.keys() & _LASTING}
        newest = began + max(row[5] + row[7] for row in unwritten) / 1e6
        merged |= {"still": 0, "time": max(merged["time"], newest)}
    rows = _rows(written + unwritten, [*templates], began)
    trace = Trace(rank, header["world_size"], [*templates.values()], rows, _last(state, merged))
    trace.device, trace.host = header["device"], header["host"]
    trace.memory = [_sample(row, began) for row in samples]
    for file, number, text in chain(*(line.get("source", ()) for line in lines)):
        trace.source[typed(str, file), typed(int, number)] = typed(str, text)
    if earlier := merged.get("earlier"):
        trace.dropped, trace.all_counts = typed(int, earlier["calls"]), bool(earlier["all_counts"])
        trace.earlier = dict(map(_total, earlier["sites"]))
        trace.earlier_counts = {
            channel: typed(int, count)
            for data, count in earlier["counts"]
            # A receive from any source moves to its sender's channel.
            if (channel := stored.load_channel(data)).src is not None or channel.dst is None
        }
    return trace


def _unwritten(written: list[Any], appended: list[Any]) -> list[Any]:
    """Of the rows that were appended after a rank's death, in any order, those that are news."""
    status = {row[0]: row[4] for row in written} if appended else {}
    news = (row for row in appended if row[4] > status.get(row[0], -1))
    return sorted(news, key=lambda row: row[4])


def _rows(given: list[Any], templates: list[int], began: float) -> Rows:
    table = np.array(given, np.int64).reshape(len(given), 8)[::-1]
    # A later row for a call replaces the earlier.
    table = table[np.unique(table[:, 0], return_index=True)[1]]
    seq, template, number, step, status, start, blocks, span = table[
        table[:, 4] != Status.REFUSED
    ].T
    order = np.argsort(templates)
    index = order[np.searchsorted(templates, template, sorter=order)]
    if (np.array(templates)[index] != template).any() or (number < 0).any():
        raise ValueError("a call has no template or no number")
    times = began + start / 1e6
    return Rows(
        *(seq.copy(), index.astype(np.int32), number.copy(), step.copy(), status.astype(np.int8)),
        times,
        np.where(blocks < 0, np.inf, times + blocks / 1e6),
        np.where(status == Status.ENDED, times + span / 1e6, np.nan),
    )


def _last(state: Json, merged: Json) -> Last:
    last = Last(float(merged["time"]), float(merged["still"]), typed(int, state.get("step", 0)))
    last.waits, last.maybe, last.behind = (
        each(int, state.get(key, ())) for key in ("waits", "maybe", "behind")
    )
    last.stack, last.threads = (_frames(state.get(key, ())) for key in ("stack", "threads"))
    last.parked = stored.load_frames([state["parked"]])[0] if "parked" in state else None
    last.may_wake, last.left = bool(state.get("may_wake")), bool(state.get("left"))
    last.exit = optional(int, state.get("exit"))
    last.exit_unknown = bool(state.get("exit_unknown"))
    if "raised" in state:
        last.raised = stored.load_raised(state["raised"])
        last.raised.step = last.step
        last.raised.frames = _frames(last.raised.frames)
    last.child, last.abandoned = typed(str, state.get("child", "")), "abandoned" in merged
    return last


def _frames(data: Any) -> list[Frame]:
    return [frame for frame in stored.load_frames(data) if not frame.file.endswith("/bin/rankbook")]


def _sample(row: list[Any], began: float) -> MemorySample:
    time, allocated, peak, reserved, most, seq, visit, loops = map(int, row[:8])
    op, file, line = typed(str, row[8]), typed(str, row[9]), int(row[10])
    sizes = allocated, peak, reserved, most
    return MemorySample(began + time / 1e6, *sizes, None, seq, visit, bool(loops), op, file, line)


def _total(data: Json) -> tuple[Site, Total]:
    op, mesh_dim, module, model, phase, file, line, members = data["site"]
    site = Site(
        *(typed(str, op), optional(str, mesh_dim), optional(str, module), typed(str, model)),
        *(optional(str, phase), typed(str, file), typed(int, line), stored.load_members(members)),
    )
    calls, nbytes, seconds = data["sums"]
    rows = Counter({int(rank): int(count) for rank, count in data["rows"]})
    return site, Total(int(calls), int(nbytes), float(seconds), rows)
