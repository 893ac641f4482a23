"""`rankbook explain`."""

import json
import sys
from argparse import ArgumentParser, Namespace

from rankbook._core import terminal
from rankbook._core.terminal import CannotRunError, say
from rankbook._features.recording.view import read_recording


def configure(parser: ArgumentParser) -> None:
    parser.epilog = (
        "It exits with 0 if nothing failed, 1 for a failure, 2 for unreadable input, and 3 if it "
        "could not tell."
    )
    parser.add_argument("folder", nargs="*", help="where the ranks' files are, at any depth")
    add = parser.add_argument_group(
        "for a job that is running now, in place of a folder"
    ).add_argument
    add("--pid", type=terminal.count, help="that of torchrun, of srun, or of any rank")
    add("--seconds", type=terminal.seconds, help="how long to watch it (default: 3)")
    add("--to", metavar="FOLDER", help="also write a snapshot, to join with other machines'")
    parser.add_argument("--run", type=int, metavar="N", help="which run (default: the newest)")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "-o", "--output", metavar="bug.ipynb", help="also write a notebook to share"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace that notebook")


def parse(parser: ArgumentParser, words: list[str]) -> Namespace:
    args = parser.parse_args(words)
    if bool(args.folder) == bool(args.pid):
        parser.error("give either a folder, or --pid for a job that is running now")
    if (args.seconds or args.to) and not args.pid:
        parser.error("--seconds and --to go with --pid")
    if args.pid and args.run is not None:
        parser.error("--run goes with a folder")
    return args


def run(args: Namespace) -> int:
    if args.output:
        from rankbook._features.recording import share

        path = share.target(args.output, args.overwrite)
    try:
        if args.pid:
            from rankbook._features.recording.live.view import SECONDS, explain

            recording = explain(args.pid, seconds=args.seconds or SECONDS, to=args.to)
        else:
            recording = read_recording(args.folder, run=args.run)
    except ValueError as error:
        raise CannotRunError(str(error)) from None
    say(json.dumps(recording._as_json(), indent=2) if args.json else recording._plain("--run N"))
    if args.to:
        say(f"\nWrote a snapshot into {args.to}.", sys.stderr)
    if args.output:
        say(f"\n{share.share(recording, path, args.folder)}", sys.stderr if args.json else None)
    return {"ok": 0, "failed": 1, "incomplete": 3}[recording.outcome]
