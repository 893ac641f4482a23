"""`rankbook.record`."""

import contextlib
import os
from pathlib import Path

from rankbook._features.recording.folder import locate


def record(folder: str | os.PathLike[str]) -> None:
    """Record this rank of an ordinary job in `folder`, for `rankbook explain`.

    Call it once on every rank, before the first collective. It never changes a call, and a fault
    of its own ends the recording with one line on stderr.
    """
    begin_recording(locate(os.fspath(folder)), launched=False)


def begin_recording(folder: Path, *, launched: bool) -> None:
    """If the script was `launched` by `rankbook record`, that tells how it ends."""
    try:
        from rankbook._features.recording.on_rank import begin

        begin(folder, launched)
    except Exception as error:
        complain(error)


def complain(reason: object) -> None:
    text = " ".join((str if isinstance(reason, str | OSError) else repr)(reason).split())
    with contextlib.suppress(OSError):
        line = f"rankbook: not recording any more, and the job goes on: {text}\n"
        os.write(2, line.encode(errors="replace"))
