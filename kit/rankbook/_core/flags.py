"""The flags of the px magics.

`magic_arguments` would split the whole line into words, but after `%px`'s flags comes Python.
"""

import ast
import re
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError

from rankbook._core.options import PLAIN, SETTINGS, SUMMARIES, CellOptions

_FLAG = re.compile(r"\s*(--[A-Za-z][\w-]*|-[A-Za-z](?![A-Za-z_]))")
_TARGET = r"-?[\d:][-–\d:]*"
_VALUES = {
    "targets": re.compile(
        rf"""[\s=]*((?:range)?[\[(][^\])]*[\])]|"[^"]*"|'[^']*'|{_TARGET}(?:\s*,\s*{_TARGET})*,?|\S+)"""
    ),
    "out": re.compile(r"[\s=]*([^\W\d]\w*)(?!\S)"),
    "timeout": re.compile(r"[\s=]*(?=[0.]*[1-9])(\d{0,9}\.?\d+)[sS]?(?!\S)"),
}
# A string as Python writes it, or a word whose commas may be followed by spaces.
_SETTING = re.compile(
    r"""[\s=]*(?:("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|((?!-)(?:[^\s,]+\s*,\s*)*\S+))(?!\S)"""
)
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


def parse(line: str, *, script: bool = False) -> tuple[Flags, str]:
    """The flags at the start of a line, and the rest of it, which `%px` runs as it stands."""
    flags, options = Flags(), dict[str, Any](compare=[])
    while found := _FLAG.match(line):
        flag = _SHORT.get(found[1].lower(), found[1].lower())
        if script and flag in ("-m", "--module"):
            break
        line = line[found.end() :]
        if flag in _SWITCHES:
            setattr(flags, *_SWITCHES[flag])
        elif flag[2:] in SUMMARIES:
            options[flag[2:]] = True
            if flag == "--audit" and line.startswith("="):
                line = f" --compare{line}"
        elif flag[2:] in SETTINGS:
            if not (value := _SETTING.match(line)):
                raise UsageError(f"{found[1]} needs a value: {flag} {SETTINGS[flag[2:]][0]}.")
            options[flag[2:]] = _setting(value, options.get(flag[2:]), flag[2:])
            line = line[value.end() :]
        elif flag[2:] in _VALUES:
            if not (value := _VALUES[flag[2:]].match(line)):
                raise UsageError(f"{found[1]} needs {_NEEDS[flag[2:]]}.")
            setattr(flags, flag[2:], float(value[1]) if flag == "--timeout" else value[1])
            line = line[value.end() :]
        else:
            raise UsageError(
                f"rankbook's px magics have no flag {found[1]}. "
                f"They take -t, -o, --timeout, {', '.join(_SWITCHES)}, "
                f"--{', --'.join([*SUMMARIES, *SETTINGS])}."
            )
    try:
        flags.options = CellOptions.of(**options)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if flags.options.audit and not flags.block:
        raise UsageError("An audit has to wait for its cell, so it cannot be used with --noblock.")
    return flags, line.strip()


def _setting(found: re.Match[str], before: Any, name: str) -> Any:
    try:
        text = ast.literal_eval(found[1]) if found[1] else found[2]
    except SyntaxError:
        text = found[1][1:-1]
    if isinstance(before, list):
        return [*before, text]
    return int(text) if isinstance(getattr(PLAIN, name), int) and text.isdecimal() else text
