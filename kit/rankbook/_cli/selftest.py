"""`rankbook selftest`. Its rows are in `_features/selftest`."""

import json
import sys
from argparse import ArgumentParser, Namespace

from rankbook._cluster import limits
from rankbook._cluster.forkserver import forks
from rankbook._core import terminal
from rankbook._core.processes import python_command
from rankbook._core.terminal import CannotRunError
from rankbook._features.selftest.rows import DEFAULT_RANKS, ROWS
from rankbook._features.selftest.supervise import supervise
from rankbook._features.selftest.table import Table
from rankbook._features.selftest.worker import SelftestJob, work
from rankbook._lab import Lab


def configure(parser: ArgumentParser) -> None:
    parser.epilog = (
        "It exits with 0 if no row failed, 1 if one did, and 2 if it cannot run as asked."
    )
    add = parser.add_argument
    add(
        "-n",
        "--ranks",
        type=terminal.count,
        metavar="N",
        help=f"default: one per accelerator, or {DEFAULT_RANKS} on a single one or on the CPU",
    )
    add("--backend", type=terminal.name, help="such as gloo or nccl (default: the devices' own)")
    add("--device", type=terminal.name, help="such as cpu or cuda:2,cuda:3 (default: all GPUs)")
    add(
        "--timeout",
        type=terminal.seconds,
        default=120,
        metavar="SECONDS",
        help="for each cell (default: %(default)g)",
    )


def run(args: Namespace) -> int:
    if args.ranks == 1:
        raise CannotRunError("A rank needs a peer to wait for, so --ranks must be 2 or more.")
    try:
        ranks = args.ranks and limits.check_ranks(args.ranks, forks())
    except ValueError as error:
        raise CannotRunError(error) from None
    table = Table()
    job = SelftestJob(ranks, args.backend, args.device, args.timeout, [*ROWS])
    supervise(python_command(f"from {__name__} import worker; worker()"), job, table)
    return 0 if table.conclude() else 1


def worker() -> None:
    work(SelftestJob(*json.loads(sys.argv[1])), Lab)
