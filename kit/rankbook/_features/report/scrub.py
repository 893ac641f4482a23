"""Takes what belongs to a person or a machine out of a report.

A value is recognised once, wherever its context gives it away, and then replaced everywhere by the
same stand-in. Equal strings therefore stay equal, and different ones different.
"""

import ast
import builtins
import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from rankbook._features.report import secrets, source

T = TypeVar("T")

_STAND_INS = {
    "home path": "/home/user{}",
    "user name": "someone{}",
    "host name": "host{}.invalid",
    "address": "192.0.2.{}",
    "IPv6 address": "2001:db8::{}",
    "MAC address": "00:00:5e:00:53:{:02x}",
    "email address": "someone{}@example.com",
    "token": "SCRUBBED_{}",
}
_STAND_IN = re.compile(
    r"/home/user\d+|someone\d+(@example\.com)?|host\d+\.invalid|192\.0\.2\.\d+|2001:db8::\d+"
    r"|00:00:5e:00:53:..|SCRUBBED_\d+"
)
# Names of accounts and machines that identify nobody, and that programs use as words.
_COMMON = re.compile(
    r"(?i)root|users?|admin|ubuntu|debian|jovyan|runner|test|dev|app|guest|docker|default|main"
    r"|localhost|host|node|master|worker|server|rank|local|[cg]pu|cuda|torch|python|data|model|..?"
)


class Scrubber:
    def __init__(self, code: Iterable[str], env: Mapping[str, str]) -> None:
        # What the program says outside its strings is never touched.
        self.program = "\n".join(map(_without_strings, code))
        self.kinds: dict[str, str] = {}
        self.removed: dict[str, str] = {}
        # A word that is private, but that the program uses as a name.
        self.spared: list[str] = []
        for kind, value in secrets.of_this_machine({**os.environ, **env}):
            if self._in_program(value) and not _COMMON.fullmatch(value):
                self.spared.append(value)
            self._learn(kind, value)

    def __call__(self, value: T) -> T:
        """A copy with every string scrubbed, at any depth."""
        _map(value, self._read)
        known = sorted(self.kinds, key=len, reverse=True)
        # Messages and figures cut long lines short, perhaps in the middle of a secret.
        cuts = [re.escape(text[:8]) + r"[^\s\"']*(?=…)" for text in known if len(text) > 8]
        pattern = re.compile("|".join([*map(self._pattern, known), *cuts]) or "(?!)")
        scrubbed: T = _map(value, lambda text: pattern.sub(self._replace, text))
        return scrubbed

    def add_host(self, host: str) -> None:
        """Another machine's name."""
        for name in (host, host.partition(".")[0]):
            self._learn("host name", name)

    def account(self) -> list[str]:
        lines = []
        for value, stand_in in self.removed.items():
            kind = self.kinds[value]
            shown = f"{value[: min(len(value) // 5, 4)]}…" if kind == "token" else value
            lines.append(f'{kind} "{shown}", now {stand_in}')
        return lines

    def _pattern(self, value: str) -> str:
        if self.kinds[value] == "token" and len(value) >= 12:
            return re.escape(value)
        # A whole word, which may follow an escape such as \n.
        return rf"(?:(?<![^\W_])|(?<=\\[nt])){re.escape(value)}(?![^\W_]|\.\d)"

    def _read(self, text: str) -> str:
        for kind, value in secrets.in_text(text):
            self._learn(kind, value)
        return text

    def _learn(self, kind: str, value: str) -> None:
        common = _COMMON.fullmatch(value) or value in vars(builtins)
        if not (
            value in self.kinds or common or _STAND_IN.fullmatch(value) or self._in_program(value)
        ):
            self.kinds[value] = kind

    def _in_program(self, word: str) -> bool:
        pattern = rf"(?<!\w){re.escape(word)}(?!\w)"
        return word in self.program and bool(re.search(pattern, self.program))

    def _replace(self, found: re.Match[str]) -> str:
        before, after = secrets.text_before(found), found.string[found.end() : found.end() + 40]
        word = "".join([*re.findall(r"\w+$", before), found[0], *re.findall(r"^\w+", after)])
        if word != found[0] and self._in_program(word):
            return found[0]
        value = found[0]
        if value not in self.kinds:
            value = next(known for known in self.kinds if known.startswith(value[:8]))
        if value not in self.removed:
            kind = self.kinds[value]
            number = 1 + sum(self.kinds[earlier] == kind for earlier in self.removed)
            self.removed[value] = _STAND_INS[kind].format(number)
        return self.removed[value]


def _without_strings(code: str) -> str:
    nodes = list(source.nodes(code))
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
            node.value = ""
    # `a @ b.weight` may have been typed without spaces.
    return ast.unparse(nodes[0]).replace(" @ ", "@") if nodes else ""


def _map(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        # Encoded pictures and arrays look like tokens.
        return {k: v if k in ("image/png", "bdata") else _map(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        items = [_map(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value):
        return type(value)(**_map(vars(value), change))  # type: ignore[misc]
    return value
