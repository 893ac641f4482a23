"""Tells from its source whether a script needs a GPU, or has a path of its own for the CPU.

A script that asks `torch.cuda.is_available()` may do so to give up or to choose the CPU. On a CPU
lab, the first kind is told yes and the second no.
"""

import ast
import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

MAX_FILES = 300
_QUERY = re.compile(
    r"(cuda|xpu|npu|accelerator)\.(is_available|device_count)$|is_[nxh]ccl_available$"
)
_GPU = re.compile(r"(?i)(.*[,:=])?([nxh]ccl|(cuda|xpu|npu)(:\d*)?)")
_CPU = re.compile(r"(?i)(.*=)?(cpu|gloo)")
_GPU_CALLS = ("cuda", "set_device", "set_device_index", "current_accelerator")


def needs_gpu(tree: ast.Module, file: Path, root: Path, arguments: Iterable[str]) -> bool:
    """`root` is the folder from which the script imports its own modules."""
    trees, words = _with_local_imports(tree, file, root), list(arguments)
    nodes = [node for each in trees for node in ast.walk(each)]
    answers = _answers(nodes)
    tests = (ast.If, ast.IfExp, ast.Assert)
    asking = [node for node in nodes if isinstance(node, tests) and _asks(node.test, answers)]
    mains = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "main"]
    in_main = {statement for main in mains for statement in main.body}
    if any(_gives_up(node, returning=node in in_main) for node in asking):
        return True
    texts = [_text(part) for node in asking for part in ast.walk(node)]
    if any(map(_CPU.fullmatch, texts)):
        return False
    if any(map(_GPU.fullmatch, words)):
        return True
    return not any(map(_CPU.fullmatch, words)) and any(_names_gpu(each, answers) for each in trees)


def _with_local_imports(tree: ast.Module, file: Path, root: Path) -> list[ast.Module]:
    found, seen = [(file, tree)], {file}
    for importer, code in found:
        for path in _imported(code, importer, root):
            if path not in seen and len(found) < MAX_FILES:
                seen.add(path)
                with contextlib.suppress(OSError, SyntaxError, ValueError):
                    found.append((path, ast.parse(path.read_bytes())))
    return [code for _, code in found]


def _imported(tree: ast.Module, file: Path, root: Path) -> Iterator[Path]:
    """Every file that an import may mean."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                path = file.parents[level - 1] if 0 < level <= len(file.parents) else root
                for part in filter(None, f"{module}.{alias.name}".split(".")):
                    path /= part
                    yield from (path / "__init__.py", path.with_name(f"{part}.py"))


def _answers(nodes: list[ast.AST]) -> set[str]:
    """The names of the variables and functions that say whether there are GPUs, or how many."""
    values: list[tuple[ast.expr | str, ast.expr | None]] = []
    for node in nodes:
        if isinstance(node, ast.Assign):
            values += [(target, node.value) for target in node.targets]
        elif isinstance(node, ast.AnnAssign):
            values.append((node.target, node.value))
        elif isinstance(node, ast.FunctionDef):
            values += [(node.name, end.value) for end in node.body if isinstance(end, ast.Return)]
    names: set[str] = set()
    while new := {_name(target) for target, value in values if _asks(value, names)} - names - {""}:
        names |= new
    return names


def _name(node: ast.AST | str) -> str:
    return node if isinstance(node, str) else getattr(node, "id", getattr(node, "attr", ""))


def _asks(node: ast.AST | None, answers: set[str]) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr=name)):
            return bool(_QUERY.search(f"{_name(owner)}.{name}")) or name in answers
        case ast.Call(func=inner) | ast.UnaryOp(operand=inner) | ast.NamedExpr(value=inner):
            return _asks(inner, answers)
        case ast.BoolOp() | ast.Compare():
            return any(_asks(part, answers) for part in ast.iter_child_nodes(node))
    return node is not None and _name(node) in answers


def _gives_up(node: ast.If | ast.IfExp | ast.Assert, *, returning: bool) -> bool:
    if not isinstance(node, ast.If):
        return isinstance(node, ast.Assert)
    # `if args.cuda and not available: raise` only refuses a choice that was not made.
    if isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And) and not node.orelse:
        return False
    for statement in (*node.body, *node.orelse):
        match statement:
            case ast.Raise():
                return True
            case ast.Expr(ast.Call(func=called)) if _name(called) in ("exit", "quit"):
                return True
            case ast.Return() if returning:
                return True
    return False


def _text(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _names_gpu(node: ast.AST, answers: set[str]) -> bool:
    """Whatever it is given: not as one of several choices, and not under a test for a GPU."""
    if isinstance(node, ast.IfExp | ast.Compare | ast.List | ast.Set | ast.Try):
        return False
    if isinstance(node, ast.If) and (
        _asks(node.test, answers) or re.search("(?i)cuda|gpu|[nxh]ccl", ast.unparse(node.test))
    ):
        return False
    if isinstance(node, ast.Call) and _name(node.func) in _GPU_CALLS:
        return True
    # On the CPU, torch turns these off by itself.
    if isinstance(node, ast.Call) and _name(node.func) in ("autocast", "GradScaler"):
        return False
    children = ast.iter_child_nodes(node)
    return bool(_GPU.fullmatch(_text(node))) or any(_names_gpu(each, answers) for each in children)
