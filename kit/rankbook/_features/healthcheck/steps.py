"""The steps of `rankbook check`, and what to say of a stage that passed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rankbook._core.ops import OPS
from rankbook._core.text import plural


class CheckStep(NamedTuple):
    """Every rank finishes a step before any begins the next. A stage is one or more steps."""

    stage: str
    # The name of an op, or the number of a round of pairs.
    part: Any = None


class CheckState(NamedTuple):
    """A rank in a step: absent, waiting, done, raised, died, silent or vanished."""

    kind: str
    value: Any = None


def steps(ranks: int, only_pairs: bool) -> list[CheckStep]:
    joining = [CheckStep("devices"), CheckStep("rendezvous")]
    pairs = [CheckStep("pairs", number) for number in range(ranks)]
    if only_pairs:
        return joining + pairs
    ops = [CheckStep("ops", op.name) for op in OPS.values() if ranks >= op.min_ranks]
    return [
        *joining,
        CheckStep("barrier"),
        CheckStep("machine groups"),
        *ops,
        *pairs,
        CheckStep("random"),
    ]


def partner(rank: int, number: int, ranks: int) -> int:
    """Each pair comes up once in `ranks` rounds. A rank that gets itself skips the round."""
    return (number - rank) % ranks


def passed(stage: str, states: Mapping[int, CheckState], per_machine: int) -> str:
    ranks = len(states)
    details = {
        "devices": ", ".join(dict.fromkeys(str(state.value) for state in states.values())),
        "rendezvous": f"{plural(ranks, 'rank')} joined",
        "machine groups": f"{plural(ranks // per_machine, 'group')} of {per_machine}",
        "ops": ", ".join(step.part for step in steps(ranks, False) if step.stage == "ops"),
        "pairs": f"{plural(ranks * (ranks - 1) // 2, 'pair')}, both ways",
        "random": "\n".join(f"rank {rank}: {state.value}" for rank, state in states.items()),
    }
    return details.get(stage, "")
