"""Reads and rearranges the source of cells without running it."""

import ast
import contextlib
import re
import textwrap
import warnings
from collections.abc import Iterator

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
TOO_DEEP = (RecursionError, MemoryError)
_MAGIC = re.compile(r"^([ \t]*+)(?:([\w, ]++)= *+)?(!|%%?)(?![=\s])(.*)$", re.MULTILINE)


def parse(code: str) -> ast.Module | None:
    with contextlib.suppress(*TOO_DEEP):
        return parse_shallow(code)
    return None


def parse_shallow(code: str) -> ast.Module | None:
    """As `parse`, but code that is nested too deeply for Python raises one of `TOO_DEEP`."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(code)
    return None


def plain(code: str) -> tuple[str, list[str]]:
    """A cell as plain Python, line for line, and the IPython lines that have no equivalent."""
    if parse(code):
        return code, []
    lost = []

    def translate(found: re.Match[str]) -> str:
        margin, target, sign, rest = found.groups()
        magic, _, argument = rest.partition(" ")
        assign = f"{margin}{target.rstrip()} = " if target else margin
        if sign == "!" and not target and not re.search(r"[{$]", rest):
            return f"{margin}__import__('os').system({rest!r})"
        if magic == "time" and sign != "!":
            return assign + argument.strip()
        lost.append(found[0].strip())
        return f"{assign}None  # Left out: {sign}{rest}"

    return _MAGIC.sub(translate, textwrap.dedent(code)), lost


def nodes(code: str) -> Iterator[ast.AST]:
    if tree := parse(code) or parse(plain(code)[0]):
        yield from ast.walk(tree)


def imports(code: str) -> Iterator[str]:
    """The top-level packages and modules that the code imports."""
    for node in nodes(code):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def uses(code: str, name: str) -> bool:
    return any(isinstance(node, ast.Name) and node.id == name for node in nodes(code))


def assigned(code: str) -> set[str]:
    """The names that it binds by assignment, in any scope."""
    names = (node for node in nodes(code) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}


def inside_strings(code: str) -> set[int]:
    """The numbers of the lines that continue a string."""
    return {
        line
        for node in nodes(code)
        if isinstance(node, ast.Constant | ast.JoinedStr)
        for line in range(node.lineno + 1, (node.end_lineno or 0) + 1)
    }


def indent(code: str) -> str:
    kept = inside_strings(code)
    lines = enumerate(code.split("\n"), 1)
    return "\n".join(f"    {text}" if text and n not in kept else text for n, text in lines)


def first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])


def head(code: str, marked: tuple[int, ...]) -> str:
    """The statements of a failed cell that came before the one in which it failed."""
    tree = parse(plain(code)[0])
    body = [node for node in (tree.body if tree else []) if not isinstance(node, DEFINITIONS)]
    failed = [s for s in body if any(s.lineno <= n <= (s.end_lineno or 0) for n in marked)]
    # It failed within a function: stop at the first statement that could have called one.
    failed = failed or [s for s in body if any(map(_calls_the_user, ast.walk(s)))]
    return "\n".join(code.split("\n")[: failed[0].lineno - 1]).rstrip() if failed else ""


def _calls_the_user(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and not ast.unparse(node.func).startswith("torch.")


def literal(text: str) -> str:
    """A string literal that keeps the lines of `text` readable where it can."""
    for quotes in ('"""', "'''"):
        if quotes not in text and text.endswith("\n") and "\r" not in text:
            return f"r{quotes}{text}{quotes}"
    return repr(text)
