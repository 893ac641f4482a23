"""Finds passwords, keys and tokens in source and output, by their names, places and looks."""

import functools
import re
from collections.abc import Iterator

# Names are matched in snake case. This one holds a secret, whatever the value looks like.
_SECRET = re.compile(
    r"passw(or)?d|pass_?phrase|passcode|secret(?!ar|ion|_shar)|credential|(^|_)(pwd?|psk|creds?)$"
    r"|(api|access|private|priv|auth|account|app|client|licen[cs]e|master|signing|encryption"
    r"|subscription|service|ssh)_?key"
    r"|(^|_)(api|access|auth|oauth|bearer|refresh|session|security|private|bot|hf|hub|gh|github"
    r"|gitlab|slack|wandb|vault|ci)_?token(?![a-z])"
    r"|(^|_)(db|database|pg|sql|mysql|mongo|redis|smtp|e?mail|s?ftp|ssh|proxy|user|admin|root"
    r"|login|auth|registry)_?pass$"
)
# This one does if the value looks random. Training code is full of other keys and tokens.
_SUSPECT = re.compile(
    r"(token|key|(^|_)(pass|auth|authorization|pat|webhook(_ur[il])?|sig|signature|salt|cookie"
    r"|session_?id|jwt|sas))(_?\d+|_(id|str|value|b64|hex))?$"
)
# It says where a secret is or what it is like.
_ABOUT = re.compile(
    r"_(names?|file(name)?|path|dir|folder|env|var|field|header|prompt|label|type|kind|format|mode"
    r"|len|length|size|dim|count|policy|provider|source|helper|pattern|regex|message|error|arn)$"
)
_DIGEST = re.compile(
    r"(?i)commit|(?<![a-z])(git|sha|rev|ref|id)(?![a-z])|hash|md5|revision|version|checksum|digest"
    r"|fingerprint|etag|uuid|expected|cache|snapshots|blobs?/"
)

_STRING = (
    r"""[bBrRuUfF]{0,2}(?P<quote>\"\"\"|'''|\\?["'])"""
    r"(?P<value>(?:(?!(?P=quote))(?:\\.|[^\\\n]))++)(?P=quote)"
)
_BARE = r"""(?P<value>[^\s"'`,;&()\[\]{}\\<>…]++)(?![(\[])"""
_CLOSED = r"""(?:\\?["'])?\]?"""
_WRAPPER = r"\(\s*|\w*Str\(|[Ff]ield\((?:default *= *)?"
# What stands before a name, and what follows it up to the end of its value.
_NAMED_STRINGS = [
    # An assignment, with or without a type, a keyword argument, a comparison or a dict's item.
    ("", rf"{_CLOSED}(?:: *[\w.\[\]| ]{{1,40}}?)? *(?:[=!:]?=|:) *(?:{_WRAPPER})?{_STRING}"),
    # getenv("NAME", "value"), and a command as a list.
    (r"""\(\s*["'](?:\w+\.)*|["']--""", rf"""["'],\s*(?:default *= *)?{_STRING}"""),
    (r"""["']--""", rf"""["'][^()]{{0,200}}?default *= *{_STRING}"""),
    (r", *", rf""" *= *\(?["'][^"'\n]*["'], *{_STRING}"""),
    (r"--", rf" +{_STRING}"),
    ("<", r"(?P<quote>>)(?P<value>[^<\n]+)</"),
]
_NAMED_WORD = re.compile(rf"(?P<sign>{_CLOSED} *[=:] *|(?: +is)? +){_BARE}")
_ISSUERS = (
    "hf_|gh[pousr]_|github_pat_|gl(?:pat|rt|dt)-|[sr]k[-_]|xox[a-z]-|xapp-|AIza|pypi-|nvapi-|npm_"
    r"|dapi|dckr_pat_|gsk_|xai-|r8_|wandb_v1_|ya29\.|hvs\.|tskey-|GOCSPX-"
)
_USER = r"""(?:["'][^"'\n]*["']|[\w.]+)"""
# The place alone says that the value is a secret.
_PLACES = [
    r"(?P<value>\b(?:AKIA|ASIA)[A-Z\d]{16}\b)",
    r"(?P<value>\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
    r"(?P<value>(?<!\d)\d{8,10}:AA[\w-]{30,})",
    r"""://[^\s/:@'"]*:(?P<value>[^\s/'"]+)@""",
    r"""https?://(?P<value>[\w-]{16,})[:@](?!\d+\b)""",
    r"""https?://(?:hooks\.[\w.-]+/\w+|[^\s"']{,100}?(?<=[/.])webhook\w*(?:\.[\w.]+)?)/"""
    r"""(?P<value>[^\s"'\\]+)""",
    r"(?i:[?&](?:sig|(?:x-\w+-)?signature|(?:\w+_)?token))=" + _BARE,
    r"""(?i:authorization)\W{1,6}[A-Z][\w-]+ +(?P<value>[\w+/=.~-]{6,})(?=["'\\\n]|$)""",
    r"\bBearer +(?P<value>(?=\S*[\d=])[\w+/=.~-]{8,})",
    rf"(?:(?:auth|creds|credentials) *= *[(\[]|(?:Auth|login|authenticate)\()"
    rf"\s*{_USER},\s*{_STRING}",
    r"""\bcurl\b.{0,200}? (?:-u|--user)[ =]?["']?[^\s:]*:""" + _BARE,
    r"""(?:\bsshpass|\blogin\b.{0,100}?) -p *["']?""" + _BARE,
    r"""\bmysql\w*\b.{0,200}? -p["']?""" + _BARE,
    r"""(?:\bredis-cli\b.{0,100}? -a|\b(?:un)?zip\b.{0,100}? -P) +["']?""" + _BARE,
    rf"""\becho +(?:-n +)?["']?{_BARE}["']? *\|.{{0,200}}?--(?:password-stdin|with-token)""",
    rf"set_password\((?:\s*{_USER},){{,2}}\s*{_STRING}\s*\)",
]
# Here it is one if it looks random.
_LIKELY_PLACES = [
    rf"(?P<value>\b(?:{_ISSUERS})[\w-]{{16,}})",
    r"\bBasic +(?P<value>[\w+/=]{8,})",
    rf"""(?:environ\[|putenv\(|environ\.setdefault\()["']\w+["'](?:\] *=|,) *{_STRING}""",
    r"""(?m:^\W?(?:export|env) +\w+[= ]["']?)""" + _BARE,
    rf"(?:login|authenticate)\(\s*{_STRING}",
    r"\blogin +" + _BARE,
]
# A long run of both cases and some digits, with no long word in it, that is no C++ symbol.
_JUMBLE = re.compile(
    r"(?<![\w+/])(?!_Z)(?=[A-Za-z\d+/]{32})(?=(?:[A-Za-z+/]*+\d){3})(?=[\w+/]*[A-Z][a-z]?[A-Z\d])"
    r"(?=[\w+/]*[a-z])(?![\w+/]*[a-z]{9})[A-Za-z\d][A-Za-z\d+/]{31,}=*(?!\w|\.\w)"
)
# The same after a prefix, as most services' keys have it, but not as part of a file's name.
_PREFIXED = re.compile(
    r"(?<![\w/.-])(?:[A-Za-z][A-Za-z\d]{,9}[_-]){1,3}(?=[A-Za-z]*\d)[A-Za-z\d]{24,}+[\w-]*+(?![./]\w)"
)
# A whole string of both cases and digits, in which few characters repeat.
_QUOTED = re.compile(
    r"""(?<=["'])(?=\w*[a-z])(?=\w*[A-Z])(?=\w*\d)(?!\w*[a-z]{6})[A-Za-z\d]{16,31}(?=\\?["'])"""
)
_HEX = re.compile(r"(?<![\w+-])(?=\d*[a-f])(?=[a-f]*\d)[\da-f]{32,64}\b(?!\.\w)")
_PRIVATE_KEY = re.compile(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(.*?)(?:-----|$)")
# A field to be filled in, a mask, an option, or the name of what should stand there.
_PLACEHOLDER = re.compile(
    r".*(\{[\w.\[\]'\"()]*\}|%\(\w+\)s).*|\$[A-Z_]+|\$\(.*|<.*>|%s|(.)\2*|--?[a-z][a-z-]*"
    r"|(?i:none|null|true|false|str|bytes|optional|required|missing|empty|unset|invalid|incorrect"
    r"|(your[ _-])?(pass(word)?|secret|token|(api[ _-]?)?key)([ _-]here)?:? ?)"
)
_FILE = re.compile(r"[\w~./-]*\.(json|ya?ml|txt|pem|key|ini|cfg|toml|env)|[~.]*(/[a-z._-]+){2,}/?")


def in_text(text: str) -> Iterator[str]:
    for name in re.finditer(r"[A-Za-z_][\w-]+", text):
        if may_name_a_secret(name[0]):
            yield from _values_of(name)
    for pattern in _PLACES:
        values = (found["value"] for found in re.finditer(pattern, text))
        yield from (value for value in values if not _PLACEHOLDER.fullmatch(value))
    for pattern in _LIKELY_PLACES:
        yield from filter(looks_random, (found["value"] for found in re.finditer(pattern, text)))
    for key in _PRIVATE_KEY.findall(text):
        yield from re.findall(r"[\w+/=]{8,}", key.replace("\\n", " "))
    unnamed = [found for each in (_JUMBLE, _PREFIXED, _HEX) for found in each.finditer(text)]
    for found in unnamed + [each for each in _QUOTED.finditer(text) if len(set(each[0])) > 12]:
        commit = re.search(r"/[\da-f]{40}\b", found[0])
        if looks_random(found[0]) and not commit and not _DIGEST.search(_around(found)):
            yield found[0]


def names_a_secret(name: str) -> bool:
    words = _snake_case(name)
    # `forward_pass` is no password, but `REGISTRY_PASS` is.
    shouted = name.isupper() and re.search(
        r"(?<!FORWARD_)(?<!BACKWARD_)(?<![A-Z])(PASS|PIN|T?OTP|LICENSE|PASSCODE)$", name
    )
    return bool(shouted or _SECRET.search(words)) and not _ABOUT.search(words)


@functools.lru_cache(4096)
def may_name_a_secret(name: str) -> bool:
    return names_a_secret(name) or bool(_SUSPECT.search(_snake_case(name)))


def looks_random(value: str) -> bool:
    """Unlike `layers.12.q_proj` or `ResNet50V2`, which are made of words and numbers."""
    if re.search(r"\s", value) or re.fullmatch(r"<.*>|\[.*\]", value):
        return False
    if re.search(r"(?i)(?<![a-z\d])(?=\d*[a-f])[\da-f]{16}|[\da-f]{8}(-[\da-f]{4}){3}-", value):
        return True
    for part in re.findall(r"[A-Za-z\d]{8,}", value):
        runs = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", part)
        if len(runs) >= 4 and len(part) < 3.2 * len(runs):
            return True
        if len(part) >= 16 and part.isupper() and len(runs) >= 3:
            return True
    return False


def _values_of(name: re.Match[str]) -> Iterator[str]:
    text, before = name.string, name.string[max(name.start() - 40, 0) : name.start()]
    for opening, rest in _NAMED_STRINGS:
        found = re.compile(rest).match(text, name.end())
        if not found or not re.search(rf"(?:{opening})\Z", before) or _between_strings(found):
            continue
        if _is_secret(name[0], found["value"]):
            yield found["value"]
    found = _NAMED_WORD.match(text, name.end())
    if found and _is_secret(name[0], found["value"]) and _is_no_code(found, before):
        yield found["value"]


def _is_secret(name: str, value: str) -> bool:
    words = _snake_case(name)
    if _PLACEHOLDER.fullmatch(value) or (value.isupper() and may_name_a_secret(value)):
        return False
    if "webhook" in words:
        return "://" in value
    if names_a_secret(name):
        return len(value) >= 3 and not _FILE.fullmatch(value)
    return may_name_a_secret(name) and looks_random(value) and not _DIGEST.search(words)


def _is_no_code(found: re.Match[str], before: str) -> bool:
    """Without quotes, the value may be code or prose: `password=given`, "password is wrong"."""
    sign, value = found["sign"], found["value"]
    if looks_random(value):
        return True
    after = found.string[found.end("value") : found.end("value") + 1]
    if re.fullmatch(r"[\w.]+\.[A-Za-z_]\w*|[\d.]{,5}|\W+", value):
        return False
    if re.search(r"\d", value):
        return True
    if before.endswith("--") or sign == "=":
        return after not in (",", ")")
    return sign.strip() == ":" and after in ("", "\n")


def _between_strings(found: re.Match[str]) -> bool:
    """The code between two strings, as in `print("secret:", value, "!")`."""
    start = found.start("quote")
    before = found.string[max(start - 500, 0) : start].rpartition("\n")[2]
    return before.count(found["quote"]) % 2 == 1 and found["value"][0] in ", +%).]}"


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])|-+", "_", name).lower().strip("_")


def _around(found: re.Match[str]) -> str:
    before = found.string[max(found.start() - 60, 0) : found.start()].rpartition("\n")[2]
    return before + " " + found.string[found.end() : found.end() + 20].partition("\n")[0]
