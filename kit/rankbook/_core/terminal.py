"""What the commands share: reading what people type, and answering them."""

import contextlib
import re
from argparse import ArgumentTypeError
from typing import TextIO

DAY = 86_400


class CannotRunError(Exception):
    """Says why, for the user. The command exits with 2."""


def say(text: str, file: TextIO | None = None) -> None:
    """Control characters are replaced: a stranger's report must not steer the terminal."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text), file=file, flush=True)


def name(text: str) -> str:
    return text.strip().lower()


def count(text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise ArgumentTypeError(f"{text!r} is not a whole number from 1")


def seconds(text: str, most: int = DAY) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (value := float(name(text).removesuffix("s"))) <= most:
            return value
    raise ArgumentTypeError(f"{text!r} is not a number of seconds between 0 and {most}")
