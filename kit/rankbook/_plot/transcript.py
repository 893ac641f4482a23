"""Lays out what the ranks printed and displayed."""

from collections.abc import Mapping
from typing import Any

from rankbook._core.protocol import Output
from rankbook._core.text import alike, ranks_label

MAX_LINE_LENGTH = 2000


def by_rank(outputs: Mapping[int, list[Output]], max_lines: int) -> list[Output]:
    """Labelled pieces in rank order, with what several ranks have in common given once."""
    blocks: list[Output] = []
    for stream in ("stdout", "stderr"):
        pieces = {rank: _pieces(items, stream, max_lines) for rank, items in outputs.items()}
        for ranks in alike({rank: repr(each) for rank, each in pieces.items() if each}).values():
            label = f"[{ranks_label(ranks)}]"
            first, *rest = pieces[ranks[0]]
            if not isinstance(first, str):
                rest = [f"{label}\n", first, *rest]
            elif rest or first.count("\n") > 1:
                rest = [f"{label}\n{first}", *rest]
            else:
                rest = [f"{label} {first}"]
            blocks += [(stream if isinstance(piece, str) else "display", piece) for piece in rest]
    return blocks


def _pieces(items: list[Output], stream: str, max_lines: int) -> list[Any]:
    """One rank's runs of text, and between them its rich displays, which go with stdout."""
    pieces: list[Any] = []
    for kind, value in items:
        if kind == stream:
            pieces.append(value)
        elif kind == "clear":
            pieces.clear()
        elif stream != "stdout":
            continue
        elif kind == "skipped":
            pieces.append(f"… {value:,} earlier characters left out …\n")
        elif kind == "display" and {*value["data"]} == {"text/plain"} and not value["transient"]:
            pieces.append(value["data"]["text/plain"] + "\n")
        elif kind == "display":
            pieces.append(value)
        elif kind == "update":
            same = [isinstance(p, dict) and p["transient"] == value["transient"] for p in pieces]
            pieces = [value if match else p for p, match in zip(pieces, same, strict=True)]
            pieces += [] if any(same) else [value]
    merged: list[Any] = []
    for piece in pieces:
        if isinstance(piece, dict):
            merged.append({"data": piece["data"], "metadata": piece["metadata"]})
        elif merged and isinstance(merged[-1], list):
            merged[-1].append(piece)
        else:
            merged.append([piece])
    return [_tidy("".join(p), max_lines) if isinstance(p, list) else p for p in merged]


def _tidy(text: str, max_lines: int) -> str:
    """As a terminal would leave it, cut to size."""
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    if len(lines) > max_lines:
        head, tail = max_lines // 4, max_lines - max_lines // 4
        left_out = f"… {len(lines) - max_lines:,} lines left out …"
        lines = [*lines[:head], left_out, *lines[-tail:]]
    lines = [line.rstrip("\r").rpartition("\r")[2].replace("\x1b[A", "") for line in lines]
    cut = [
        line if len(line) <= MAX_LINE_LENGTH else f"{line[:MAX_LINE_LENGTH]} …" for line in lines
    ]
    return "\n".join(cut) + "\n"
