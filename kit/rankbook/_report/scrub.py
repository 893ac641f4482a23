"""Takes what belongs to a person or a machine out of a report.

A value is recognised once, wherever its context gives it away, and then replaced everywhere by the
same stand-in. Equal strings therefore stay equal, and different ones different.
"""

import ast
import builtins
import contextlib
import dataclasses
import getpass
import ipaddress
import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import psutil

from rankbook._report import source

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
_SECRET_NAME = (
    r"(?i:[\w-]*(?:secret|passw(?:or)?d|passphrase|credentials?|(?:api|access|private|auth)[_-]?key"
    r"|token(?![a-z])|_(?:key|pass|pwd|auth)\b)[\w-]*)"
)
_ASSIGNED = re.compile(
    rf"""(?<![\w-])({_SECRET_NAME})["'\]]*(?: *[=:,] *| +)"""
    r"""(?:b?["']([^"'\n]+)["']|([\w+/=.~!@#-]+))"""
)
_ISSUERS = "hf_|gh[pousr]_|github_pat_|glpat-|[sr]k[-_]|xox[a-z]-|AIza|pypi-|nvapi-"
# A long run of both cases and some digits, with no long word in it.
_JUMBLE = (
    r"(?<![\w+/])(?=(?:[A-Za-z+/]*\d){3})(?=[\w+/]*[A-Z][a-z]?[A-Z\d])(?=[\w+/]*[a-z])"
    r"(?![\w+/]*[a-z]{9})[A-Za-z\d][A-Za-z\d+/]{31,}=*(?!\w|\.\w)"
)
_PATTERNS = {
    "token": (
        rf"\b(?:{_ISSUERS})(?=[\w-]*[A-Z\d]|[a-z]{{20}})[\w-]{{16,}}",
        r"\b(?:AKIA|ASIA)[A-Z\d]{16}\b",
        r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
        r"\b(?:Bearer|Basic) +((?=\S*[\d=])[\w+/=.~-]{8,})",
        r"://[^\s/:@'\"]*:([^\s/@'\"{}]+)@",
        _JUMBLE,
    ),
    "home path": (r"(?<![\w.-])(?:/home|/Users|[A-Z]:\\+Users)[/\\]+\w[\w.-]*(?<!\.)",),
    "email address": (
        r"(?<![\w.+:-])(?!git@)\w[\w.+-]*@(?:[\w-]+\.)+(?!data|real|grad)[a-z]{2,}\b",
    ),
    "MAC address": (r"\b(?:[\da-fA-F]{2}:){5}[\da-fA-F]{2}\b",),
    "host name": (
        r"\b(?:tcp|etcd|ssh)://([A-Za-z][\w.-]*)",
        r"""MASTER_ADDR["'\]]* *[=:,] *["']([A-Za-z][\w.-]*)["']""",
        r"(?<![\w.-])(?=[\w.]*[\d-]|\w+\.\w+\.\w)(?:[\w-]+\.)+(?:internal|corp|lan|local)\b(?![.(])",
    ),
}
_HEX = re.compile(r"(?<![\w+-])[\da-f]{32,64}\b")
_DIGEST = re.compile(r"(?i)commit|git|sha|hash|md5|rev|version|checksum|digest")
_IPV4 = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)")
_IPV6 = re.compile(r"(?i)(?<![\w:])(?!\d+::\d*\])[23f][\da-f]{3}(?::[\da-f]{0,4}){2,7}(?![\w:])")
_ADDRESS = re.compile(r"(?i)(//|@|(addr(ess)?|host|\bip|inet|peer|server|connect\w* to)\W*)$")
_VERSION = re.compile(
    r"(?i)[=~<>]= ?$|\w-$|ver(sion)?\b|librar|\bcu[a-z]|nvidia|\blib|\[conda|tensorrt"
)


class Scrubber:
    def __init__(self, code: Iterable[str], env: Mapping[str, str]) -> None:
        # What the program says outside its strings is never touched.
        self.program = "\n".join(map(_without_strings, code))
        self.kinds: dict[str, str] = {}
        self.removed: dict[str, str] = {}
        # A word that is private, but that the program uses as a name.
        self.spared: list[str] = []
        for kind, value in _of_this_machine({**os.environ, **env}):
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

    def account(self) -> list[str]:
        lines = []
        for value, stand_in in self.removed.items():
            kind = self.kinds[value]
            shown = value if kind != "token" else f"{value[: min(len(value) // 5, 4)]}…"
            lines.append(f"{kind} {shown}, now {stand_in}")
        return lines

    def _pattern(self, value: str) -> str:
        if self.kinds[value] == "token" and len(value) >= 12:
            return re.escape(value)
        # A whole word, which may follow an escape such as \n.
        return rf"(?:(?<![^\W_])|(?<=\\[nt])){re.escape(value)}(?![^\W_]|\.\d)"

    def _read(self, text: str) -> str:
        for kind, value in _suspects(text):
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
        before, after = _before(found), found.string[found.end() : found.end() + 40]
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


def _of_this_machine(env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    yield "home path", str(Path.home())
    with contextlib.suppress(KeyError, OSError):
        yield "user name", getpass.getuser()
    host = socket.gethostname()
    yield from (("host name", name) for name in dict.fromkeys([host, host.partition(".")[0]]))
    for addresses in psutil.net_if_addrs().values():
        for found in addresses:
            if found.family == socket.AF_INET and _names_a_machine(found.address):
                yield "address", found.address
    for name, value in env.items():
        if re.fullmatch(_SECRET_NAME, name) and _is_secret(name, value, quoted=True):
            yield "token", value


def _suspects(text: str) -> Iterator[tuple[str, str]]:
    for kind, patterns in _PATTERNS.items():
        for pattern in patterns:
            yield from ((kind, value) for value in re.findall(pattern, text))
    for name, quoted, bare in _ASSIGNED.findall(text):
        if _is_secret(name, quoted or bare, bool(quoted)):
            yield "token", quoted or bare
    for key in re.findall(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(.*?)(?:-----|$)", text):
        yield from (("token", line) for line in re.findall(r"[\w+/=]{8,}", key.replace("\\n", " ")))
    for found in _HEX.finditer(text):
        if not _DIGEST.search(_before(found)) and re.search(r"[a-f]\d|\d[a-f]", found[0]):
            yield "token", found[0]
    for found in _IPV4.finditer(text):
        if _names_a_machine(found[0]) and not _is_version(found):
            yield "address", found[0]
    yield from (("IPv6 address", each) for each in _IPV6.findall(text) if _names_a_machine(each))


def _is_secret(name: str, value: str, quoted: bool) -> bool:
    """`pad_token = "<pad>"` and `sort_key = "loss"` hold none."""
    # Also not the code between two strings, as in `print("secret:", value, "!")`.
    if value.startswith(tuple("/{$<, +%).")):
        return False
    if quoted and re.search("(?i)secret|passw|passphrase|(api|access).?key", name):
        return len(value) >= 6
    random = re.search(r"\d", value) and re.search("[A-Za-z]", value) and "." not in value[:12]
    if re.search("(?i)passw", name):
        return bool(random) and len(value) >= 6
    if quoted and name.isupper() and "_TOKEN" in name and len(value) >= 12:
        return " " not in value
    # A key into a dict, such as "layer1_weight", has words in it.
    wordy = "token" not in name.lower() and re.search("[a-z]{5}", value) and len(value) < 20
    return len(value) >= 8 and " " not in value and bool(random) and not wordy


def _names_a_machine(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return not (address.is_loopback or address.is_unspecified or text.startswith("255."))


def _is_version(found: re.Match[str]) -> bool:
    """CUDA's libraries have versions of four numbers, such as 11.6.1.9 and 10.3.9.55."""
    before, after = _before(found), found.string[found.end() : found.end() + 2]
    major, minor, patch, _ = map(int, found[0].split("."))
    if _ADDRESS.search(before) or re.match(r"[:</]\d", after) or major > 99:
        return False
    return bool(_VERSION.search(before)) or (
        major != 10 and major < 16 and minor < 20 and patch < 10
    )


def _before(found: re.Match[str]) -> str:
    return found.string[max(found.start() - 40, 0) : found.start()].rpartition("\n")[2]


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
