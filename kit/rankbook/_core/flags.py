"""The flags of the px magics.

`magic_arguments` would split the whole line into words, but after `%px`'s flags comes Python.
"""

import re
from dataclasses import dataclass, replace

from IPython.core.error import UsageError

from rankbook._core.options import PLAIN, SUMMARIES, CellOptions

_FLAG = re.compile(r"\s*(--[A-Za-z][\w-]*|-[A-Za-z](?![A-Za-z_]))")
_TARGET = r"-?[\d:][-–\d:]*"
_VALUES = {
    "targets": re.compile(
        rf"""[\s=]*((?:range)?[\[(][^\])]*[\])]|"[^"]*"|'[^']*'|{_TARGET}(?:\s*,\s*{_TARGET})*,?|\S+)"""
    ),
    "out": re.compile(r"[\s=]*([^\W\d]\w*)(?!\S)"),
    "timeout": re.compile(r"[\s=]*(?=[0.]*[1-9])(\d{0,9}\.?\d+)[sS]?(?!\S)"),
}
_NEEDS = {"targets": "ranks", "out": "a name", "timeout": "a positive number of seconds"}
_SHORT = {"-t": "--targets", "-o": "--out", "-b": "--block", "-a": "--noblock"}
_SWITCHES = {
    "--block": ("block", True),
    "--noblock": ("block", False),
    "--no-stream": ("stream", False),
    "--local": ("local", True),
    "--fresh": ("fresh", True),
}


@dataclass
class Flags:
    targets: str | None = None
    out: str | None = None
    block: bool = True
    stream: bool = True
    local: bool = False
    fresh: bool = False
    options: CellOptions = PLAIN
    timeout: float | None = None


def parse(line: str) -> tuple[Flags, str]:
    """The flags at the start of a line, and the rest of it, which `%px` runs as it stands."""
    flags = Flags()
    while found := _FLAG.match(line):
        flag = _SHORT.get(found[1].lower(), found[1].lower())
        line = line[found.end() :]
        if flag in _SWITCHES:
            setattr(flags, *_SWITCHES[flag])
        elif flag[2:] in SUMMARIES:
            flags.options = replace(flags.options, **{flag[2:]: True})
        elif flag[2:] in _VALUES:
            if not (value := _VALUES[flag[2:]].match(line)):
                raise UsageError(f"{found[1]} needs {_NEEDS[flag[2:]]}.")
            setattr(flags, flag[2:], float(value[1]) if flag == "--timeout" else value[1])
            line = line[value.end() :]
        else:
            raise UsageError(
                f"rankbook's px magics have no flag {found[1]}. "
                f"They take -t, -o, --timeout, {', '.join(_SWITCHES)}, --{', --'.join(SUMMARIES)}."
            )
    return flags, line.strip()
