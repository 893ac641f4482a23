"""The options of `replay`, which `shrink` takes too."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from rankbook._core import terminal
from rankbook._core.terminal import CannotRunError, say
from rankbook._core.text import plural
from rankbook._features.report.replay.program import Program


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("report", type=path, help="the .ipynb file that lab.report wrote")
    parser.add_argument("-y", "--yes", action="store_true", help="run its code without asking")
    parser.add_argument(
        "--backend", type=terminal.name, help="override the report's, such as with gloo"
    )
    parser.add_argument(
        "--device", type=terminal.name, help="override the report's, such as with cpu"
    )
    parser.add_argument(
        "--ranks", type=terminal.count, metavar="N", help="override the report's number of ranks"
    )
    parser.add_argument(
        "--timeout",
        type=terminal.seconds,
        default=600,
        metavar="SECONDS",
        help="the longest that one run may take, once the ranks are up (default: %(default)s)",
    )


def path(text: str) -> Path:
    return Path(text).expanduser()


def get_consent(program: Program, args: Namespace) -> None:
    for number in program.skipped:
        say(f"Cell {number} is skipped: a replay runs only what goes to the ranks.")
    if args.yes:
        return
    lines = sum(len(step.code.splitlines()) for step in program.steps)
    say(f"{program.path} is code: {plural(lines, 'line')} that will run with your permissions.")
    try:
        if terminal.name(input("Run it? [y/N] ")) in ("y", "yes"):
            return
    except EOFError:
        print()
    raise CannotRunError("Nothing was run. Read the report, then answer y or pass --yes.")


def start_arguments(program: Program, args: Namespace) -> dict[str, Any]:
    given = {name: vars(args)[name] for name in ("ranks", "backend", "device") if vars(args)[name]}
    start = dict(program.start)
    # Another backend may need another device, and the other way round.
    for name, other in (("backend", "device"), ("device", "backend")):
        if name in given and given[name] != program.start.get(name):
            start.pop(other, None)
    return start | given
