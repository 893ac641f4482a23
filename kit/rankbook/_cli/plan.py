"""`rankbook plan`."""

import shlex
import sys
from argparse import REMAINDER, ArgumentParser, Namespace

from rankbook._core.findings import wrapped
from rankbook._core.records import CellError
from rankbook._core.terminal import CannotRunError, say
from rankbook._features.plan import flags
from rankbook._features.plan.run import plan_script


def configure(parser: ArgumentParser) -> None:
    parser.epilog = (
        "It exits with 1 if a plan does not fit --device-gib, and 2 if none can be made."
    )
    parser.add_argument("-n", "--ranks", required=True, help="how many: 1024, or 8,64,1024")
    flags.configure(parser)
    parser.add_argument("-m", "--module", action="store_true", help="the script is a module's name")
    parser.add_argument("script", help="train.py, or script.py:worker as for %%pxrun")
    parser.add_argument("arguments", nargs=REMAINDER, help="the script's own")


def run(args: Namespace) -> int:
    try:
        target = f"-m {args.script}" if args.module else flags.quoted(args.script)
        line = f"{target} {shlex.join(args.arguments)}"
        plans = plan_script(line, args.ranks, **flags.read(args, {}))
    except (CellError, ValueError, RuntimeError) as error:
        if isinstance(error, CellError):
            say("".join(error.result.stdout.values()).rstrip(), sys.stderr)
        raise CannotRunError(wrapped(str(error))) from None
    say(plans[0]._report() if len(plans) == 1 else repr(plans))
    return int(any(plan.fits is False for plan in plans))
