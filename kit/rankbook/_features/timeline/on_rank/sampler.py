"""Samples the main thread's stack from another thread, which is far cheaper than tracing lines."""

import contextlib
import random
import re
import threading
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType

from rankbook._diagnose.step_time import Spot
from rankbook._rank import clock, stacks

# Seconds between samples, on average. Those of the last five minutes are kept.
INTERVAL, MOST = 0.005, 60_000
_LOADERS = re.compile(r"/(torch/utils/data|torchdata|datasets|webdataset)/|/data_loader\.py$")
_DATA_WORDS = re.compile(
    r"(?i)(^|_)((mini|micro)?batch(es)?|data(set|loader)?|load(er)?|(pre)?fetch|read|samples?|inputs?"
    r"|examples?|collate|augment|preprocess|tokenize|getitem|next|iter)(_|$)"
)
_OTHER_WORDS = re.compile(r"(?i)(^|_)(log|save|write|print|eval\w*|checkpoint|ckpt|state)(_|$)")
# A function's file and name.
Function = tuple[str, str]


@lru_cache(maxsize=4096)
def _is_loader(file: str) -> bool:
    return stacks.owner(file) != "user" and bool(_LOADERS.search(file))


class LineSampler:
    def __init__(self) -> None:
        # The time, the user's line, and whether a library's loader runs; then the user's functions.
        self.taken: deque[tuple[float, tuple[int, bool, tuple[Function, ...]]]] = deque(maxlen=MOST)
        self.training: set[Function] = set()

    @property
    def is_full(self) -> bool:
        return len(self.taken) == MOST

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._run, args=[done], name="timeline", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _run(self, done: threading.Event) -> None:
        # At a fixed interval it could keep step with the loop, and always miss the same line.
        jitter = random.Random(0)
        known: dict[object, tuple[int, bool, tuple[Function, ...]]] = {}
        while not done.wait(INTERVAL * jitter.uniform(0.5, 1.5)):
            with stacks.main_thread() as frame:
                now, seen = clock.now(), _read(frame)
                del frame
            self.taken.append((now, known.setdefault(seen, seen)))

    def runs_model(self, frame: FrameType) -> bool:
        """A pass begins here, unless this is inside a loader. Its callers then load no data."""
        _, loading, functions = _read(frame)
        if not loading:
            self.training.update(functions)
        return not loading

    def samples(self) -> tuple[list[float], list[Spot]]:
        spots = {}
        for seen in {seen for _, seen in self.taken}:
            line, loading, functions = seen
            names = [name for file, name in functions if (file, name) not in self.training]
            named = any(map(_DATA_WORDS.search, names)) and not any(map(_OTHER_WORDS.search, names))
            file, function = functions[0] if functions else ("", "")
            spots[seen] = Spot(file, line, function, loading or named)
        return [time for time, _ in self.taken], [spots[seen] for _, seen in self.taken]


def _read(innermost: FrameType | None) -> tuple[int, bool, tuple[Function, ...]]:
    line, loading, functions = 0, False, []
    for frame in stacks.walk(innermost):
        code = frame.f_code
        if stacks.owner(file := code.co_filename) == "user":
            line = line or frame.f_lineno or code.co_firstlineno
            functions.append((file, code.co_name))
            if code.co_name == "<module>":
                break
        else:
            loading = loading or _is_loader(file)
    return line, loading, tuple(functions)
