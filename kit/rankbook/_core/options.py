"""The options of a cell, each of which a feature acts on.

A field here is a flag of the px magics and an argument of `lab.run`, and bug reports keep it.
"""

import ast
import os
import re
import shlex
from dataclasses import dataclass, field, fields
from typing import Any

MAX_STEPS = 1000
_SCRIPT = re.compile(r"""(?i)("[^"\n]+\.py"|'[^'\n]+\.py'|[^\s"'=(]+\.py)([ :][^\n]*)?""")


def _option(summary: str) -> bool:
    return field(default=False, metadata={"summary": summary})


def _setting(default: Any, word: str, summary: str) -> Any:
    return field(default=default, metadata={"word": word, "summary": summary})


@dataclass(frozen=True)
class CellOptions:
    show: bool = _option("draw the tensors before and after each collective")
    memory: bool = _option("draw each rank's memory curves")
    timeline: bool = _option("draw the calls on one clock")
    traffic: bool = _option("draw the calls' bytes and time by mesh dimension and module")
    audit: bool = _option("compare what the ranks compute with what one process would")
    # Each of these turns the audit on.
    compare: tuple[str, ...] = _setting((), "NAME", "audit this variable or expression too")
    reference: str = _setting("", "FILE", "audit against this script, or this code in quotes")
    against: int = _setting(1, "N", "audit against this many ranks, and not one")
    steps: int = _setting(20, "N", "audit this many steps, and not 20")

    @classmethod
    def of(cls, **given: Any) -> "CellOptions":
        """From arguments as people type them. `audit` may itself name the values to compare."""
        if unknown := [name for name in given if name not in _ABOUT]:
            hint = " For fresh ranks, call lab.restart() first." * ("fresh" in unknown)
            raise TypeError(
                f"There is no option {unknown[0]}=. Besides on, check and timeout, a run takes "
                f"{', '.join(_ABOUT)}.{hint}"
            )
        given = {name: value for name, value in given.items() if value is not None}
        names = _names(given.pop("compare", ()))
        if not isinstance(given.get("audit", False), bool | int):
            names, given["audit"] = _names(given["audit"]) + names, True
        if isinstance(given.get("reference"), os.PathLike):
            given["reference"] = shlex.quote(os.fspath(given["reference"]))
        if not isinstance(given.get("reference", ""), str):
            raise TypeError("reference= takes code as a string, or the path of a script.")
        for name in given.keys() & {"against", "steps"}:
            if type(given[name]) is not int or not 0 < given[name] <= MAX_STEPS:
                limit = f" to {MAX_STEPS:,}" * (name == "steps")
                raise ValueError(
                    f"{name} must be a whole number from 1{limit}, not {given[name]!r}."
                )
        given["compare"] = tuple(dict.fromkeys(names))
        given["reference"] = given.get("reference", "").replace("\r\n", "\n")
        if any(map(given.get, SETTINGS)):
            given["audit"] = True
        return cls(**given)

    @property
    def reference_script(self) -> bool:
        """Whether the reference names a script, perhaps with arguments, and is not code."""
        return bool(_SCRIPT.fullmatch(self.reference.strip()))

    def chosen(self) -> list[str]:
        return [name for name in SUMMARIES if getattr(self, name)]

    def flags(self) -> list[str]:
        """As they are typed after a px magic."""
        typed = [f"--{name}" for name in self.chosen()]
        typed += [
            f"--compare {name if name.isidentifier() else repr(name)}" for name in self.compare
        ]
        changed = [n for n in SETTINGS if n != "compare" and getattr(self, n) != getattr(PLAIN, n)]
        return typed + [f"--{name} {getattr(self, name)!r}" for name in changed]


def _names(given: Any) -> list[str]:
    """Each item is an expression, or several with commas between them."""
    names: list[str] = []
    for text in given if isinstance(given, list | tuple | set) else [given]:
        if not isinstance(text, str):
            kind = type(text).__name__
            raise TypeError(f'Name a value to compare with a string, such as "loss", not a {kind}.')
        try:
            tree = ast.parse(text.strip(), mode="eval").body
        except SyntaxError:
            raise ValueError(f"{text!r} is not a name or an expression to compare.") from None
        names += map(ast.unparse, tree.elts if isinstance(tree, ast.Tuple | ast.List) else [tree])
    return names


_ABOUT = {each.name: each.metadata for each in fields(CellOptions)}
# The switches, and the options that take a value, each with a word for that value.
SUMMARIES: dict[str, str] = {n: about["summary"] for n, about in _ABOUT.items() if len(about) == 1}
SETTINGS = {n: (about["word"], about["summary"]) for n, about in _ABOUT.items() if len(about) > 1}
PLAIN = CellOptions()
