"""The command line. A command is a module with `configure(parser)` and `run(args)`.

It may also have `parse(parser, words)`. `run` returns the exit code, or else the user's own program
as a function, whose exceptions are not the command's to handle.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module

from rankbook._core.terminal import CannotRunError, say
from rankbook._version import __version__

COMMANDS = {
    "lab": "Copy the lessons to a folder and open the first one in JupyterLab.",
    "run": "Run a script on fresh ranks, as %pxrun does, and print the findings.",
    "record": "Run one rank of an ordinary job, as under torchrun, and record its calls.",
    "explain": "Say what went wrong in a job, from its recording, its dumps or its running ranks.",
    "check": "Test, stage by stage, whether ranks can communicate here or across machines.",
    "selftest": "Test a lab on this machine's GPUs or CPU: its ops, diagnoses and recoveries.",
    "join": "Add this machine to a lab that was started with machines=N, until that lab ends.",
    "plan": "Estimate a script's traffic and memory on many ranks, without starting them.",
    "replay": "Run a bug report on fresh ranks, and say whether its finding comes back.",
    "shrink": "Reduce a bug report to the cells, statements and ranks that its finding needs.",
}


def main(argv: Sequence[str] | None = None) -> int:
    name, rest = _choose_command(argv)
    # One command should not wait for the imports of the others.
    command = import_module(f"{__name__}.{name}")
    parser = ArgumentParser(f"rankbook {name}", description=COMMANDS[name], allow_abbrev=False)
    command.configure(parser)
    try:
        parse = getattr(command, "parse", ArgumentParser.parse_args)
        outcome = command.run(parse(parser, rest))
    except (CannotRunError, OSError) as error:
        say(str(error), sys.stderr)
        return 2
    except KeyboardInterrupt:
        say("Interrupted.", sys.stderr)
        return 2
    return int((outcome() or 0) if callable(outcome) else outcome)


def _choose_command(argv: Sequence[str] | None) -> tuple[str, list[str]]:
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0] in COMMANDS:
        return words[0], words[1:]
    parser = ArgumentParser(
        "rankbook",
        description="Learn and debug torch.distributed in a Jupyter notebook.",
        epilog="rankbook COMMAND --help lists a command's options.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"rankbook {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary.replace("%", "%%"), add_help=False)
    chosen, rest = parser.parse_known_args(argv)
    if not chosen.command:
        parser.exit(2, parser.format_help())
    return chosen.command, rest
