"""Watches a job's ranks for a few seconds, from outside."""

import contextlib
import linecache
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from rankbook._features.recording.live import spy, waits
from rankbook._features.recording.live.ranks import LiveJob
from rankbook._features.recording.live.snapshot import JobSnapshot, Motion, SampledRank
from rankbook._scrub.scrubber import Scrubber

SAMPLES = 8
# Native frames take most of a second to read, so one rank stands for all with its stack.
MOST_NATIVE = 8
_NUMBER = r"(-?\d[\d.e+-]*|True|False|None|NaN|-?inf)"
_SIMPLE = re.compile(rf'{_NUMBER}|[\[(]({_NUMBER}(, )?){{0,8}}[\])]|"[^"\n]{{0,40}}"')


class _Watched:
    def __init__(self, rank: int, process: psutil.Process) -> None:
        self.rank, self.process = rank, process
        self.samples: list[list[spy.Stack]] = []
        self.problem = ""
        self.first = self._counters()

    def _counters(self) -> tuple[float, ...] | None:
        """The time, how often the main thread has slept, and its and the process's CPU time."""
        try:
            if not self.process.is_running() or self.process.status() == psutil.STATUS_ZOMBIE:
                return None
            threads = self.process.threads()
            main = next((thread for thread in threads if thread.id == self.process.pid), threads[0])
            wakes, cpu = self.process.num_ctx_switches().voluntary, self.process.cpu_times()
        except psutil.NoSuchProcess:
            return None
        except psutil.AccessDenied:
            raise spy.forbidden(self.process.pid) from None
        return time.monotonic(), wakes, main.user_time + main.system_time, cpu.user + cpu.system

    def sample(self) -> None:
        try:
            self.samples.append(spy.threads(self.process.pid))
        except spy.UnreadError as error:
            self.problem = str(error)

    def conclude(self) -> SampledRank:
        if not (self.first and (last := self._counters())):
            return SampledRank(self.rank, Motion.ENDED)
        if len(self.samples) < 2:
            return SampledRank(self.rank, Motion.UNREAD, remark=self.problem)
        seconds, wakes, own, cpu = (b - a for a, b in zip(self.first, last, strict=True))
        mains = [sample[0] for sample in self.samples]
        places = Counter(_place(stack) for stack in mains)
        usual = places.most_common(1)[0][0]
        self.stack, *others = next(s for s in reversed(self.samples) if _place(s[0]) == usual)
        if self.process.status() == psutil.STATUS_STOPPED:
            motion = Motion.SUSPENDED
        elif not (wakes or own):
            motion = Motion.ASLEEP
        elif len(places) > 1 or any(_values(stack) != _values(self.stack) for stack in mains):
            motion = Motion.MOVING
        else:
            motion = Motion.WAKING if wakes else Motion.BUSY
        rank = SampledRank(
            self.rank, motion, waits.describe(self.stack), *waits.call_of(self.stack)
        )
        rank.values, rank.cpu = _without_secrets(_values(self.stack)), cpu / seconds
        rank.waiting = sum(bool(waits.call_of(stack)[0]) for stack in mains) / len(mains)
        rank.threads = [waits.describe(s)[0] for s in others if any(frame.user for frame in s)]
        if call := next(filter(None, (waits.call_of(stack)[0] for stack in others)), ""):
            rank.remark = f"while another thread is in {call}"
        return rank

    def may_pause(self, rank: SampledRank) -> bool:
        """Reading native frames pauses a rank, so it is done only to one that does no work."""
        if rank.motion == Motion.BUSY:
            # A wait for a GPU spins.
            with contextlib.suppress(OSError):
                maps = Path(f"/proc/{self.process.pid}/maps").read_bytes()
                return b"/dev/nvidia" in maps or b"/dev/kfd" in maps
        return rank.motion == Motion.ASLEEP


def _place(stack: spy.Stack) -> tuple[tuple[str, int], ...]:
    return tuple((frame.file, frame.line) for frame in stack)


def _values(stack: spy.Stack) -> dict[str, str]:
    frames = [frame for frame in stack if frame.user]
    frames = frames or [frame for frame in stack if "/torch/" not in frame.file]
    return {
        f"{name} in {frame.function}": value
        for frame in frames
        for name, value in frame.values.items()
        if _SIMPLE.fullmatch(value)
    }


def _without_secrets(values: dict[str, str]) -> dict[str, str]:
    scrub = Scrubber([], {})
    lines = {key: f"{key.partition(' ')[0]} = {value}" for key, value in values.items()}
    return {k: v for k, v in values.items() if not v.startswith('"') or scrub(lines[k]) == lines[k]}


def take_snapshot(job: LiveJob, seconds: float) -> JobSnapshot:
    watched = [_Watched(rank, process) for rank, process in sorted(job.ranks.items())]
    began, start = time.time(), time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        for number in range(SAMPLES):
            time.sleep(max(start + seconds * number / (SAMPLES - 1) - time.monotonic(), 0))
            list(pool.map(_Watched.sample, watched))
        ranks = [each.conclude() for each in watched]
        seconds = time.monotonic() - start
        alike: dict[object, list[tuple[int, SampledRank]]] = {}
        for each, rank in zip(watched, ranks, strict=True):
            if each.may_pause(rank) and waits.in_native_code(each.stack):
                key = _place(each.stack), rank.motion
                alike.setdefault(key, []).append((each.process.pid, rank))
        list(pool.map(_add_native_wait, [*alike.values()][:MOST_NATIVE]))
    if all(rank.motion == Motion.UNREAD for rank in ranks):
        raise OSError(f"py-spy cannot read process {watched[0].process.pid}: {ranks[0].remark}")
    ranks += [SampledRank(rank, Motion.ENDED) for rank in job.ended]
    frames = [frame for rank in ranks for frame in (*rank.stack, *rank.threads) if frame.user]
    linecache.checkcache()
    source = [
        (file, line, linecache.getline(file, line).strip()[:200])
        for file, line in sorted({frame[:2] for frame in frames})
    ]
    script = frames[0].file if frames else "a job"
    host = socket.gethostname()
    return JobSnapshot(job.name, job.world_size, script, host, began, seconds, ranks, source)


def _add_native_wait(alike: list[tuple[int, SampledRank]]) -> None:
    # py-spy has native frames only on Linux, and a debugger that is attached keeps it out.
    with contextlib.suppress(spy.UnreadError, PermissionError):
        call, remark = waits.native_wait(spy.threads(alike[0][0], native=True)[0])
        for _, rank in alike:
            rank.call, rank.remark, rank.waiting = call, remark or rank.remark, float(bool(call))
