"""Names the ranks or the pair at fault in a step of `rankbook check`, and what to try."""

import signal
from collections.abc import Mapping
from typing import NamedTuple

from rankbook._core.devices import BACKENDS
from rankbook._core.text import alike, ranks_label
from rankbook._features.healthcheck.spec import Spec, machines_label
from rankbook._features.healthcheck.steps import CheckState, CheckStep, partner

# The likeliest cause first.
_KINDS = ("vanished", "died", "silent", "absent", "raised", "waiting")


class Fault(NamedTuple):
    text: str
    ranks: list[int]
    pairs: list[tuple[int, int]]


def fault(step: CheckStep, states: Mapping[int, CheckState], spec: Spec) -> Fault | None:
    """What went wrong in a step, with its first cause first. `ranks` are those at fault."""
    if step.stage == "random" and all(state.kind == "done" for state in states.values()):
        return _repeats(states)
    groups = alike({rank: state for rank, state in states.items() if state.kind != "done"})
    if not groups:
        return None
    ordered = sorted(groups, key=lambda state: _KINDS.index(state.kind))
    cause = ordered[0].kind
    ranks = sorted(rank for rank, state in states.items() if state.kind == cause)
    where = step.part if step.stage == "ops" else f"the {step.stage} stage"
    # What a lost rank's peers raise is only a consequence.
    shown = [s for s in ordered if s.kind != "raised" or cause not in ("vanished", "died")]
    lines = [_line(state, groups[state], where, spec) for state in shown]
    pairs = []
    if step.stage == "pairs" and cause in ("raised", "waiting"):
        ends = [(rank, partner(rank, step.part, len(states))) for rank in ranks]
        pairs = sorted({(min(pair), max(pair)) for pair in ends})
        lines.insert(0, failed_pairs(pairs))
    elif cause == "waiting":
        ranks = []
    return Fault("\n".join([*lines, _advice(step.stage, cause, spec)]), ranks, pairs)


def failed_pairs(pairs: list[tuple[int, int]]) -> str:
    named = "; ".join(f"ranks {first} and {second}" for first, second in pairs)
    return f"The exchange failed between {named}."


def _repeats(states: Mapping[int, CheckState]) -> Fault | None:
    numbers = [state.value for state in states.values()]
    if same := [rank for rank, state in states.items() if numbers.count(state.value) > 1]:
        text = f"{ranks_label(same).capitalize()} drew a number that another rank drew too."
        return Fault(f"{text}\nLook for a start-up file that fixes torch's seed.", same, [])
    return None


def _line(state: CheckState, ranks: list[int], where: str, spec: Spec) -> str:
    who = ranks_label(ranks).capitalize()
    if spec.machines > 1:
        who += f" ({machines_label({rank // spec.ranks for rank in ranks})})"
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


def _advice(stage: str, cause: str, spec: Spec) -> str:
    backend = BACKENDS[spec.backend]
    if cause == "vanished":
        return "See what the check printed there, and whether the network between you is up."
    if cause == "died":
        return "Try --verbose to see its output. SIGKILL often means that memory ran out."
    if cause in ("silent", "absent"):
        return (
            "Such a process is stopped, swapped out or stuck in a driver: look at its state in "
            "`ps` and at `dmesg`. On a busy machine, try a longer --timeout."
        )
    if stage == "devices":
        return "See whether another program holds that device, and whether its driver works."
    hints = [f"Try --verbose for {backend.name}'s own log"]
    if cause == "waiting":
        hints.append(f"a --timeout above {spec.timeout:g} s")
    if spec.machines > 1 and backend.interface_variable:
        hints.append(f"another network interface in {backend.interface_variable}")
    firewall = " Ranks connect on arbitrary ports, which a firewall may block."
    return ", or ".join(hints) + "." + (firewall if spec.machines > 1 else "")
