"""`rankbook check`. Its ranks run in `_features/healthcheck`."""

import contextlib
import json
from argparse import Action, ArgumentParser, Namespace
from typing import Any
from urllib.parse import urlsplit

from rankbook._cluster import limits
from rankbook._cluster.forkserver import forks
from rankbook._core import network, terminal
from rankbook._core.devices import BACKENDS
from rankbook._core.terminal import CannotRunError
from rankbook._features.healthcheck.process import supervise
from rankbook._features.healthcheck.spec import Spec
from rankbook._features.healthcheck.summary import CheckSummary


class _Ranks(Action):
    def __call__(self, _: ArgumentParser, args: Namespace, count: Any, flag: Any = None) -> None:
        args.ranks, args.may_share = count, flag == "--ranks"


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "It exits with 0 if every stage passed, 1 if one failed, and 2 for a bad flag."
    parser.add_argument(
        "--backend",
        type=terminal.name,
        choices=BACKENDS,
        help="in any letter case (default: the accelerators' own, or the CPU's)",
    )
    parser.add_argument(
        "--num-gpus",
        "--ranks",
        dest="ranks",
        action=_Ranks,
        type=terminal.count,
        metavar="N",
        help="ranks on each machine; only --ranks lets them share a device "
        "(default: one per accelerator, or 4 CPU ranks)",
    )
    parser.set_defaults(may_share=False)
    parser.add_argument(
        "--num-machines",
        type=terminal.count,
        default=1,
        metavar="N",
        help="how many machines run this command together (default: 1)",
    )
    parser.add_argument(
        "--machine-rank", type=int, default=0, metavar="N", help="this machine's number, from 0"
    )
    parser.add_argument(
        "--dist-url",
        type=terminal.name,
        default="auto",
        metavar="tcp://HOST:PORT",
        help="where machine 0 listens (default: a free port on loopback)",
    )
    parser.add_argument(
        "--timeout",
        type=terminal.seconds,
        default=Spec.timeout,
        metavar="SECONDS",
        help="for the machines to arrive, and for each step (default: %(default)g)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object at the end")
    parser.add_argument("--verbose", action="store_true", help="show the backend's log on stderr")


def run(args: Namespace) -> int:
    summary = CheckSummary(quiet=args.json)
    supervise(_spec(args), summary, verbose=args.verbose)
    if args.json:
        print(json.dumps(summary.json(), indent=2))
    return 0 if summary.ok else 1


def _spec(args: Namespace) -> Spec:
    machines, machine = args.num_machines, args.machine_rank
    if not 0 <= machine < machines:
        raise CannotRunError(
            f"--machine-rank counts from 0, so with --num-machines {machines} "
            f"it cannot be {machine}."
        )
    try:
        ranks = limits.check_ranks(args.ranks, forks()) if args.ranks else 0
    except ValueError as error:
        raise CannotRunError(error) from None
    host, port = _address(args.dist_url, machines)
    return Spec(
        backend=args.backend or "",
        ranks=ranks,
        machines=machines,
        machine=machine,
        url=args.dist_url,
        host=host,
        port=port,
        timeout=args.timeout,
        fork=forks(),
        may_share=args.may_share,
    )


def _address(text: str, machines: int) -> tuple[str, int]:
    if text == "auto":
        if machines > 1:
            raise CannotRunError("Several machines need --dist-url tcp://HOST:PORT, of machine 0.")
        return network.LOOPBACK, 0
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "://" in text else f"tcp://{text}")
        if url.scheme == "tcp" and url.port and url.hostname not in (None, "0.0.0.0", "::"):
            return str(url.hostname), url.port
    raise CannotRunError(
        f"--dist-url must be tcp://HOST:PORT with machine 0's address, not {text!r}."
    )
