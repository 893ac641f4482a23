"""The steps of `rankbook check`, and what to say when one fails."""

import signal
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from rankbook._devices import BACKENDS
from rankbook._ops import OPS
from rankbook._text import plural, ranks_label


class Step(NamedTuple):
    """Every rank finishes a step before any begins the next. A stage is one or more steps."""

    stage: str
    # The name of an op, or the number of a round of pairs.
    part: Any = None


class State(NamedTuple):
    """A rank in a step: absent, waiting, done, raised, died, silent or vanished."""

    kind: str
    value: Any = None


class CheckError(Exception):
    """The check cannot go on. The arguments are the stage and what to tell the user."""


def steps(ranks: int, only_pairs: bool) -> list[Step]:
    joining = [Step("devices"), Step("rendezvous")]
    pairs = [Step("pairs", number) for number in range(ranks)]
    if only_pairs:
        return joining + pairs
    ops = [Step("ops", op.name) for op in OPS.values() if ranks >= op.min_ranks]
    return [*joining, Step("barrier"), Step("machine groups"), *ops, *pairs, Step("random")]


def partner(rank: int, number: int, ranks: int) -> int:
    """Over as many rounds as there are ranks, each pair meets once. Itself means a round off."""
    return (number - rank) % ranks


def passed(stage: str, states: Mapping[int, State], per_machine: int) -> str:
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


class Fault(NamedTuple):
    text: str
    ranks: list[int]
    pairs: list[tuple[int, int]]


def fault(step: Step, states: Mapping[int, State], spec: Mapping[str, Any]) -> Fault | None:
    """What went wrong in a step, with its first cause first. `ranks` are those at fault."""
    if step.stage == "random" and all(state.kind == "done" for state in states.values()):
        return _repeats(states)
    groups: dict[State, list[int]] = defaultdict(list)
    for rank, state in states.items():
        if state.kind != "done":
            groups[state].append(rank)
    if not groups:
        return None
    order = ("vanished", "died", "silent", "absent", "raised", "waiting")
    ordered = sorted(groups, key=lambda state: order.index(state.kind))
    cause = ordered[0].kind
    ranks = sorted(rank for rank, state in states.items() if state.kind == cause)
    where = step.part if step.stage == "ops" else f"the {step.stage} stage"
    # What a lost rank's peers raise is only an echo.
    shown = [s for s in ordered if s.kind != "raised" or cause not in order[:2]]
    lines = [_line(state, groups[state], where, spec) for state in shown]
    pairs = []
    if step.stage == "pairs" and cause in ("raised", "waiting"):
        ends = [(rank, partner(rank, step.part, len(states))) for rank in ranks]
        pairs = sorted({(min(pair), max(pair)) for pair in ends})
        lines.insert(0, "The exchange failed between " + "; ".join(map(_pair, pairs)) + ".")
    elif cause == "waiting":
        ranks = []
    return Fault("\n".join([*lines, _advice(step.stage, cause, spec)]), ranks, pairs)


def _pair(pair: tuple[int, int]) -> str:
    return f"ranks {pair[0]} and {pair[1]}"


def _repeats(states: Mapping[int, State]) -> Fault | None:
    numbers = [state.value for state in states.values()]
    if same := [rank for rank, state in states.items() if numbers.count(state.value) > 1]:
        text = f"{ranks_label(same).capitalize()} drew a number that another rank drew too."
        return Fault(f"{text}\nLook for a start-up file that fixes torch's seed.", same, [])
    return None


def _line(state: State, ranks: list[int], where: str, spec: Mapping[str, Any]) -> str:
    who = ranks_label(ranks).capitalize()
    if spec["machines"] > 1:
        machines = ranks_label({rank // spec["ranks"] for rank in ranks})
        who += f" ({machines.replace('rank', 'machine')})"
    if state.kind == "died":
        names = {-number: f"by {number.name}" for number in signal.Signals}
        return f"{who} died in {where}, {names.get(state.value, f'with code {state.value}')}."
    return {
        "vanished": f"{who} went away: the check on that machine no longer answers.",
        "silent": f"{who} stopped answering in {where}.",
        "absent": f"{who} never arrived at {where}.",
        "raised": f"{who} failed in {where}: {state.value}",
        "waiting": f"{who} still waited in {where} when the time was up.",
    }[state.kind]


def _advice(stage: str, cause: str, spec: Mapping[str, Any]) -> str:
    backend = BACKENDS[spec["backend"]]
    if cause == "vanished":
        return "See what the check printed there, and whether the network between you is up."
    if cause == "died":
        return "Try --verbose for its last words. SIGKILL often means that memory ran out."
    if cause in ("silent", "absent"):
        return (
            "Such a process is stopped, swapped out or stuck in a driver: look at its state in "
            "`ps` and at `dmesg`. On a busy machine, try a longer --timeout."
        )
    if stage == "devices":
        return "See whether another program holds that device, and whether its driver works."
    hints = [f"Try --verbose for {backend.name}'s own log"]
    if cause == "waiting":
        hints.append(f"a --timeout above {spec['timeout']:g} s")
    if spec["machines"] > 1 and backend.interface_variable:
        hints.append(f"another network interface in {backend.interface_variable}")
    firewall = " Ranks connect on arbitrary ports, which a firewall may block."
    return ", or ".join(hints) + "." + (firewall if spec["machines"] > 1 else "")
