"""What a job's records do not show. With any of these gaps, nothing may say that all is well."""

from collections.abc import Callable, Mapping

from rankbook._core.text import call_label, line_label, ranks_label
from rankbook._diagnose import deadlock
from rankbook._features.recording.format import Status
from rankbook._features.recording.read.trace import Last, Trace

Traces = Mapping[int, Trace]
MAKING = ("init_process_group", "new_group", "split_group")


def in_files(traces: Traces, size: int) -> list[str]:
    """These are worth saying beside a failure too."""
    missing = [rank for rank in range(size) if rank not in traces]
    absent = (
        f"There is no record of {ranks_label(missing)}. Each machine writes the files of its own "
        "ranks: copy them all into one folder."
    )
    return [
        *[absent] * bool(missing),
        *_said(traces, lambda last: last.cut, "The file of {} is cut short. Copy it again."),
        *_said(
            traces,
            lambda last: last.abandoned,
            "The recording of {} ended early, while the job went on.",
        ),
    ]


def in_endings(traces: Traces) -> list[str]:
    """Of a recording that shows no failure: the ranks that were not seen to end well, or to run."""
    rules: dict[str, Callable[[Last], bool]] = {
        "The records do not show how {} ended. A rank that was killed looks like this, and so "
        "does one that still runs on another machine. Run this command where the job ran.": (
            lambda last: _breaks_off(last) and last.alive is None
        ),
        "The records do not show how {} ended. Either the file is cut short, or every process of "
        "the job was killed at once.": lambda last: _breaks_off(last) and last.alive is False,
        "Nothing has been written for a while by {}, whose process still exists. It may be "
        "suspended, or stuck in native code.": lambda last: last.silent and not last.abandoned,
        "The script of {} came to its end, but the process then got SIGTERM.": (
            lambda last: last.late_signal is not None
        ),
        "The exit code of {} is not known, because `rankbook.record` sees only that of sys.exit(). "
        "Call that, or start the job with `rankbook record`.": lambda last: last.exit_unknown,
    }
    return [line for text, rule in rules.items() for line in _said(traces, rule, text)]


def _breaks_off(last: Last) -> bool:
    return last.exit is None and not (last.cut or last.abandoned)


def in_calls(traces: Traces, states: deadlock.States) -> list[str]:
    """Calls that went wrong without stopping their rank, as when a script catches a timeout."""
    failed = [call for t in traces.values() for call in t.calls(t.having(Status.FAILED)[:1])]
    unmatched = [
        call
        for trace in traces.values()
        if trace.last.exit == 0
        for call in trace.calls([indices[-1] for indices in trace.channels.values()])
        # A receive may be posted for a message that never needs sending.
        if call.op not in (*MAKING, "recv")
        if any(traces[rank].last.exit == 0 for rank in deadlock.absent(call, states))
    ]
    lines = []
    for calls, what in ((failed, "failed"), (unmatched, "had no matching call on a peer")):
        if calls:
            first = calls[0]
            place = ", ".join(filter(None, [call_label(first), line_label(first.file, first.line)]))
            ranks = ranks_label({call.rank for call in calls})
            lines.append(f"A call of {ranks} {what}, and the script went on: {place}")
    return lines


def in_counts(traces: Traces) -> list[str]:
    return _said(
        traces,
        lambda last: last.lacks_calls,
        "The last calls of {} may be missing, so the counts may be too low.",
    )


def _said(traces: Traces, rule: Callable[[Last], bool], text: str) -> list[str]:
    ranks = [rank for rank, trace in traces.items() if rule(trace.last)]
    return [text.format(ranks_label(ranks))] if ranks else []
