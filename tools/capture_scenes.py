"""Run the failing programs of the tests on real ranks, and store what the ranks reported.

Name some by the start of their names, or none for all: capture_scenes.py ddp_ ring_of_sends
"""

import sys
import sysconfig
from itertools import groupby
from pathlib import Path
from unittest import mock

import rankbook
from rankbook._diagnose import failures
from rankbook._features.selftest.case import Case

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))

import scenes  # noqa: E402
from failing_programs import ALL  # noqa: E402

# An exception's text may quote a traceback.
PLACES = {
    sysconfig.get_path("purelib"): "<site-packages>",
    sysconfig.get_path("stdlib"): "<python>",
    str(ROOT): "<checkout>",
}


def capture(lab: rankbook.Lab, program: Case) -> str:
    lab.restart()
    with mock.patch.object(failures, "diagnose", wraps=failures.diagnose) as diagnose:
        lab.run(program.code, on=program.on, check=False, timeout=120)
    text = scenes.dumps(diagnose.call_args.args[0], program.code)
    for place, name in PLACES.items():
        text = text.replace(place, name)
    return text


def main(prefixes: list[str]) -> None:
    names = [name for name in ALL if name.startswith(tuple(prefixes) or "")]
    if not names:
        raise SystemExit(f"No program starts with {' or '.join(prefixes)}.")
    names.sort(key=lambda name: ALL[name].size)
    for size, group in groupby(names, lambda name: ALL[name].size):
        with rankbook.Lab(size, device="cpu", seed=0, preload=["torch._dynamo"]) as lab:
            for name in group:
                (scenes.FOLDER / f"{name}.json").write_text(capture(lab, ALL[name]), "utf-8")
                print(f"Stored {name}.", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
