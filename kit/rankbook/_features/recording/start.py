"""`rankbook.record`."""

import os


def record(folder: str | os.PathLike[str]) -> None:
    """Record this rank of an ordinary job in `folder`, for `rankbook explain`.

    Call it once on every rank, before the first collective. It never changes a call, and a fault
    of its own ends the recording with one line on stderr.
    """
    from rankbook._features.recording.on_rank import begin

    begin(os.fspath(folder))
