"""A recovery leaves models right: after it, the ranks compute what one process does."""

import itertools
from pathlib import Path

import pytest
from helpers import passes, run

from rankbook._diagnose.replicas import RUN

POINTS = "before forward", "in forward", "before backward", "in backward"
POINTS += "before step", "after step"
DDP_KINDS = [
    *("ddp", "static graph", "unused parameters", "bucket views", "small buckets", "buffers"),
    *("no_sync", "all options", "builtin hook", "builtin fp16 hook", "python hook", "fp16 hook"),
    *("bf16 hook", "PowerSGD"),
]
SHARDED_KINDS = [
    *("fsdp1", "fsdp1 original parameters", "fsdp2", "fsdp2 accumulation", "tensor parallel"),
    *("gpipe", "1f1b", "interleaved"),
]
# Only with a third rank can one peer get through a collective in which another is left waiting.
ON_THREE = {"ddp", "static graph", "1f1b"}
IMPORT = f"""
import runpy, warnings
warnings.simplefilter("ignore")
if "trainers" not in globals():
    trainers = runpy.run_path({str(Path(__file__).with_name("trainers.py"))!r})
"""
FAIL = """
trainer = trainers["KINDS"][{kind!r}]()
for step in range(3):
    if step == {iteration} and rank in {ranks}:
        trainer.arm({point!r})
    trainer.iterate(step)
"""


def prepared(lab):
    passes(lab, IMPORT)
    return lab


def failure(lab, code, **options):
    result = run(lab, code, **options)
    assert not result.ok
    return "\n".join(finding.message for finding in result.findings)


def follow(lab, message):
    """Run the code that the message gives, as it is copied from there."""
    lines = message.partition(RUN + "\n")[2].splitlines()
    if code := "\n".join(itertools.takewhile(lambda line: line.startswith(" "), lines)):
        result = lab.run(code, check=False, timeout=120)
        assert not result.findings, result.findings[0].message


def goes_on_as_one_process(lab, kind, message):
    steps = lab["trainer.steps"]
    assert ("a step apart" in message) == (len({*steps}) > 1), (steps, message)
    load = "load a checkpoint" in message
    assert not (load and kind in DDP_KINDS), message
    follow(lab, message)
    result = run(lab, f"error = trainer.error_after_three_more({max(steps)}, {load})")
    assert not result.findings, f"{message}\n\n{result.findings[0].message}"
    assert all(error < 1 for error in lab["error"]), (lab["error"], message)


def recovers(lab, kind, iteration, point, ranks):
    code = FAIL.format(kind=kind, iteration=iteration, point=point, ranks=ranks)
    message = failure(lab, code)
    assert "ZeroDivisionError" in message
    assert "our variables are kept" in message
    # Only a rank that needs nothing more from the one that failed can step without it.
    assert "load a checkpoint" not in message or not point.endswith("step"), message
    goes_on_as_one_process(lab, kind, message)


@pytest.mark.slow
@pytest.mark.parametrize("iteration", range(3))
@pytest.mark.parametrize("kind", DDP_KINDS + SHARDED_KINDS)
def test_each_rank_fails_at_each_point(labs, subtests, kind, iteration):
    lab = prepared(labs(3 if kind in ON_THREE else 2))
    everyone = list(range(lab.world_size))
    for point, ranks in itertools.product(POINTS, [*([rank] for rank in everyone), everyone]):
        with subtests.test(point=point, ranks=ranks):
            recovers(lab, kind, iteration, point, ranks)


@pytest.mark.parametrize(
    ("kind", "iteration", "point", "ranks"),
    [
        ("ddp", 1, "before forward", [2]),
        ("ddp", 0, "before step", [0]),
        ("ddp", 1, "in backward", [0, 1, 2]),
        ("static graph", 0, "in backward", [1]),
        ("static graph", 2, "before forward", [2]),
        ("unused parameters", 1, "before backward", [1]),
        ("all options", 2, "before step", [1]),
        ("no_sync", 1, "in forward", [0]),
        ("builtin fp16 hook", 1, "in backward", [1]),
        ("PowerSGD", 2, "after step", [1]),
        ("fsdp1", 1, "in backward", [1]),
        ("fsdp1 original parameters", 0, "in forward", [0]),
        ("fsdp2", 2, "before step", [1]),
        ("fsdp2 accumulation", 1, "in backward", [0, 1]),
        ("tensor parallel", 1, "before step", [0]),
        ("1f1b", 0, "in backward", [0]),
        ("interleaved", 1, "before backward", [1]),
    ],
)
def test_a_rank_fails(labs, kind, iteration, point, ranks):
    recovers(prepared(labs(3 if kind in ON_THREE else 2)), kind, iteration, point, ranks)
