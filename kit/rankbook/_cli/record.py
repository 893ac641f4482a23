"""`rankbook record`."""

from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rankbook._core.terminal import CannotRunError
from rankbook._features.recording.launch import launch


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "For example: torchrun --nproc-per-node 8 -m rankbook record --to logs train.py"
    parser.add_argument("--to", required=True, metavar="FOLDER", help="where this rank's file goes")
    parser.add_argument("-m", "--module", action="store_true", help="the script is a module's name")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=REMAINDER, metavar="ARGS", help="the script's own")


def parse(parser: ArgumentParser, words: list[str]) -> Namespace:
    """argparse never sees the script's own words, of which it would drop a leading `--`."""
    end = 0
    while end < len(words) and words[end].startswith("-"):
        end += 1 + (words[end] == "--to")
    args = parser.parse_args(words[: end + 1])
    args.arguments = words[end + 1 :]
    return args


def run(args: Namespace) -> Callable[[], None]:
    script = str(Path(args.script).expanduser()) if args.script.startswith("~") else args.script
    if not (args.module or Path(script).exists()):
        raise CannotRunError(f"There is no file {args.script} in {Path.cwd()}.")
    return partial(launch, args.to, script, args.arguments, module=args.module)
