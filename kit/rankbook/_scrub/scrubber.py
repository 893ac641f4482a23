"""Takes what belongs to a person or a machine out of a report.

A value is recognised once, wherever its context gives it away, and then replaced everywhere by the
same placeholder. Equal strings therefore stay equal, and different ones different.
"""

import ast
import base64
import builtins
import dataclasses
import html
import json
import os
import re
import shlex
import urllib.parse
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from rankbook._core import source
from rankbook._scrub import credentials, secrets, variables

T = TypeVar("T")

_PLACEHOLDERS = {
    "home path": "/home/user{}",
    "user name": "someone{}",
    "host name": "host{}.invalid",
    "address": "192.0.2.{}",
    "IPv6 address": "2001:db8::{}",
    "MAC address": "00:00:5e:00:53:{:02x}",
    "email address": "someone{}@example.com",
    "token": "SCRUBBED_{}",
}
PLACEHOLDER = re.compile(
    r"/home/user\d+|someone\d+(@example\.com)?|host\d+\.invalid|192\.0\.2\.\d+|2001:db8::\d+"
    r"|00:00:5e:00:53:..|SCRUBBED_\d+"
)
# Names of accounts and machines that identify nobody, and that programs use as words.
_COMMON = re.compile(
    r"(?i)root|users?|admin|ubuntu|debian|jovyan|runner|test|dev|app|guest|docker|default|main"
    r"|localhost|host|node|master|worker|server|rank|local|[cg]pu|cuda|torch|python|data|model|..?"
)
# It may follow an escape such as \n, or a terminal's code for a colour.
_WORD_START = r"(?:(?<![^\W_])|(?<=\\[nt])|(?<=[\[;]\dm)|(?<=[\[;]\d\dm))"
# So many characters of a value that was cut short give it away.
_CUT = 6
# Encoded pictures and arrays look like tokens, and the rest are plotly's own words.
_UNTOUCHED = ("image/png", "bdata", "dtype", "type")


class Scrubber:
    def __init__(
        self,
        code: Iterable[str],
        env: Mapping[str, str],
        *,
        words: Iterable[str] = (),
        kept: Iterable[str] = (),
    ) -> None:
        """`env` adds to this process's variables. `words` mean something to a replay, as the names
        in the code do, and `kept` are values that the user wants included as they are."""
        self.code = list(code)
        # What the program says outside its strings is never touched.
        self.program = "\n".join([*map(_without_strings, self.code), *words])
        self.kept = set(filter(None, kept))
        self.kinds: dict[str, str] = {}
        # For each way in which a value may be written, that value.
        self.spellings: dict[str, str] = {}
        self.removed: dict[str, str] = {}
        # For the value of an environment variable, the variable's name.
        self.variables: dict[str, str] = {}
        # A word that is private, but that the program uses as a name.
        self.spared: list[str] = []
        self._seen: set[tuple[str, str]] = set()
        self._inherited: list[tuple[str, str]] = []
        for kind, value in secrets.of_this_machine():
            if not _COMMON.fullmatch(value) and not self._learn(kind, value):
                self._spare(value)
        self.add_environment(os.environ)
        self.add_environment(env)

    def __call__(self, value: T) -> T:
        """A copy with every string scrubbed, at any depth."""
        texts: dict[str, None] = {}
        map_strings(value, lambda text: texts.setdefault(text) or text)
        for text in texts:
            self._read(text)
        whole = "\n".join(texts)
        known = sorted({*self.spellings, *self.kept}, key=len, reverse=True)
        known = [text for text in known if text[:_CUT] in whole or text[-_CUT:] in whole]
        # Messages and figures cut long lines short, perhaps in the middle of a secret.
        cuts = [
            rf"{re.escape(text[:_CUT])}[^\s\"'…]*?(?=…|\.\.\.)"
            rf"|(?:(?<=…)|(?<=\.\.\.))[^\s\"'…]*?{re.escape(text[-_CUT:])}"
            for text in known
            if len(text) > _CUT and text not in self.kept
        ]
        pattern = re.compile("|".join([*map(self._pattern, known), *cuts]) or "(?!)")
        scrubbed: T = map_strings(value, lambda text: pattern.sub(self._replace, text))
        return scrubbed

    def add_environment(self, env: Mapping[str, str]) -> None:
        """Variables that the ranks merely inherit. Most are paths and words that occur by chance,
        so a value goes only if it looks secret, or once the variable is named."""
        for name, value in env.items():
            if (name, value) in self._seen or variables.is_harmless(name, value):
                continue
            self._seen.add((name, value))
            if variables.looks_secret(name, value):
                self.withhold(name, value)
            # What the code sets or spells out is judged as source.
            elif not any(value in code for code in self.code):
                self._inherited.append((name, value))

    def withhold(self, name: str, value: str) -> None:
        """The value of this variable is to appear nowhere."""
        if value in self.kept:
            return
        secret = credentials.names_a_secret(name)
        # A value of several lines may be printed with something before each.
        lines = [line for line in map(str.strip, value.splitlines()) if len(line) >= 8]
        for text in dict.fromkeys([value.strip(), *lines, *_parts(value)]):
            self.variables.setdefault(text, name)
            offered = (text in variables.choices(code) for code in self.code if text in code)
            if not secret and _COMMON.fullmatch(text):
                continue
            if (not secret and any(offered)) or not self._learn("token", text):
                self._spare(text)

    def add_host(self, host: str) -> None:
        """Another machine's name."""
        for name in (host, host.partition(".")[0]):
            if not _COMMON.fullmatch(name):
                self._learn("host name", name)

    def summary(self) -> list[str]:
        lines = []
        for value, placeholder in self.removed.items():
            kind = self.kinds[value]
            if kind != "token":
                what = f'{kind} "{value}"'
            elif value in self.variables:
                what = f"the value of {self.variables[value]}"
            else:
                what = f'token "{value[: min(len(value) // 5, 4)]}…"'
            lines.append(f"{what}, now {placeholder}")
        return lines

    def _pattern(self, text: str) -> str:
        whole = rf"{_WORD_START}{re.escape(text)}(?![^\W_])"
        if text in self.kept:
            return whole
        if self.kinds[self.spellings[text]] != "token":
            return rf"{whole}(?!\.\d)"
        # A short word or number is also part of others.
        plain = re.fullmatch(r"[A-Za-z]+|[\d.]+|.{,5}", text)
        return whole if plain and len(text) < 12 else re.escape(text)

    def _read(self, text: str) -> None:
        for kind, value in secrets.in_text(text):
            if kind != "token" and _COMMON.fullmatch(value):
                continue
            if not self._learn(kind, value) and (f'"{value}"' in text or f"'{value}'" in text):
                self._spare(value)
        for name, value in [each for each in self._inherited if each[0] in text]:
            if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text):
                self._inherited.remove((name, value))
                self.withhold(name, value)

    def _learn(self, kind: str, value: str) -> bool:
        """False if the value has to stay."""
        if value in self.kinds or value in self.kept or PLACEHOLDER.fullmatch(value):
            return True
        if len(value) < 3 or value in vars(builtins) or self._in_program(value):
            return False
        self.kinds[value] = kind
        self.spellings[value] = value
        for text in _spellings(value) if kind == "token" else ():
            self.spellings.setdefault(text, value)
        return True

    def _spare(self, value: str) -> None:
        if value and value not in self.spared and any(value in code for code in self.code):
            self.spared.append(value)

    def _in_program(self, word: str) -> bool:
        pattern = rf"(?<!\w){re.escape(word)}(?!\w)"
        return word in self.program and bool(re.search(pattern, self.program))

    def _replace(self, found: re.Match[str]) -> str:
        before, after = secrets.text_before(found), found.string[found.end() : found.end() + 40]
        word = "".join([*re.findall(r"\w+$", before), found[0], *re.findall(r"^\w+", after)])
        if found[0] in self.kept or (word != found[0] and self._in_program(word)):
            return found[0]
        cut = (value for text, value in self.spellings.items() if found[0] in text)
        if (value := self.spellings.get(found[0]) or next(cut, None)) is None:
            return found[0]
        if value not in self.removed:
            kind = self.kinds[value]
            number = 1 + sum(self.kinds[earlier] == kind for earlier in self.removed)
            self.removed[value] = _PLACEHOLDERS[kind].format(number)
        return self.removed[value]


def _parts(value: str) -> list[str]:
    """What a program may take out of a longer value: a URL's password, or one key of several."""
    pieces = re.findall(r"[\w+~-]{8,}", value)
    return [*credentials.in_text(value), *filter(credentials.looks_random, pieces)]


def _spellings(value: str) -> set[str]:
    """As a repr, JSON, HTML, a shell, a URL or a header would write it, or a literal would read."""
    data = value.encode(errors="replace")
    quoted = {value, repr(value)[1:-1], repr(f'{value}"')[1:-2], repr(data)[2:-1]}
    quoted |= {json.dumps(value)[1:-1], repr(repr(value)[1:-1])[1:-1]}
    found = {html.escape(text, quote) for text in quoted for quote in (True, False)} | quoted
    found |= {urllib.parse.quote(data, safe) for safe in ("", "/")}
    found |= {urllib.parse.quote_plus(data), urllib.parse.unquote(value)}
    found |= {base64.b64encode(data).decode(), re.sub(r"\\([\\\"'])", r"\1", value)}
    return found | ({shlex.quote(value)[1:-1]} if "'" in value else set())


def _without_strings(code: str) -> str:
    nodes = list(source.nodes(code))
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
            node.value = ""
    # With and without spaces, since `a @ b.weight` or `x[0, 1]` may have been typed either way.
    text = ast.unparse(nodes[0]) if nodes else ""
    return text + "\n" + re.sub(r"(?<=[^\w\s]) | (?=[^\w\s])", "", text)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {k: v if k in _UNTOUCHED else map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        items = [map_strings(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value):
        return type(value)(**map_strings(vars(value), change))  # type: ignore[misc]
    return value
