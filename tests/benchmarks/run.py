"""Measure rankbook beside its peers in real Jupyter kernels, on Linux. Exits 1 on a missed target.

A figure from several rounds is their median, with the least and the greatest in brackets.
"""

import argparse
import compileall
import importlib.util
import platform
import sys
import time
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import psutil
from contenders import PEER
from readings import report
from sections import ROUNDS, SECTIONS

import rankbook
from rankbook._cluster.limits import cores

WITH_PEER = {"four", "eight", "ddp"}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:8} {section.__doc__}" for name, section in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", help="from the list below (default: all)")
    parser.add_argument("--repeat", type=int, default=1, help="times the usual rounds")
    args = parser.parse_args()
    names = args.sections or list(SECTIONS)
    if unknown := [name for name in names if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if args.repeat < 1:
        parser.error(f"--repeat must be at least 1, not {args.repeat}")
    packages = ["rankbook", "torch", "ipyparallel"]
    if WITH_PEER & {*names}:
        sys.path.append(str(PEER))
        if not importlib.util.find_spec("jupyter_distributed"):
            command = f"pip install --no-deps --target {PEER} jupyter-distributed==0.1.1"
            parser.error(f"the peer is missing: {command}")
        packages.append("jupyter-distributed")

    # As pip has done for the peers. Under PYTHONDONTWRITEBYTECODE, each start would compile it.
    compileall.compile_dir(Path(rankbook.__file__).parent, quiet=2)
    print(", ".join(f"{package} {version(package)}" for package in packages))
    print(
        f"Python {platform.python_version()}, {platform.machine()}, {cores()} cores, "
        f"{psutil.cpu_percent(0.5):.0f}% busy before the start"
    )
    began, verdicts = time.monotonic(), []
    for name in names:
        print(f"\n{name}: {SECTIONS[name].__doc__}", flush=True)
        by_measure, since = defaultdict(list), time.monotonic()
        for _ in range(args.repeat * ROUNDS.get(name, 1)):
            for reading in SECTIONS[name]():
                by_measure[reading.measure].append(reading)
        verdicts += (met for met in map(report, by_measure.values()) if met is not None)
        print(f"({time.monotonic() - since:.0f} s)")
    print(f"\n{sum(verdicts)} of {len(verdicts)} targets met, in {time.monotonic() - began:.0f} s.")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
