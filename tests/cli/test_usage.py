import sys

import pytest

from rankbook._cli import COMMANDS, main


@pytest.fixture
def rankbook(capsys):
    def run(line):
        with pytest.raises(SystemExit) as ending:
            sys.exit(main(line.split()))
        return ending.value.code, "".join(capsys.readouterr())

    return run


def test_no_command_lists_them_all(rankbook):
    code, output = rankbook("")
    assert code == 2
    assert all(f"    {name} " in output for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_help(rankbook, name):
    code, output = rankbook(f"{name} --help")
    assert (code, output.split()[:3]) == (0, ["usage:", "rankbook", name])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("check --backend mpi", "choose from"),
        ("check --num-gpus 0", "whole number from 1"),
        ("check --num-gpus 999", "too many"),
        ("check --num-machines 2", "need --dist-url"),
        ("check --machine-rank 1", "cannot be 1"),
        ("check --dist-url env://", "tcp://HOST:PORT with"),
        ("check --dist-url tcp://localhost", "tcp://HOST:PORT with"),
        ("check --dist-url tcp://localhost:99999", "tcp://HOST:PORT with"),
        ("check --timeout nan", "between 0 and"),
        ("selftest --ranks 1", "2 or more"),
        ("selftest --ranks 999", "too many"),
        ("replay bug.ipynb --ranks 2.5", "'2.5' is not a whole number"),
        ("replay bug.ipynb --rank 2", "rankbook replay: error: unrecognized"),
        ("shrink bug.ipynb --budget 5m", "'5m' is not a number of seconds"),
    ],
)
def test_bad_flags(rankbook, line, words):
    code, output = rankbook(line)
    assert code == 2
    assert words in output


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("127.0.0.1", "is not host:port"),
        ("127.0.0.1:99999", "is not host:port"),
        ("127.0.0.1:1", "Set RANKBOOK_KEY to the 64 characters"),
    ],
)
def test_join_refuses_before_it_connects(rankbook, monkeypatch, address, words):
    monkeypatch.setenv("RANKBOOK_KEY", "3f9c…")
    assert words in rankbook(f"join {address}")[0]
