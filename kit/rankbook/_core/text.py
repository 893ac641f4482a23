"""The wording that messages and figures share."""

import contextlib
import linecache
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence, Sized
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

from rankbook._core.records import BATCHED, Call, Via

_STAGES = {"wrapping": "while wrapping the model", "forward": "during forward"}
_SINGULAR = {
    "are": "is",
    "were": "was",
    "have": "has",
    "call": "calls",
    "make": "makes",
    "wait": "waits",
}
_MOST_PARTS = 16
Key = TypeVar("Key", bound=Hashable)


def alike(keys: Mapping[int, Key]) -> dict[Key, list[int]]:
    """Ranks gathered by what they have in common, in order of the lowest."""
    groups: dict[Key, list[int]] = defaultdict(list)
    for rank in sorted(keys):
        groups[keys[rank]].append(rank)
    return groups


def odd_ones(keys: Mapping[int, Key]) -> tuple[int, ...]:
    """The ranks outside the majority, or all of them where there is none."""
    largest = max(alike(keys).values(), key=len)
    majority = largest if len(keys) > len(largest) > len(keys) / 2 else []
    return tuple(rank for rank in sorted(keys) if rank not in majority)


def ranks_label(ranks: Iterable[int]) -> str:
    """'rank 2', 'ranks 0, 2' or 'ranks 0–3, 7'. A very long list is cut short."""
    ordered = sorted(set(ranks))
    parts: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]}–{run[-1]}"] if len(run) > 2 else run
    if len(parts) > _MOST_PARTS:
        if len({b - a for a, b in pairwise(ordered)}) == 1:
            return f"ranks {parts[0]}, {parts[1]}, {parts[2]}, …, {parts[-1]}"
        rest = sum(rank > int(parts[3].rpartition("–")[2]) for rank in ordered)
        return f"ranks {', '.join(parts[:4])} and {rest:,} more"
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(parts)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def agree(verb: str, ranks: Sized) -> str:
    """A verb, given in the plural, in the form that goes with `ranks_label(ranks)`."""
    return _SINGULAR.get(verb, verb) if len(ranks) == 1 else verb


def listed(names: Sequence[str], most: int) -> str:
    rest = len(names) - most
    return ", ".join(names) if rest < 2 else f"{', '.join(names[:most])} and {rest} more"


def bytes_label(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024 or unit == "GiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def columns(rows: Sequence[Sequence[object]], right: Container[int] = ()) -> str:
    """Rows as aligned lines. The columns in `right` are flush right."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    forms = [f"{{!s:{'>' if n in right else '<'}{width}}}" for n, width in enumerate(widths)]
    return "\n".join("  ".join(forms).format(*row).rstrip() for row in rows)


def duration_label(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def tensor_label(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def group_label(call: Call) -> str:
    if call.mesh_dim:
        return f"the {call.mesh_dim} group of {ranks_label(call.members)}"
    if call.group == "default":
        return "the default group"
    return f"the group of {ranks_label(call.members)}"


def module_label(call: Call) -> str:
    """The model's own name stands for its outermost module."""
    if call.module and call.module.isdigit() and call._model:
        return f"{call._model}[{call.module}]"
    return call.module or call._model


def call_label(call: Call) -> str:
    """'all_reduce(float32[4], SUM) in layers.0.wo during forward'."""
    words = [op_label(call)]
    if call.parameters:
        words.append(f"for {listed(call.parameters, 2)}")
    elif module := module_label(call):
        words.append(f"{'for' if call._unit else 'in'} {module}")
    if call.phase and not (call._via.backward or call._via.stage == "forward"):
        words.append(
            "during the optimizer's step" if call.phase == "optimizer" else f"during {call.phase}"
        )
    if call._microbatch is not None:
        words.append(f"of microbatch {call._microbatch}")
    if call.thread != "MainThread":
        words.append(f"on {call.thread}")
    return " ".join(words)


def op_label(call: Call) -> str:
    """'all_reduce(float32[4], SUM)', or the same in the terms of whoever made it for the user."""
    details = [tensor_label(call.dtype, call.shape)] if call.dtype else []
    if call.reduce_op:
        details.append(call.reduce_op)
    if call.root is not None:
        details.append(f"{'dst' if call.op in ('reduce', 'gather') else 'src'}={call.root}")
    if call.op in ("send", "recv"):
        peer = "any" if call.peer is None else call.peer
        details.append(f"{'dst' if call.op == 'send' else 'src'}={peer}")
        if tag := call._sequence.channel.tag:
            details.append("in a batch" if tag == BATCHED else f"tag={tag}")
    if call.op == "all_to_all" and (splits := call.splits or call._splits):
        details.append(f"sends {_numbers(splits[0])}, expects {_numbers(splits[1])}")
    if call.op in ("new_group", "split_group"):
        details.append(_numbers(call.members))
    if call._via:
        return _on_behalf(call._via, call.op) + (f" ({', '.join(details)})" if details else "")
    return f"{call.op}({', '.join(details)})"


def _numbers(values: Sequence[int]) -> str:
    return f"[{listed([*map(str, values)], 8 if len(values) > 32 else 32)}]"


def _on_behalf(via: Via, op: str) -> str:
    maker = f"{via.function}'s" if via.function else via.library
    words = maker, "gradient" * (via.stage == "gradient"), op, _STAGES.get(via.stage)
    return " ".join(filter(None, [*words, "during backward" * via.backward]))


class Screen(NamedTuple):
    """Where a px cell's code is shown: the notebook cell's number, and the lines above it."""

    number: int
    above: int


# By the cell's file name. Like `linecache`, the notebook and every rank each have their own.
SCREENS: dict[str, Screen] = {}
# The file of code that is typed at a debugger's prompt.
TYPED = "<stdin>"


def remember_cell(file: str, code: str, screen: Screen | None) -> None:
    # With no modification time, linecache keeps the entry although there is no such file.
    linecache.cache[file] = len(code), None, code.splitlines(keepends=True), file
    if screen:
        SCREENS[file] = screen


def screen_line(file: str, line: int) -> int:
    """Records count from a px cell's first line of code, and the screen from its `%%px`."""
    return line + SCREENS[file].above if file in SCREENS else line


def file_label(file: str) -> str:
    if file in SCREENS:
        return f"cell [{SCREENS[file].number}]"
    if "ipykernel_" in file or file.startswith("<ipython-input"):
        return "a notebook cell"
    with contextlib.suppress(OSError):  # The working directory may have been deleted.
        file = file.removeprefix(f"{Path.cwd()}/")
    return file.strip("<>")


def line_label(file: str, line: int, cell: str = "") -> str:
    """'line 6: dist.all_reduce(loss)', with the file named unless it is the px cell `cell`.

    Cells are kept in `linecache` under names such as '<px cell 3>'.
    """
    if not line:
        return ""
    if file == TYPED:
        return "typed at the prompt"
    place = f"line {screen_line(file, line)}"
    if file != cell or not file.startswith("<"):
        place = f"{file_label(file)}, {place}"
    linecache.checkcache(file)
    source = linecache.getline(file, line).strip()
    return f"{place}: {source if len(source) <= 100 else source[:99] + '…'}" if source else place
