"""The calls that are not yet on disk, which a small shell process appends once the rank has died.

A handler for SIGTERM could write them only by delaying the death, and forever if native code
holds the GIL. This way the rank dies exactly as it would have, and SIGKILL is covered too.
"""

import contextlib
import functools
import json
import mmap
import os
import subprocess
from pathlib import Path

from rankbook._core.records import Call
from rankbook._features.recording.format import Status, dump_template
from rankbook._rank.watch.templates import CallTemplate

_HALF = 2 << 20
_FULL = b'{"overflow":true}\n'
# Its input names the rank's file, and ends when the rank does. Its output is the shared memory.
# The shell returns at once, so the job has no child that it does not know of.
_KEEPER = r"""
trap '' HUP INT TERM USR1 USR2
exec 3<&0 4<&1 >/dev/null
{
    while IFS= read -r line; do name=$line; done <&3
    [ -f "$1/$name" ] && { echo; tr -d '\000' <&4 && echo '{"gone":true}'; } >>"$1/$name"
} &
"""


class Tail:
    """Calls go into one half of the memory, while the writer saves those of the other."""

    def __init__(self, folder: Path, began: float) -> None:
        self.began, self.name = began, ""
        memory = os.memfd_create("rankbook")
        source, self.pipe = os.pipe()
        try:
            os.ftruncate(memory, 2 * _HALF)
            self.half, self.other = (
                (mmap.mmap(memory, _HALF, offset=offset), set[int]()) for offset in (0, _HALF)
            )
            subprocess.run(
                ["/bin/sh", "-c", _KEEPER, "rankbook-recording", folder],
                stdin=source,
                stdout=memory,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"PATH": os.defpath},
                start_new_session=True,
                check=False,
            )
        finally:
            os.close(source)
            os.close(memory)

    def add(self, template: CallTemplate, call: Call, status: Status) -> None:
        memory, described = self.half
        start = call.start
        line = b'{"last_call":[%d,%d,%d,%d,%d,%d,0,%d]}\n' % (
            *(call.seq, template.number, call._sequence.number, call._step, status),
            *((start - self.began) * 1e6, ((call.end or start) - start) * 1e6),
        )
        if template.number not in described:
            described.add(template.number)
            line = _description(template) + line
        try:
            memory.write(line)
        except ValueError:
            memory[-len(_FULL) - 1 :] = b"\n" + _FULL
            memory.seek(_HALF)

    def turn(self) -> None:
        """The calls that the writer took in its last round are on disk by now."""
        memory, described = self.other
        memory[: memory.tell()] = bytes(memory.tell())
        memory.seek(0)
        described.clear()
        self.half, self.other = self.other, self.half

    def append_to(self, name: str) -> None:
        """With no name, nothing is appended."""
        if name != self.name:
            self.name = name
            with contextlib.suppress(OSError):
                os.write(self.pipe, f"{name}\n".encode())


@functools.lru_cache(maxsize=1024)
def _description(template: CallTemplate) -> bytes:
    return f"{json.dumps({'forms': {template.number: dump_template(template.call)}})}\n".encode()
