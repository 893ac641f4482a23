"""Finds the line and the module behind a collective in a graph of torch.compile.

The user's frame stays on the function's first line while the graph runs. Dynamo's own graph knows
each node's lines, whatever the backend has made of it and even if that came from a cache.
"""

import contextlib
import itertools
import linecache
import re
import threading
from collections.abc import Iterable
from functools import lru_cache
from types import FrameType
from typing import Any

from rankbook._core.protocol import GENERATED, Frame, is_users

_OP = re.compile(r"_c10d_functional\w*\.(\w+?)(?:_out|_)?\b")
_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')
_ASSIGNED = re.compile(r"\s*(\w+)")
_SOURCES = re.compile(r"Source Nodes: \[(.*?)\]")
# What dynamo writes around the names of a path, as in "getattr(L['self'].layers, '0')".
_SYNTAX = re.compile(r"\b[LG]\[|\bgetattr\(|\._modules\b")

# The variable that was traced, such as "self", and then the attributes that lead to a module.
Route = tuple[str, ...]
_routes: dict[tuple[str, int, Any], Route] = {}
_reading = threading.RLock()


@lru_cache(maxsize=4096)
def is_graph(file: str) -> bool:
    return file.startswith("<eval_with_key>") or bool(GENERATED.search(file))


def frames(user: FrameType, graph: FrameType, line: int) -> tuple[Frame, ...]:
    """The user's frames that were traced for this line of a graph. None, unless it is certain."""
    if function := _compiled_function(user):
        _read_source(graph)
        with contextlib.suppress(AttributeError):  # A backend may keep no graph.
            return _traced(function, graph.f_code.co_filename, line)
    return ()


def route(graph: FrameType, stack: Iterable[FrameType]) -> Route:
    """The module that was traced for the running line of a graph, or () if that is not known.

    `stack` is the graph's frame and its callers.
    """
    file, line, function = graph.f_code.co_filename, graph.f_lineno, None
    if inductor := not file.startswith("<"):
        # Its files are shared by all graphs that come to the same code. Backward has no caller.
        callers = itertools.takewhile(lambda f: f.f_code.co_name != "backward", stack)
        if not (function := next(filter(None, map(_compiled_function, callers)), None)):
            return ()
    if (key := (file, line, function)) not in _routes:
        _routes[key] = ()
        _read_source(graph)
        with contextlib.suppress(AttributeError, KeyError):
            if inductor:
                sources = _SOURCES.search(linecache.getline(file, line - 1))
                nodes, names = _nodes(function), sources[1].split(", ") if sources else []
            else:
                assigned = _ASSIGNED.findall(linecache.getline(file, line))
                nodes, names = graph.f_locals["self"].graph.nodes, assigned[:1]
            found = {_route(node.meta) for node in nodes if node.name in names}
            _routes[key] = found.pop() if len(found) == 1 else ()
    return _routes[key]


def forget() -> None:
    _routes.clear()


def _read_source(graph: FrameType) -> None:
    """Of two threads that do so at once, as a call's and a poll's may, one would get no lines."""
    with _reading:
        linecache.getlines(graph.f_code.co_filename, graph.f_globals)


def _route(meta: dict[str, Any]) -> Route:
    stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack")
    return tuple(re.findall(r"\w+", _SYNTAX.sub(" ", [*stack.values()][-1][0]))) if stack else ()


def _compiled_function(frame: FrameType) -> Any:
    """What a frame that dynamo has rewritten calls in place of its own code."""
    names = (name for name in frame.f_code.co_names if name.startswith("__compiled_fn"))
    return next(filter(None, map(frame.f_globals.get, names)), None)


def _nodes(function: Any) -> Any:
    # Both are bound methods of dynamo's graph.
    return (getattr(function, "zero_grad", None) or function.__wrapped__).__self__.graph.nodes


@lru_cache(maxsize=64)
def _traced(function: Any, file: str, line: int) -> tuple[Frame, ...]:
    found = (_OP.search(text.partition("#")[0]) for text in linecache.getlines(file))
    ops = {number: match[1] for number, match in enumerate(found, 1) if match}
    if line not in ops:
        return ()
    traces = [
        tuple(
            Frame(path, int(number), name, True)
            for path, number, name in _FRAME.findall(node.stack_trace or "")
            if is_users(path)
        )
        for node in _nodes(function)
        if (match := _OP.search(str(node.target))) and match[1] == ops[line]
    ]
    lines = [number for number, op in ops.items() if op == ops[line]]
    # A backend adds calls of its own, as for a DTensor, and then the two do not pair up.
    return traces[lines.index(line)] if len(traces) == len(lines) else ()
