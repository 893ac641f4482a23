"""Finds the files in a folder, sorts them into runs, and reads one run."""

import contextlib
import gc
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path

from rankbook._core.text import file_label, plural
from rankbook._features.recording.format import MAX_RANKS, Json
from rankbook._features.recording.live.snapshot import JobSnapshot, read_snapshot
from rankbook._features.recording.read import clocks, dumps, journals
from rankbook._features.recording.read.trace import Trace, UnreadableError

MAX_FILES = 200_000
# torch writes a dump to a prefix followed by the rank.
_DUMP = re.compile(r"(.*?)(\d{1,7})((?:\.(?:json|pkl|pickle|bin|dump|trace|fr))?)", re.IGNORECASE)


@dataclass
class RecordedRun:
    """One attempt of one job. `about` is the header of one of its files."""

    about: Json
    files: dict[int, tuple[Path, Callable[[], Trace] | None]] = field(default_factory=dict)
    # Why files cannot be read that may belong to this run, or to a later one.
    unreadable: list[str] = field(default_factory=list)
    # Of a job that was sampled from outside. It then has no traces.
    snapshots: list[JobSnapshot] = field(default_factory=list)

    @property
    def is_dump(self) -> bool:
        return "pid" not in self.about and not self.snapshots

    def __str__(self) -> str:
        about = self.about
        if self.is_dump:
            return f"flight-recorder dumps of {plural(len(self.files), 'rank')}, {about['script']}"
        script = file_label(about["script"])
        restart = f", restart {about['restart']}" * (about["restart"] != "0")
        verb = "sampled" if self.snapshots else "begun"
        try:
            began = f", {verb} {datetime.fromtimestamp(about['began']):%Y-%m-%d %H:%M:%S}"
        except (OSError, OverflowError, ValueError):
            began = ""
        return f"{script} on {plural(about['world_size'], 'rank')}{began}{restart}"

    def read(self, notes: list[str]) -> dict[int, Trace]:
        if self.snapshots:
            return {}
        traces, problems = {}, []
        # Millions of lists come and go here, none in a cycle, and collecting would double the time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            for rank, (path, read) in sorted(self.files.items()):
                try:
                    assert read
                    traces[rank] = read()
                except dumps.RefusedError as error:
                    raise UnreadableError(_cannot(path, error)) from None
                except (UnreadableError, OSError) as error:
                    problems.append(_cannot(path, error))
        finally:
            if collecting:
                gc.enable()
        if not traces:
            raise UnreadableError("\n".join(_few(problems)))
        if self.is_dump:
            dumps.complete_groups(traces)
        self.unreadable = _few(self.unreadable + problems)
        notes += clocks.align(traces, slack=1.0 if self.is_dump else 0.001)
        return traces


def _cannot(path: Path, error: Exception) -> str:
    return f"{path} cannot be read: {getattr(error, 'strerror', None) or error}."


def _few(problems: list[str]) -> list[str]:
    rest = len(problems) - 3
    return [*problems[:3], f"Nor can {plural(rest, 'other file')}."] if rest > 0 else problems


def find_runs(places: Sequence[Path]) -> list[RecordedRun]:
    """The oldest first. Dumps count only where there is no recording."""
    files, headers, unreadable = sorted({*_files(places)}), {}, {}
    sampled = []
    for path in files:
        try:
            if header := journals.read_header(path):
                headers[path] = header
            elif snapshot := read_snapshot(path):
                sampled.append(sampled_run(path, snapshot))
        except (UnreadableError, OSError) as error:
            unreadable[path] = _cannot(path, error)
    # An archive may lie beside the file that was unpacked from it.
    unreadable = {p: why for p, why in unreadable.items() if p.with_suffix("") not in headers}
    # Two copies of a snapshot count once.
    sampled = [*{(run.about["began"], *run.files): run for run in sampled}.values()]
    launches = [*_launches(headers), *sampled] or ([] if unreadable else _dumps(files))
    if not launches:
        problems = list(unreadable.values()) or _not_text(files)
        where = ", ".join(map(str, places))
        nothing = (
            f"{where} has no recording and no flight-recorder dump. `rankbook record --to FOLDER` "
            "makes a recording, and a dump's name must end in its rank, as in trace_3."
        )
        raise UnreadableError("\n".join(_few(problems)) or nothing)
    runs = _merge(launches)
    written = {path: _modified(path) for path in unreadable}
    for run in runs:
        # What was last written before a run began is no part of it, nor of a later one.
        run.unreadable = [why for p, why in unreadable.items() if written[p] >= run.about["began"]]
    return runs


def sampled_run(path: Path, snapshot: JobSnapshot) -> RecordedRun:
    about = {"script": snapshot.script, "began": snapshot.began, "world_size": snapshot.world_size}
    about |= {"run": "", "job": f"sampled {snapshot.job}", "restart": "0"}
    return RecordedRun(about, {r.rank: (path, None) for r in snapshot.ranks}, [], [snapshot])


def _modified(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return math.inf


def _not_text(files: list[Path]) -> list[str]:
    """Where nothing was found, any such file may be the recording, packed."""
    problems = []
    for path in files:
        try:
            with path.open("rb") as file:
                journals.check_text(file.read(1024))
        except (UnreadableError, OSError) as error:
            problems.append(_cannot(path, error))
    return problems


def _files(places: Iterable[Path]) -> Iterator[Path]:
    for place in places:
        if not place.exists():
            raise FileNotFoundError(f"There is no folder or file {place}.")
        found = list(islice(place.rglob("*"), MAX_FILES + 1)) if place.is_dir() else [place]
        if len(found) > MAX_FILES:
            raise UnreadableError(f"{place} has over {MAX_FILES:,} files. Name a folder inside it.")
        yield from (path for path in found if not path.name.startswith(".") and path.is_file())


def _launches(headers: dict[Path, Json]) -> list[RecordedRun]:
    """The ranks that one process started at one time, on one machine and so by one clock."""
    started: dict[object, list[RecordedRun]] = defaultdict(list)
    seen = set()
    # Of two copies of a file, the one that was written last has the most.
    for path, header in sorted(headers.items(), key=lambda i: (i[1]["began"], -_modified(i[0]))):
        if (process := (header["machine"], header["pid"], header["began"])) in seen:
            continue  # A second copy.
        seen.add(process)
        own = started[tuple(header[k] for k in ("machine", "parent", "restart", "world_size"))]
        if not own or header["rank"] in own[-1].files or not _may_join(own[-1].about, header):
            own.append(RecordedRun(header))
        own[-1].about = own[-1].about if own[-1].about["run"] else header
        own[-1].files[header["rank"]] = path, partial(journals.read_journal, path, header)
    return [launch for own in started.values() for launch in own]


def _dumps(files: list[Path]) -> list[RecordedRun]:
    found: dict[object, RecordedRun] = {}
    for path in files:
        if (name := _DUMP.fullmatch(path.name)) and int(name[2]) < MAX_RANKS:
            with path.open("rb") as file:
                start = file.read(16).lstrip(b"\xef\xbb\xbf \t\r\n")
            about = {"script": f"{name[1]}*{name[3]}", "began": path.stat().st_mtime}
            # Beside real dumps, a log with a number in its name is none.
            about |= {"run": "", "job": name[3].lower(), "restart": "0", "world_size": 0}
            about["likely"] = start.startswith((b"\x80", b"{"))
            run = found.setdefault((path.parent, name[1], name[3]), RecordedRun(about))
            run.about["likely"] |= about["likely"]
            run.files[int(name[2])] = path, partial(dumps.read_dump, path, int(name[2]))
    return [run for run in found.values() if run.about["likely"]] or list(found.values())


def _may_join(one: Json, other: Json) -> bool:
    if one["run"] and other["run"]:
        return bool(one["run"] == other["run"] and one["world_size"] == other["world_size"])
    return all(one[key] == other[key] for key in ("job", "world_size"))


def _merge(launches: list[RecordedRun]) -> list[RecordedRun]:
    """Clocks differ, so machines' launches are paired by their order, from the newest."""
    runs: list[RecordedRun] = []
    for launch in sorted(launches, key=lambda launch: -launch.about["began"]):
        fitting = [
            run
            for run in runs
            if _may_join(run.about, launch.about) and run.files.keys().isdisjoint(launch.files)
        ]
        # Machines may count restarts differently, but mostly do not.
        fitting.sort(key=lambda run: run.about["restart"] != launch.about["restart"])
        if not fitting:
            runs.append(launch)
            continue
        run = fitting[0]
        run.files |= launch.files
        run.snapshots += launch.snapshots
        # All runs are dated by one machine, where that has a part in them.
        if min(launch.files) == min(run.files):
            run.about = launch.about | {"run": launch.about["run"] or run.about["run"]}
    return sorted(runs, key=lambda run: run.about["began"])
