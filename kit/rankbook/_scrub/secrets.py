"""Recognises what belongs to a person or a machine. Each find is a kind and a value."""

import contextlib
import getpass
import ipaddress
import re
import socket
from collections.abc import Iterator
from pathlib import Path

from rankbook._core import network
from rankbook._scrub import credentials

_PATTERNS = {
    "home path": (r"(?<![\w.-])(?:/home|/Users|[A-Z]:\\+Users)[/\\]+\w[\w.-]*(?<!\.)",),
    "email address": (
        r"(?<![\w.+:-])(?<!://)(?!git@)\w[\w.+-]*@(?:[\w-]+\.)+(?!data|real|grad)[a-z]{2,}\b",
    ),
    "MAC address": (r"\b(?:[\da-fA-F]{2}:){5}[\da-fA-F]{2}\b",),
    "host name": (
        r"\b(?:tcp|etcd|ssh)://([A-Za-z][\w.-]*)",
        r"""(?:MASTER_ADDR|NCCL_COMM_ID)["'\]]* *[=:,] *["']([A-Za-z][\w.-]*)["':]""",
        r"(?<![\w.-])(?=[\w.]*[\d-]|\w+\.\w+\.\w)(?:[\w-]+\.)+(?:internal|corp|lan|local)\b(?![.(])",
    ),
}
_IPV4 = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)")
_IPV6 = re.compile(r"(?i)(?<![\w:])(?!\d+::\d*\])[23f][\da-f]{3}(?::[\da-f]{0,4}){2,7}(?![\w:])")
_ADDRESS = re.compile(r"(?i)(//|@|(addr(ess)?|host|\bip|inet|peer|server|connect\w* to)\W*)$")
_VERSION = re.compile(
    r"(?i)[=~<>]= ?$|\w-$|ver(sion)?\b|librar|\bcu[a-z]|nvidia|\blib|\[conda|tensorrt"
)


def of_this_machine() -> Iterator[tuple[str, str]]:
    yield "home path", str(Path.home())
    with contextlib.suppress(KeyError, OSError):
        yield "user name", getpass.getuser()
    host = socket.gethostname()
    yield from (("host name", name) for name in dict.fromkeys([host, host.partition(".")[0]]))
    yield from (("address", each) for each in network.interfaces() if _names_a_machine(each))


def in_text(text: str) -> Iterator[tuple[str, str]]:
    yield from (("token", value) for value in credentials.in_text(text))
    for kind, patterns in _PATTERNS.items():
        for pattern in patterns:
            yield from ((kind, value) for value in re.findall(pattern, text))
    for found in _IPV4.finditer(text):
        if _names_a_machine(found[0]) and not _is_version(found):
            yield "address", found[0]
    yield from (("IPv6 address", each) for each in _IPV6.findall(text) if _names_a_machine(each))


def _names_a_machine(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return not (address.is_loopback or address.is_unspecified or text.startswith("255."))


def _is_version(found: re.Match[str]) -> bool:
    """CUDA's libraries have versions of four numbers, such as 11.6.1.9 and 10.3.9.55."""
    before, after = text_before(found), found.string[found.end() : found.end() + 2]
    major, minor, patch, _ = map(int, found[0].split("."))
    if _ADDRESS.search(before) or re.match(r"[:</]\d", after) or major > 99:
        return False
    return bool(_VERSION.search(before)) or (
        major != 10 and major < 16 and minor < 20 and patch < 10
    )


def text_before(found: re.Match[str]) -> str:
    return found.string[max(found.start() - 40, 0) : found.start()].rpartition("\n")[2]
