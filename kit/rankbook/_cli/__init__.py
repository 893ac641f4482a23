"""The command line. A command is a module with a docstring, `configure(parser)` and `run(args)`."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version

from rankbook._cli import check, join, lab, replay, shrink

COMMANDS = {"lab": lab, "join": join, "check": check, "replay": replay, "shrink": shrink}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="rankbook", description="Learn and debug torch.distributed in a Jupyter notebook."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('rankbook')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    return int(COMMANDS[args.command].run(args))
