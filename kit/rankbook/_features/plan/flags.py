"""The flags that `%%plan` and `rankbook plan` share."""

import re
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-t",
        "--on",
        metavar="RANKS",
        help="the ranks to plan, such as 0,512 (default: the first and the last)",
    )
    add("--name", help="what to call the plan")
    add("--device-gib", "--device_gib", metavar="GIB", help="say whether it fits such a device")
    add("--link", help="estimate the traffic's time from a latency and bandwidth: 5us,50GB/s")
    add("--inside", metavar="LINK", help="the link inside a machine, if that is another")
    add("--speed", metavar="DEVICE", help="estimate the throughput: H100, or the peak in TFLOP/s")
    add("--efficiency", metavar="SHARE", help="of that peak, while computing (default: 0.4)")
    add("--per-machine", "--per_machine", default=8, metavar="N", help="its ranks (default: 8)")
    add("--steps", default=3, metavar="N", help="optimizer steps to run at most (default: 3)")


def tidied(words: list[str]) -> list[str]:
    """`device_gib=80` is a flag too, and a list may have spaces after its commas."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1].endswith(",") and not word.startswith("-"):
            joined[-1] += f" {word}"
        else:
            joined.append(re.sub(r"^(?=\w+=)", "--", word.removeprefix("ranks=")))
    return joined


def read(args: Namespace, variables: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `plan`. A link may be the name of one of `variables`."""
    link, inside = (variables.get(text, text) for text in (args.link, args.inside))
    if inside is not None:
        link = {"inside": inside} | ({} if link is None else {"between": link})
    names = "on", "name", "device_gib", "per_machine", "steps", "speed", "efficiency"
    return {name: getattr(args, name) for name in names} | {"link": link}


def quoted(script: str) -> str:
    """A script's name as `%pxrun` reads it, with its worker outside the quotes."""
    path, worker = re.fullmatch(r"(?s)(.*?)((?<=\.py):.*)?", script).groups("")  # type: ignore[union-attr]
    return shlex.quote(path) + worker
