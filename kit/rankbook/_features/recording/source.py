"""Has findings and figures quote the job's source as it ran, which may not be as it is here."""

import contextlib
import linecache
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from rankbook._features.recording.read.trace import Trace

_MOST_LINES = 200_000
Source = dict[str, dict[int, str]]


def source_of(traces: Mapping[int, Trace], rows: Iterable[tuple[str, int, str]]) -> Source:
    """Every file that the traces name, with the lines that they and `rows` hold of it."""
    source: Source = {}
    rows = [*rows, *((*at, text) for t in traces.values() for at, text in t.source.items())]
    for file, number, text in rows:
        if 0 < number <= _MOST_LINES:
            source.setdefault(file, {})[number] = text
    for trace in traces.values():
        last = trace.last
        places = [*trace.templates, *trace.earlier, *last.stack, *last.threads, last.parked]
        errors = [last.raised, *(template._handling for template in trace.templates)]
        while errors:
            if raised := errors.pop():
                places += raised.frames
                errors.append(raised.cause)
        for file in {place.file for place in places if place} | {s._file for s in trace.memory}:
            source.setdefault(file, {})
    return source


@contextlib.contextmanager
def quoting(source: Source) -> Iterator[None]:
    """A file here is read only if it is Python, and agrees with what was recorded of it."""
    before = {file: linecache.cache.pop(file, None) for file in source}
    try:
        for file, known in source.items():
            lines = _local(file)
            here = dict(enumerate(lines, 1))
            if any(here.get(n, "").strip()[:200] != text for n, text in known.items() if text):
                lines = [f"{known.get(n + 1, '')}\n" for n in range(max(known))]
            linecache.cache[file] = 0, None, lines, file
        yield
    finally:
        for file, entry in before.items():
            linecache.cache.pop(file, None)
            if entry:
                linecache.cache[file] = entry


def _local(file: str) -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        if file.endswith(".py") and Path(file).is_file() and Path(file).stat().st_size < 1 << 24:
            return linecache.getlines(file)
    return []
