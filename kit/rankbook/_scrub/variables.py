"""Decides which environment variables' values a report includes."""

import ast
import re
from collections.abc import Iterable, Mapping

from rankbook._core import source
from rankbook._scrub import credentials

_HARMLESS = re.compile(
    # Of torch, its backends and the libraries below them.
    r"([NHR]?CCL|GLOO|TORCH|PYTORCH|TORCH(INDUCTOR|DYNAMO|ELASTIC)|TRITON|CUDA|CUBLAS|CUDNN|HIP|HSA"
    r"|ROCR|ZE|ASCEND|UCX|FI|OMP|MKL|KMP|OPENBLAS|MALLOC)_\w+|\w+_VISIBLE_DEVICES"
    # Of a launcher.
    r"|MASTER_(ADDR|PORT)|((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME"
    # Of Python and the system.
    r"|PYTHON(PATH|HASHSEED|BREAKPOINT|WARNINGS|IOENCODING)|PATH|LD_(LIBRARY_PATH|PRELOAD)|LANG"
    r"|LC_\w+|TZ|TERM|SHELL|(OLD)?PWD|HOME|USER|LOGNAME|HOSTNAME|TMPDIR|VIRTUAL_ENV|CONDA_PREFIX|_"
    # Switches that are words.
    r"|MPLBACKEND|WANDB_MODE|TRANSFORMERS_VERBOSITY|ACCELERATE_MIXED_PRECISION"
)
_SWITCH = re.compile(
    r"(?i)|[01]|true|false|yes|no|on|off|none|auto|(en|dis)abled?|debug|info|warn(ing)?|error"
)
_SMALL_NUMBER = re.compile(r"(?i)[-+]?(\d{1,5}|\d{,3}\.\d{1,5})(e[-+]?\d\d?)?")


def is_harmless(name: str, value: str) -> bool:
    if _SWITCH.fullmatch(value.strip()):
        return True
    if name != "PWD" and credentials.may_name_a_secret(name):
        return False
    if _HARMLESS.fullmatch(name):
        return "://" not in value
    return bool(_SMALL_NUMBER.fullmatch(value.strip()))


def looks_secret(name: str, value: str) -> bool:
    """Of a variable that is not harmless."""
    return (
        credentials.names_a_secret(name)
        or (credentials.may_name_a_secret(name) and len(value) >= 8)
        or (credentials.looks_random(value) and not value.startswith("/"))
        or bool(re.search(r"://[^/]*(@|/.)", value))
    )


def asked_for(names: str | Iterable[str], given: Mapping[str, str]) -> list[str]:
    """The names as the user typed them, checked against the variables that the lab was given."""
    if isinstance(names, bool | Mapping):
        raise TypeError('env= takes the names of the variables to include, as in env=["DATA_DIR"].')
    typed = [names] if isinstance(names, str) else map(str, names)
    found = [name for text in typed for name in re.findall(r"[^,\s]+", text)]
    if unknown := [name for name in found if name not in given]:
        raise ValueError(
            f"A report includes only variables that the ranks were started with, and {unknown[0]} "
            f"is not among them ({', '.join(given) or 'there are none'})."
        )
    return found


def lacking(names: Iterable[str]) -> str:
    return f"The values of these environment variables are not included: {', '.join(names)}."


def choices(code: str) -> set[str]:
    """The plain words that the code chooses among, such as "bf16" in `if precision == "bf16"`."""
    options: list[ast.AST | None] = []
    for node in source.nodes(code):
        match node:
            case ast.Compare():
                for side in (node.left, *node.comparators):
                    options += getattr(side, "elts", [side])
            case ast.Dict():
                options += node.keys
            case ast.MatchValue():
                options.append(node.value)
            case ast.Call(func=ast.Attribute(attr="get" | "getenv")):
                options += node.args[1:]
    words = (str(option.value) for option in options if isinstance(option, ast.Constant))
    return {word for word in words if re.fullmatch(r"(?a)[^\W\d]{1,16}\d{,2}", word)}
