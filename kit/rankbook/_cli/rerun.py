"""What `replay` and `shrink` share: their options, asking before they run, and how they fail."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankbook._text import plural

if TYPE_CHECKING:
    from rankbook._cli.reading import Program


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("report", type=Path, help="the .ipynb file that lab.report wrote")
    parser.add_argument("-y", "--yes", action="store_true", help="run its code without asking")
    parser.add_argument("--backend", help="in place of the report's, such as gloo")
    parser.add_argument("--device", help="in place of the report's, such as cpu")
    parser.add_argument("--ranks", type=positive(int), help="in place of the report's number")
    parser.add_argument(
        "--timeout",
        type=positive(float),
        default=600,
        metavar="SECONDS",
        help="the longest that one run may take, once the ranks are up (default: %(default)s)",
    )


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) > 0:
            raise ArgumentTypeError(f"{text} is not above 0")
        return kind(text)

    return number


def guarded(args: Namespace, command: Callable[["Program", dict[str, Any]], int]) -> int:
    """Read the report, get consent, and call `command` with it and the arguments for its lab."""
    # These bring in IPython, which the other commands need not wait for.
    from rankbook._cli.reading import CannotRunError, read

    try:
        program = read(args.report.expanduser())
        if not (args.yes or _consents(program)):
            raise CannotRunError("Nothing was run. Read the report, then answer y or pass --yes.")
        if program.skipped:
            say(f"Skipping {plural(program.skipped, 'code cell')} that would not run on the ranks.")
        return command(program, _start(program.start, args))
    except (CannotRunError, OSError) as error:
        print(_printable(str(error)), file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    return 2


def say(text: str) -> None:
    print(_printable(text), flush=True)


def _printable(text: str) -> str:
    """A stranger's text must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def _consents(program: "Program") -> bool:
    lines = sum(len(step.code.splitlines()) for step in program.steps)
    say(f"{program.path} is code: {plural(lines, 'line')} that will run with your permissions.")
    try:
        return input("Run it? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False


def _start(recorded: dict[str, Any], args: Namespace) -> dict[str, Any]:
    given = {name: vars(args)[name] for name in ("ranks", "backend", "device") if vars(args)[name]}
    start = dict(recorded)
    # Another backend may need another device, and the other way round.
    for name, other in (("backend", "device"), ("device", "backend")):
        if given.get(name, recorded.get(name)) != recorded.get(name):
            start.pop(other, None)
    return start | given
