"""`rankbook explain`."""

import json
import sys
from argparse import ArgumentParser, Namespace

from rankbook._core.terminal import CannotRunError, say
from rankbook._features.recording.view import read_recording


def configure(parser: ArgumentParser) -> None:
    parser.epilog = (
        "It exits with 0 if nothing failed, 1 for a failure, 2 for unreadable input, and 3 if it "
        "could not tell."
    )
    parser.add_argument("folder", nargs="+", help="where the ranks' files are, at any depth")
    parser.add_argument("--run", type=int, metavar="N", help="which run (default: the newest)")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "-o", "--output", metavar="bug.ipynb", help="also write a notebook to share"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace that notebook")


def run(args: Namespace) -> int:
    if args.output:
        from rankbook._features.recording import share

        path = share.target(args.output, args.overwrite)
    try:
        recording = read_recording(args.folder, run=args.run)
    except ValueError as error:
        raise CannotRunError(str(error)) from None
    say(json.dumps(recording._as_json(), indent=2) if args.json else recording._plain("--run N"))
    if args.output:
        say(f"\n{share.share(recording, path, args.folder)}", sys.stderr if args.json else None)
    return {"ok": 0, "failed": 1, "incomplete": 3}[recording.outcome]
