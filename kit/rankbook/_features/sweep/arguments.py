"""Reads a sweep's arguments as people type them."""

import operator
import re
from collections.abc import Iterable
from typing import Any

Sizes = int | str | Iterable[int | str]

ITEM_SIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
ITEM_SIZES |= {"int64": 8, "int32": 4, "int8": 1, "uint8": 1}
_ALIASES = {"double": "float64", "float": "float32", "half": "float16", "long": "int64"}
_ALIASES |= {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_SIZE = re.compile(r"(\d+(?:\.\d+)?(?:e\d\d?)?) *(?:([kmgt])i?)?b?")


def parse_sizes(sizes: Sizes) -> list[int]:
    found: set[int] = set()
    for item in several("sizes", sizes):
        first, *rest = map(_size, re.split(r"\.\.+|(?<=\w) *(?:[-–:]|to) *", str(item), maxsplit=1))
        size, last = sorted([first, *rest] if rest else [first, first])
        while size < last:
            found.add(size)
            size *= 4
        found.add(last)
    return sorted(found)


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().lower().replace("_", ""))
    size = match and int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    if not size:
        raise ValueError(
            f'{text.strip()!r} is not a size in bytes. Try 4096, "1K", "64MiB" or "1K..64M".'
        )
    return size


def several(what: str, given: Any) -> list[Any]:
    if isinstance(given, str) and what != "using":
        given = [part for part in given.split(",") if part.strip()]
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not items:
        raise ValueError(f"`{what}` is empty. Give at least one, or leave it out.")
    return items


def parse_dtype(given: object) -> str:
    name = str(getattr(given, "__name__", given)).strip().lower().rpartition(".")[2]
    if (name := _ALIASES.get(name, name)) not in ITEM_SIZES:
        raise ValueError(f"A sweep has no dtype {given!r}. Choose from {', '.join(ITEM_SIZES)}.")
    return name


def function_name(given: object) -> str:
    if not isinstance(given, str):
        name = getattr(given, "__name__", "my_all_reduce")
        raise TypeError(
            f'`using` takes the name of a function on the ranks, such as "{name}". '
            "Define or import it in a %%px cell."
        )
    return given.strip()


def positive(what: str, given: Any) -> int:
    if not hasattr(given, "__index__") or given < 1:
        raise ValueError(f"{what} must be a whole number of at least 1, not {given!r}.")
    return operator.index(given)
