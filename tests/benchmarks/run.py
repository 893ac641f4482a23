"""Measure rankbook beside its peers in real Jupyter kernels, on Linux. Exits 1 on a missed target.

Each figure is the median of the rounds, with the least and the greatest in brackets.
"""

import argparse
import importlib.util
import platform
import sys
import time
from collections import defaultdict
from importlib.metadata import version
from statistics import median

import psutil
from contenders import PEER
from sections import SECTIONS

from rankbook._cluster.limits import cores

WITH_PEER = {"four", "eight", "ddp"}


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values):
    text = number(median(values))
    return f"{text} [{number(min(values))}–{number(max(values))}]" if len(values) > 1 else text


def report(readings):
    """Print one measure from its reading in each round. True if it meets its target."""
    measure, unit, names, at_most, at_least = readings[0]
    columns = {name: [reading.values[name] for reading in readings] for name in names}
    ours, *others = map(median, columns.values())
    figure, sign = (ours / others[0], "×") if others else (ours, "")
    met = at_least <= figure <= at_most
    target = f"{at_least:g} to {at_most:g}{sign}" if at_least else f"≤ {at_most:g}{sign}"
    print(f"{'met' if met else 'MISSED':6}  {figure:6.2f}{sign:1}  {target:12}  {measure} ({unit})")
    parts = [f"{name} {spread(values)}" for name, values in columns.items()]
    if len(others) > 1:
        parts[-1] += f" ({ours / others[-1]:.2f}×)"
    print(f"{'':33}{';  '.join(parts)}", flush=True)
    return met


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:8} {section.__doc__}" for name, section in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", help="from the list below (default: all)")
    parser.add_argument("--repeat", type=int, default=3, help="rounds (default: %(default)s)")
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

    print(", ".join(f"{package} {version(package)}" for package in packages))
    print(
        f"Python {platform.python_version()}, {platform.machine()}, {cores()} cores, "
        f"{psutil.cpu_percent(0.5):.0f}% busy before the start; rounds: {args.repeat}"
    )
    began, verdicts = time.monotonic(), []
    for name in names:
        print(f"\n{name}: {SECTIONS[name].__doc__}", flush=True)
        by_measure = defaultdict(list)
        for _ in range(args.repeat):
            for reading in SECTIONS[name]():
                by_measure[reading.measure].append(reading)
        verdicts += map(report, by_measure.values())
    print(f"\n{sum(verdicts)} of {len(verdicts)} targets met, in {time.monotonic() - began:.0f} s.")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
