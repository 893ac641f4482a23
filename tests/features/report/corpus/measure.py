"""Counts what a scanner finds in a corpus of made-up secrets, and what it wrongly takes for one.

python measure.py rankbook|detect-secrets|credsweeper tuning|fresh
"""

import random
import re
import string
import sys
import tempfile
from pathlib import Path

ALPHABETS = {
    "a": string.ascii_letters + string.digits,
    "b": string.ascii_letters + string.digits + "+/",
    "d": string.digits,
    "h": "0123456789abcdef",
    "u": string.ascii_uppercase + string.digits,
}


def cases(name):
    """The text of each case, and the secret in it, if any."""
    for line in Path(__file__).with_name(f"{name}.txt").read_text("utf-8").splitlines():
        if line.startswith("# ") and "⟦" not in line.replace("⟦…⟧", ""):
            continue
        draw = random.Random(line).choices
        text = re.sub(
            r"«(\w)(\d+)»", lambda m, draw=draw: "".join(draw(ALPHABETS[m[1]], k=int(m[2]))), line
        )
        secret = re.search("⟦(.*)⟧", text)
        yield re.sub("[⟦⟧]", "", text).replace("⏎", "\n"), secret[1] if secret else ""


def ours(text):
    from rankbook._scrub.scrubber import Scrubber

    scrubber = Scrubber([text], {})
    scrubber(text)
    return [value for value in scrubber.removed if scrubber.kinds[value] == "token"]


def detect_secrets(text):
    from detect_secrets.core.scan import scan_file
    from detect_secrets.settings import default_settings

    # These settings do not try the keys out on their services.
    with tempfile.TemporaryDirectory() as folder, default_settings():
        Path(folder, "cell.py").write_text(f"{text}\n", "utf-8")
        return [found.secret_value for found in scan_file(f"{folder}/cell.py")]


def credsweeper(text, kept=[]):  # noqa: B006
    from credsweeper import CredSweeper, StringContentProvider

    kept[:] = kept or [CredSweeper()]
    sweeper = kept[0]
    sweeper.credential_manager.clear_credentials()
    sweeper.scan([StringContentProvider(text.split("\n"), file_path="cell.py")], None)
    sweeper.post_processing(None)
    found = sweeper.credential_manager.get_credentials()
    return [line.value for each in found for line in each.line_data_list]


SCANNERS = {"rankbook": ours, "detect-secrets": detect_secrets, "credsweeper": credsweeper}


def misses(scan, corpus):
    """Any find in a case counts as a hit, so a scanner need not say exactly where a secret ends."""
    return [text for text, _ in cases(f"{corpus}-secrets") if not scan(text)]


def false_hits(scan, corpus):
    return [text for text, _ in cases(f"{corpus}-ordinary") if scan(text)]


if __name__ == "__main__":
    scanner, corpus = sys.argv[1:]
    for count, part, what in (misses, "secrets", "missed"), (false_hits, "ordinary", "wrongly hit"):
        wrong, size = count(SCANNERS[scanner], corpus), len([*cases(f"{corpus}-{part}")])
        print(f"{len(wrong)} of {size} {what}", *wrong, sep="\n  ")
