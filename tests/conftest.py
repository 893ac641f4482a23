import os
from pathlib import Path
from unittest import mock

import pytest
import stand_ins
from hypothesis import settings
from namespaces import hosts  # noqa: F401

import rankbook

KEPT_LABS = 6

# Each further hash seed costs a lab another import of torch, which is most of a start. The shared
# lab of 4 ranks on gloo, and the tests that take `default_hash_seeds`, have what a user has.
os.environ["PYTHONHASHSEED"] = "0"
# Several tests share the cores, and OpenMP's threads would spend them on spinning.
os.environ["GOMP_SPINCOUNT"] = "1000"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    modes = "gloo", "uncuttable", *stand_ins.ROWS, "nccl"
    parser.addoption(
        "--backend",
        type=lambda name: name.strip().lower(),
        choices=modes,
        help="run the cases on this alone",
    )
    parser.addoption(
        "--cases",
        type=Path,
        default=Path(__file__).with_name("cases"),
        help="a folder with faulty/, fixed/ and correct/",
    )


@pytest.fixture
def default_hash_seeds(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED")


def _current_file():
    return os.environ["PYTEST_CURRENT_TEST"].partition("::")[0]


@pytest.fixture(scope="session")
def labs():
    """`labs(4)` is a running lab of 4 CPU ranks, shared by all tests that ask for the same.

    `labs(4, "queued")` is one on a stand-in. Only the most recently used are kept, since every
    lab of a worker together would take gigabytes. No file of tests sees another's variables.
    """
    running, own_names, last_file = {}, {}, {}

    def get(ranks, mode="gloo", **options):
        key = ranks, mode, repr(options)
        if key not in running:
            arguments = stand_ins.arguments(mode)
            arguments["preload"] += ["torch._dynamo"] if ranks in (2, 3) else []
            with stand_ins.rows(), mock.patch.dict(os.environ):
                if key == (4, "gloo", "{}"):
                    os.environ.pop("PYTHONHASHSEED", None)
                running[key] = rankbook.Lab(ranks, seed=0, **arguments, **options)
            own_names[key] = running[key]["list(globals())"][0]
        elif last_file[key] != _current_file():
            drop = f"[*map(globals().pop, globals().keys() - {own_names[key]})].clear()"
            running[key][f"{drop}, __import__('gc').collect()"]
        running[key], last_file[key] = running.pop(key), _current_file()
        if len(running) > KEPT_LABS:
            running.pop(next(iter(running))).stop()
        return running[key]

    yield get
    for lab in running.values():
        lab.stop()
