"""A rank's file. Lines are appended, and a new file takes its place before it grows large.

A kill can therefore cut off the last line, but nothing else.
"""

import contextlib
import json
import linecache
import math
import os
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rankbook._core import totals
from rankbook._core.records import Call, Channel, MemorySample
from rankbook._features.recording import folder
from rankbook._features.recording.format import Json, Status, dump_members, dump_template
from rankbook._features.recording.on_rank.recorder import LogEntry
from rankbook._rank.watch.templates import CallTemplate

KEPT_CALLS = 2000
MAX_BYTES = 4 << 20
# A file that has this many lines is rewritten too.
_LINES = 500
_ATTEMPTS = 5
_SITES = _CHANNELS = 2000
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Journal:
    def __init__(self, began: float) -> None:
        self.began = began
        self.path: Path | None = None
        # It keeps its number from file to file, since faulthandler holds on to that.
        self.descriptor = os.open(os.devnull, os.O_WRONLY)
        self.header: Json = {}
        self.lost = False
        self.kept: deque[LogEntry] = deque()
        self.open: list[LogEntry] = []
        # Over the calls that are no longer kept.
        self.earlier: totals.Totals = {}
        self.dropped = 0
        self.counts: dict[Channel, int] = {}
        self.all_counts = True
        self._forget_file()

    def _forget_file(self) -> None:
        self.size = self.lines = self.rows = 0
        self.templates: set[int] = set()
        self.places: set[tuple[str, int]] = set()
        self.samples: tuple[list[MemorySample], int] = [], 0
        self.state: Json | None = None

    def write(
        self,
        path: Path,
        header: Json,
        fresh: list[LogEntry],
        samples: list[MemorySample],
        state: Json,
        always: Json,
    ) -> None:
        self.kept += fresh
        changed = [entry for entry in self.open if _status(entry)] + fresh
        self.open = [entry for entry in self.open + fresh if not _status(entry)][-KEPT_CALLS:]
        # Whoever has just deleted the folder gets one round to finish, or to create it again.
        was_lost, self.lost = self.lost, not self._is_in_place()
        anew = self.lost and (was_lost or "exit" in state)
        if header == self.header and self.rows + len(changed) <= 2 * KEPT_CALLS and not anew:
            data = self._line(changed, samples, state, always)
            if self.size + len(data) <= MAX_BYTES and self.lines < _LINES:
                try:
                    self._append(self.descriptor, data)
                    return
                except OSError:
                    # NFS takes no more of a file that another machine has deleted.
                    if self._is_in_place():
                        raise
        self.header, keep = header, KEPT_CALLS
        while True:
            self._drop(keep)
            self._forget_file()
            old = [entry for entry in self.open[-keep:] if entry.call.seq < self.kept[0].call.seq]
            line = self._line([*old, *self.kept], samples, state, always | self._sums(keep))
            if len(line) <= MAX_BYTES // 2 or keep == 1:
                break
            keep //= 2
        data = f"{_encode(header)}\n".encode() + line
        # Another rank may delete the folder at any moment of this.
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(FileNotFoundError):
                self._replace(path, data)
                return
        self._replace(path, data)

    def _is_in_place(self) -> bool:
        """Whether the file is still where it was put, and nobody has emptied it."""
        with contextlib.suppress(OSError):
            found = self.path and self.path.stat()
            same = found and os.path.samestat(found, os.fstat(self.descriptor))
            return bool(found and same and found.st_size >= self.size)
        return False

    def _append(self, descriptor: int, data: bytes) -> None:
        rest = data
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        self.size, self.lines = self.size + len(data), self.lines + 1

    def _replace(self, path: Path, data: bytes) -> None:
        draft = path.with_name(f".{path.name}.new")
        descriptor, self.size = folder.create(draft), 0
        try:
            self._append(descriptor, data)
            draft.replace(path)
            os.dup2(descriptor, self.descriptor, inheritable=False)
        finally:
            os.close(descriptor)
            draft.unlink(missing_ok=True)
        if self.path and self.path != path:
            self.path.unlink(missing_ok=True)
        self.path, self.lost = path, False

    def remark(self, line: Json) -> None:
        """From outside the usual round, if that can be done. Any line before may be torn."""
        data = f"\n{_encode(line)}\n".encode()
        with contextlib.suppress(OSError):
            if self.path:
                with self.path.open("r+b", buffering=0) as file:
                    file.seek(0, os.SEEK_END)
                    with contextlib.suppress(OSError):
                        if file.write(data) == len(data):
                            return
                    # On a full disk, it takes the place of the file's last bytes.
                    file.seek(-len(data), os.SEEK_END)
                    file.write(data)

    def _drop(self, keep: int) -> None:
        sums: dict[CallTemplate, list[Any]] = {}
        for _ in range(len(self.kept) - keep):
            entry = self.kept.popleft()
            if entry.status is not Status.REFUSED:
                call = entry.call
                own = sums.get(entry.template) or sums.setdefault(entry.template, [0, 0.0, 0])
                own[0] += 1
                own[1] += (call.end or call.start) - call.start
                own[2] = call._sequence.number + 1
        for template, (calls, seconds, count) in sums.items():
            self.dropped += calls
            self._add(template.call, calls, seconds)
            channel = template.call._sequence.channel
            self.counts[channel] = max(self.counts.pop(channel, 0), count)
        for channel in list(self.counts)[:-_CHANNELS]:
            del self.counts[channel]
            self.all_counts = False

    def _add(self, call: Call, calls: int, seconds: float) -> None:
        if len(self.earlier) >= _SITES and totals.site_of(call) not in self.earlier:
            call = Call(0, 0, call.op, "", (0,), nbytes=call.nbytes)
        totals.add_alike(self.earlier, call, calls, seconds)

    def _sums(self, keep: int) -> Json:
        """A file that must keep few calls has no room for the rows of an all_to_all either."""
        sites = [
            {
                "site": [*site[:-1], dump_members(site.members)],
                "sums": [total.calls, total.nbytes, round(total.seconds, 6)],
                "rows": list(total.rows.items()) if keep > 100 else [],
            }
            for site, total in self.earlier.items()
        ]
        counts = list(self.counts.items())
        return {
            "earlier": {"calls": self.dropped, "sites": sites, "counts": counts}
            | {"all_counts": self.all_counts}
        }

    def _line(
        self, entries: list[LogEntry], samples: list[MemorySample], state: Json, always: Json
    ) -> bytes:
        templates, rows, began = {}, [], self.began
        for entry in entries:
            status, template, call = _status(entry), entry.template, entry.call
            if template.number not in self.templates:
                self.templates.add(template.number)
                templates[template.number] = template.call
            start, blocks = call.start, call._blocks_from or call.start
            rows.append(
                (
                    *(call.seq, template.number, call._sequence.number, call._step, int(status)),
                    round((start - began) * 1e6),
                    -1 if blocks == math.inf else round((blocks - start) * 1e6),
                    round(((call.end or start) - start) * 1e6),
                )
            )
        self.rows += len(rows)
        line: Json = {
            "forms": {number: dump_template(call) for number, call in templates.items()},
            "calls": rows,
        }
        line |= self._memory(samples)
        if state != self.state:
            line["state"] = self.state = state
        places = [(call.file, call.line) for call in templates.values()]
        places += [frame[:2] for frame in _frames(line) if frame[3]]
        places += [(sample[-2], sample[-1]) for sample in line["memory"]]
        line["source"] = self._source(places)
        return (
            f"{_encode(always | {k: v for k, v in line.items() if v or k == 'state'})}\n".encode()
        )

    def _memory(self, samples: list[MemorySample]) -> Json:
        """The sampler makes a new list when it thins its samples out."""
        before, written = self.samples
        written = written if samples is before else 0
        # A sample gets its op a moment after it is taken.
        new = samples[written : len(samples) - bool(samples and not samples[-1]._op)]
        self.samples = samples, written + len(new)
        rows = [
            [
                round((s.time - self.began) * 1e6),
                *(s.allocated, s.max_allocated, s.reserved, s.max_reserved),
                *(s._seq, s._visit, int(s._loops), s._op, s._file, s._line),
            ]
            for s in new
        ]
        return {"memory": rows, "memory_anew": bool(new) and not written}

    def _source(self, places: Iterable[tuple[str, int]]) -> list[tuple[str, int, str]]:
        new = {place for place in places if place[1]} - self.places
        self.places |= new
        return [(*place, linecache.getline(*place).strip()[:200]) for place in sorted(new)]


def _status(entry: LogEntry) -> Status:
    """A queued call ends when its device has been seen to run it."""
    return entry.status or (Status.OPEN if entry.call.end is None else Status.ENDED)


def _frames(line: Json) -> list[Any]:
    state = line.get("state", {})
    frames = [*state.get("stack", ()), *state.get("threads", ())]
    errors = [
        state.get("raised"),
        *(template.get("handling") for template in line["forms"].values()),
    ]
    while errors:
        if raised := errors.pop():
            frames += raised["frames"]
            errors.append(raised["cause"])
    return frames
