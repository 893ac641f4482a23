"""Cut a bug report down to the cells, statements and ranks that its finding needs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rankbook._cli import rerun


def configure(parser: ArgumentParser) -> None:
    rerun.configure(parser)
    parser.add_argument(
        "-o", "--output", type=Path, help="the new report (default: NAME-small.ipynb)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that are there")
    parser.add_argument(
        "--budget",
        type=rerun.positive(float),
        default=300,
        metavar="SECONDS",
        help="stop searching after this long, and write the smallest so far (default: %(default)s)",
    )


def run(args: Namespace) -> int:
    from rankbook._cli.search import shrink

    return rerun.guarded(args, lambda program, start: shrink(program, start, args))
