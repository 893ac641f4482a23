"""Recognises what belongs to a person or a machine. Each find is a kind and a value."""

import contextlib
import getpass
import ipaddress
import re
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from rankbook._core import network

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


def of_this_machine(env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    yield "home path", str(Path.home())
    with contextlib.suppress(KeyError, OSError):
        yield "user name", getpass.getuser()
    host = socket.gethostname()
    yield from (("host name", name) for name in dict.fromkeys([host, host.partition(".")[0]]))
    yield from (("address", each) for each in network.interfaces() if _names_a_machine(each))
    for name, value in env.items():
        if re.fullmatch(_SECRET_NAME, name) and _is_secret(name, value, quoted=True):
            yield "token", value


def in_text(text: str) -> Iterator[tuple[str, str]]:
    for kind, patterns in _PATTERNS.items():
        for pattern in patterns:
            yield from ((kind, value) for value in re.findall(pattern, text))
    for name, quoted, bare in _ASSIGNED.findall(text):
        if _is_secret(name, quoted or bare, bool(quoted)):
            yield "token", quoted or bare
    for key in re.findall(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(.*?)(?:-----|$)", text):
        yield from (("token", line) for line in re.findall(r"[\w+/=]{8,}", key.replace("\\n", " ")))
    for found in _HEX.finditer(text):
        if not _DIGEST.search(text_before(found)) and re.search(r"[a-f]\d|\d[a-f]", found[0]):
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
    before, after = text_before(found), found.string[found.end() : found.end() + 2]
    major, minor, patch, _ = map(int, found[0].split("."))
    if _ADDRESS.search(before) or re.match(r"[:</]\d", after) or major > 99:
        return False
    return bool(_VERSION.search(before)) or (
        major != 10 and major < 16 and minor < 20 and patch < 10
    )


def text_before(found: re.Match[str]) -> str:
    return found.string[max(found.start() - 40, 0) : found.start()].rpartition("\n")[2]
