"""Finds the line behind a collective in a graph of torch.compile.

The user's frame stays on the function's first line while the graph runs. Dynamo's own graph knows
each node's lines, whatever the backend has made of it and even if that came from a cache.
"""

import contextlib
import linecache
import re
from functools import lru_cache
from types import FrameType
from typing import Any

from rankbook._core.protocol import GENERATED, Frame, is_users

_OP = re.compile(r"_c10d_functional\w*\.(\w+?)(?:_out|_)?\b")
_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')


@lru_cache(maxsize=4096)
def is_graph(file: str) -> bool:
    return file.startswith("<eval_with_key>") or bool(GENERATED.search(file))


def frames(user: FrameType, graph: FrameType, line: int) -> tuple[Frame, ...]:
    """The user's frames that were traced for this line of a graph. None, unless it is certain."""
    for name in user.f_code.co_names:
        if name.startswith("__compiled_fn") and (function := user.f_globals.get(name)):
            linecache.lazycache(graph.f_code.co_filename, graph.f_globals)
            with contextlib.suppress(AttributeError):  # A backend may keep no graph.
                return _traced(function, graph.f_code.co_filename, line)
    return ()


@lru_cache(maxsize=64)
def _traced(function: Any, file: str, line: int) -> tuple[Frame, ...]:
    found = (_OP.search(text.partition("#")[0]) for text in linecache.getlines(file))
    ops = {number: match[1] for number, match in enumerate(found, 1) if match}
    if line not in ops:
        return ()
    # Both are bound methods of dynamo's graph.
    module = (getattr(function, "zero_grad", None) or function.__wrapped__).__self__
    traces = [
        tuple(
            Frame(path, int(number), name, True)
            for path, number, name in _FRAME.findall(node.stack_trace or "")
            if is_users(path)
        )
        for node in module.graph.nodes
        if (match := _OP.search(str(node.target))) and match[1] == ops[line]
    ]
    lines = [number for number, op in ops.items() if op == ops[line]]
    # A backend adds calls of its own, as for a DTensor, and then the two do not pair up.
    return traces[lines.index(line)] if len(traces) == len(lines) else ()
