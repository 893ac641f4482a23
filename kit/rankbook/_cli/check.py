"""Test, stage by stage, whether ranks can communicate on this machine or across several."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from typing import IO, Any
from urllib.parse import urlsplit

from rankbook._cli.check_report import Event, Report
from rankbook._cluster import limits
from rankbook._cluster.helper import forks
from rankbook._devices import BACKENDS

# In seconds: for a first import from a network file system, and on top of a step's own limit.
LOADING, MARGIN = 300, 10


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        type=lambda text: text.strip().lower(),
        choices=BACKENDS,
        help="in any letter case (default: the accelerators' own, or the CPU's)",
    )
    parser.add_argument(
        "--num-gpus",
        "--ranks",
        dest="ranks",
        type=int,
        metavar="N",
        help="ranks on each machine (default: one per accelerator, or 4 CPU ranks)",
    )
    parser.add_argument("--num-machines", type=int, default=1, metavar="N", help="(default: 1)")
    parser.add_argument(
        "--machine-rank", type=int, default=0, metavar="N", help="this machine's number, from 0"
    )
    parser.add_argument(
        "--dist-url",
        default="auto",
        metavar="tcp://HOST:PORT",
        help="where machine 0 listens (default: a free port on loopback)",
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=10.0,
        metavar="SECONDS",
        help="for the machines to arrive, and for each step (default: %(default)g)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object at the end")
    parser.add_argument("--verbose", action="store_true", help="show the backend's log on stderr")
    parser.set_defaults(refuse=parser.error)


def seconds(text: str) -> float:
    value = float(text.strip().removesuffix("s"))
    if not 0 < value <= 3600:
        raise ArgumentTypeError(f"{text} is not between 0 and 3600 seconds")
    return value


def run(args: Namespace) -> int:
    try:
        spec = _spec(args)
    except ValueError as error:
        args.refuse(str(error))
    report = Report(quiet=args.json)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with _machine(spec, args.verbose, log) as events:
            silence = _relay(events, report, spec)
        if report.ok is None:
            log.seek(0)
            report.fail(silence + "".join(f"\n{line}" for line in log.read().splitlines()[-5:]))
    if args.json:
        print(json.dumps(report.data, indent=2))
    return 0 if report.ok else 1


def _spec(args: Namespace) -> dict[str, Any]:
    machines, machine = args.num_machines, args.machine_rank
    if machines < 1:
        raise ValueError(f"--num-machines must be at least 1, not {machines}.")
    if not 0 <= machine < machines:
        raise ValueError(
            f"with --num-machines {machines}, --machine-rank runs from 0 to {machines - 1}, "
            f"so it cannot be {machine}."
        )
    host, port = _address(args.dist_url.strip(), machines)
    return {
        "backend": args.backend,
        "ranks": None if args.ranks is None else limits.check_ranks(args.ranks, forks()),
        "machines": machines,
        "machine": machine,
        "url": args.dist_url,
        "host": host,
        "port": port,
        "timeout": args.timeout,
        "fork": forks(),
    }


def _address(text: str, machines: int) -> tuple[str, int]:
    if text.lower() == "auto":
        if machines > 1:
            raise ValueError("several machines need --dist-url tcp://HOST:PORT, naming machine 0.")
        return "127.0.0.1", 0
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "://" in text else f"tcp://{text}")
        if url.scheme == "tcp" and url.port and url.hostname not in (None, "0.0.0.0", "::"):
            return str(url.hostname), url.port
    raise ValueError(f"--dist-url must be tcp://HOST:PORT with machine 0's address, not {text!r}.")


@contextlib.contextmanager
def _machine(spec: dict[str, Any], verbose: bool, log: IO[str]) -> Iterator[IO[bytes]]:
    """Start the process that does the work. Afterwards nothing of it is left."""
    logging = {k: v for backend in BACKENDS.values() for k, v in backend.verbose.items()}
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "rankbook._engine.check_main", json.dumps(spec)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if verbose else log,
        env=(logging | {"TORCH_CPP_LOG_LEVEL": "INFO"} if verbose else {}) | os.environ,
        start_new_session=True,
    )
    assert process.stdin
    assert process.stdout
    with process.stdin, process.stdout:
        try:
            yield process.stdout
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            # A process that is stuck in a driver cannot even be killed.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)


def _relay(events: IO[bytes], report: Report, spec: dict[str, Any]) -> str:
    """Pass events on until there are no more. Returns what to say if the last was not the end."""
    patience, pending = LOADING, b""
    deadline = time.monotonic() + patience
    try:
        while select.select([events], [], [], max(deadline - time.monotonic(), 0))[0]:
            if not (data := events.read(1 << 16)):
                return "The check's own process ended early."
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                event: Event = json.loads(line)
                if event["event"] == "lost":
                    return _lost(report, spec, event["text"])
                if event["event"] == "step":
                    patience = event["seconds"] + MARGIN
                deadline = time.monotonic() + patience
                report.take(event)
    except KeyboardInterrupt:
        return "Interrupted."
    return _lost(report, spec, f"no answer for {patience:g} s")


def _lost(report: Report, spec: dict[str, Any], why: str) -> str:
    if report.stage == "loading":
        return f"torch did not load ({why}). Try: python -c 'import torch'"
    if not report.data["versions"]:
        return f"torch did not finish counting the devices ({why}). See whether their driver works."
    if not spec["machine"]:
        return f"The check's own store stopped working ({why}). Try again with --verbose."
    if report.data["machines"]:
        return f"Lost contact with machine 0 ({why}). See what the check printed there."
    return (
        f"What listens at {spec['url']} did not answer as machine 0 would ({why}).\n"
        "See what the check printed there. If another program has that port, choose a new one."
    )
