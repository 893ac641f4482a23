"""What a failure has done to the ranks' models: which need a reset, and which are a step apart."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rankbook._core.protocol import ModelState, OptimizerState, Survey
from rankbook._core.text import alike, plural, ranks_label

Key = tuple[Any, ...]
Surveys = Mapping[int, Survey]
RUN = "Before you continue training, run this in a %%px cell:"


@dataclass
class Realignment:
    sentences: list[str] = field(default_factory=list)
    code: list[str] = field(default_factory=list)
    # The optimizers whose steps the advice has dealt with, and those that cannot be fixed.
    settled: set[str] = field(default_factory=set)
    spoiled: dict[str, str] = field(default_factory=dict)

    def invalidate(self, optimizer: str, why: str) -> None:
        self.spoiled[optimizer] = why
        self.settled.add(optimizer)
        self.sentences.append(
            f"{why} The model raises until you load a checkpoint into it on all ranks, or build it "
            "again."
        )

    def lines(self) -> list[str]:
        if not self.code:
            return self.sentences
        return [*self.sentences, RUN, *(f"    {line}" for line in self.code)]


def resets(surveys: Surveys) -> dict[Key, int]:
    """The models to reset, each with the lowest `iteration` that one of its ranks has reached.

    A model that is at the same point between two passes on every rank is left alone, so that
    a later cell can go on from there.
    """
    found = {}
    for key, by_rank in _by_key(surveys).items():
        states = [state for own in by_rank.values() for state in own]
        phases = {frozenset(s.phase for s in own if s.phase) for own in by_rank.values()}
        if len(phases) > 1 or any(state.midway for state in states):
            found[key] = min(state.iteration for state in states)
    return found


def advise(surveys: Surveys, reset: Collection[Key]) -> Realignment:
    advice, models = Realignment(), _by_key(surveys)
    optimizers: dict[str, dict[int, OptimizerState]] = defaultdict(dict)
    for rank, survey in surveys.items():
        for name, state in survey.optimizers.items():
            optimizers[name][rank] = state
    for name, states in optimizers.items():
        copyable = all(state.copyable for state in states.values())
        tainted = [rank for rank, state in states.items() if state.tainted]
        if tainted and not (copyable and _has_intact_replicas(name, tainted, surveys)):
            why = f"`{name}` stepped on {ranks_label(tainted)} after a call that was aborted"
            advice.invalidate(name, f"{why}, so its parameters are wrong there.")
        elif not copyable:
            _catch_up(advice, name, states, surveys)
    # An earlier wrapper of the same module may live on without a name.
    for by_rank in sorted(models.values(), key=lambda each: not each[min(each)][0].name):
        _copy(advice, {rank: own[0] for rank, own in by_rank.items() if len(own) == 1}, surveys)
        _unnamed(advice, by_rank)
    _clear(advice, optimizers, [models[key] for key in reset], surveys)
    return advice


def _has_intact_replicas(optimizer: str, tainted: list[int], surveys: Surveys) -> bool:
    models = [model for rank in tainted for model in surveys[rank].models]
    return all({*m.replicas} - {*tainted} for m in models if optimizer in m.optimizers)


def _by_key(surveys: Surveys) -> dict[Key, dict[int, list[ModelState]]]:
    models: dict[Key, dict[int, list[ModelState]]] = defaultdict(lambda: defaultdict(list))
    for rank, survey in surveys.items():
        for state in survey.models:
            models[state.key][rank].append(state)
    return models


def _catch_up(
    advice: Realignment, name: str, everywhere: Mapping[int, OptimizerState], surveys: Surveys
) -> None:
    """Shards and stages cannot be copied from another rank, but a missing step can be taken."""
    states = {rank: state for rank, state in everywhere.items() if state.steps is not None}
    steps = {rank: state.steps or 0 for rank, state in states.items()}
    if len(states) < 2 or not any(state.used for state in states.values()):
        return
    most = max(steps.values())
    behind = [rank for rank in states if steps[rank] < most]
    torn = [rank for rank, state in states.items() if state.torn]
    ahead = [rank for rank in states if rank not in behind]
    # Ranks that wait for each other cannot be further apart, so these train on their own.
    if behind and (most - min(steps.values()) > 1 or not states[ahead[0]].communicated):
        return
    if torn and (behind or len(torn) < len(states)):
        text = f"the failure happened inside `{name}.step()` on {ranks_label(torn)}"
        _give_up(advice, name, states, f"The ranks are a step apart: {text}.")
        return
    if behind:
        text = f"The ranks are a step apart: {_counts(f'`{name}`', steps)}."
        if lacking := [rank for rank in behind if states[rank].gradients != "whole"]:
            text += f" The gradients for the missing step are incomplete on {ranks_label(lacking)}."
            _give_up(advice, name, states, text)
            return
        advice.sentences.append(
            f"{text} The code below takes the missing step. If your loop has more to do before "
            "that step, such as clipping, add it."
        )
        scalers = surveys[behind[0]].scalers
        step = [f"{name}.step()"]
        if len(scalers) == 1:
            step = [f"{scalers[0]}.step({name})", f"{scalers[0]}.update()"]
        advice.code += _only_on(behind, step)
        advice.settled.add(name)
    for scheduler in states[ahead[0]].schedulers:
        epochs = {
            r: s.schedulers[scheduler] for r, s in states.items() if scheduler in s.schedulers
        }
        if max(epochs.values()) - min(epochs.values()) == 1:
            if not behind:
                text = _counts(f"`{scheduler}`", epochs, "")
                advice.sentences.append(f"The ranks are a step apart: {text}.")
            late = [rank for rank in epochs if epochs[rank] < max(epochs.values())]
            advice.code += _only_on(late, [f"{scheduler}.step()"])
            advice.settled.add(name)


def _give_up(
    advice: Realignment, name: str, states: Mapping[int, OptimizerState], text: str
) -> None:
    if any(state.distributed for state in states.values()):
        advice.invalidate(name, text)
    else:
        # Nothing proves that plain parameters on different ranks belong to one model.
        advice.sentences.append(
            f"{text} If the ranks train one model, load a checkpoint into it on all of them."
        )


def _copy(advice: Realignment, states: Mapping[int, ModelState], surveys: Surveys) -> None:
    """DDP's replicas are made equal by a copy from the rank that has taken the most steps."""
    first = next(iter(states.values()), None)
    if not first or {*states} != {*first.replicas} or not any(s.used for s in states.values()):
        return
    names = [n for n in first.optimizers if all(n in s.optimizers for s in states.values())]
    own = {rank: [surveys[rank].optimizers[name] for name in names] for rank in states}
    if advice.settled & {*names} or not all(each.copyable for each in own[min(own)]):
        return
    ran = {rank: each for rank, each in own.items() if all(o.steps is not None for o in each)}
    steps = {rank: sum(o.steps or 0 for o in each) for rank, each in ran.items()}
    epochs = {rank: sum(sum(o.schedulers.values()) for o in each) for rank, each in ran.items()}
    model = f"`{first.name}`" if first.name else "a DDP model"
    schedulers = [name for each in own[min(own)] for name in each.schedulers]
    differ = len({state.checksum for state in states.values()} - {None}) > 1
    if len({*steps.values()}) > 1 and (differ or not first.uneven):
        text = f"are a step apart: {_counts(_quoted(names), steps)}"
    elif len({*epochs.values()}) > 1 and not first.uneven:
        text = f"are a step apart: {_counts(_quoted(schedulers), epochs, '')}"
    elif differ:
        sums = alike({rank: state.checksum for rank, state in states.items()})
        text = f"differ between {' and '.join(map(ranks_label, sums.values()))}"
    else:
        return
    intact = {rank: not any(each.torn or each.tainted for each in own[rank]) for rank in states}
    source = max(
        states,
        key=lambda r: (intact[r], steps.get(r) or states[r].steps or 0, epochs.get(r, 0), -r),
    )
    advice.settled.update(names)
    text = f"The replicas of {model} {text}."
    if not all(state.name == first.name != "" for state in states.values()):
        advice.sentences.append(
            f"{text} Send the state_dict of the model and of its optimizer from rank {source} to "
            "the others, and load them there."
        )
        return
    advice.sentences.append(
        f"{text} The code below copies the state of rank {source} to the others."
    )
    parts = [first.name, *names, *schedulers, *(surveys[source].scalers if names else ())]
    everyone = len(states) == len(surveys)
    group = "" if everyone else f", group={first.name}.process_group"
    code = [
        f"for _part in [{', '.join(parts)}]:",
        "    _state = [_part.state_dict()]",
        f"    dist.broadcast_object_list(_state, src={source}{group})",
        "    _part.load_state_dict(_state[0])",
        "del _part, _state",
    ]
    advice.code += code if everyone else _only_on(states, code)


def _unnamed(advice: Realignment, by_rank: Mapping[int, list[ModelState]]) -> None:
    """An optimizer may be in a closure, or a local of a function that has returned on some rank."""
    states = [state for own in by_rank.values() for state in own]
    counts = {rank: {s.steps for s in own if s.steps is not None} for rank, own in by_rank.items()}
    steps = {rank: max(own) for rank, own in counts.items() if own}
    if not steps or max(steps.values()) - min(steps.values()) != 1:
        return
    if any(state.uneven or advice.settled & {*state.optimizers} for state in states):
        return
    # An earlier model of the same shape may still be alive.
    model = next((f"`{state.name}`" for state in states if state.name and state.steps), "a model")
    load = "" if states[0].replicas else ", and load a checkpoint into the model"
    advice.sentences.append(
        f"The ranks are a step apart: {_counts(f'the optimizer of {model}', steps)}. No variable "
        f"holds that optimizer on all of them, so build it again everywhere{load}."
    )


def _clear(
    advice: Realignment,
    optimizers: Mapping[str, Mapping[int, OptimizerState]],
    reset: list[dict[int, list[ModelState]]],
    surveys: Surveys,
) -> None:
    """Advises `zero_grad` where the next backward pass would add to stale gradients."""
    holders: dict[str, set[int]] = defaultdict(set)
    present: dict[str, set[int]] = defaultdict(set)
    for name, states in optimizers.items():
        present[name] = {*states}
        kinds = {state.gradients for state in states.values() if state.steps is not None}
        # Gradients that a step has used on every rank are what a finished loop leaves.
        if any(state.used for state in states.values()) and kinds != {"stepped"}:
            holders[name] = {rank for rank, state in states.items() if state.gradients != "none"}
    for by_rank in reset:
        # Sharded models of one shape are reset together, even those that the cell did not use.
        every = [(rank, model) for rank, own in by_rank.items() for model in own]
        disturbed = {model.name for _, model in every if model.midway or model.phase}
        for rank, model in (each for each in every if each[1].name in disturbed):
            own_name = [model.name] if model.name and model.key[0] != "pipeline" else []
            for name in model.optimizers or own_name:
                present[name].add(rank)
                holders[name] |= {rank} if model.has_gradients else set()
    if names := [name for name, ranks in holders.items() if ranks]:
        advice.sentences.append(
            f"The unfinished iteration has left gradients on "
            f"{ranks_label(set().union(*holders.values()))}, which the next backward pass would "
            "add to."
        )
    for name in names:
        code = [f"{name}.zero_grad()"]
        advice.code += code if len(present[name]) == len(surveys) else _only_on(present[name], code)


def _counts(name: str, steps: Mapping[int, int], when: str = " in this cell") -> str:
    groups = sorted(alike(steps).items(), reverse=True)
    parts = [f"{plural(count, 'step')} on {ranks_label(ranks)}" for count, ranks in groups]
    return f"{name} made {' and '.join(parts)}{when}"


def _quoted(names: list[str]) -> str:
    return " and ".join(f"`{name}`" for name in names)


def _only_on(ranks: Iterable[int], code: list[str]) -> list[str]:
    return [f"if rank in {sorted(ranks)}:", *(f"    {line}" for line in code)]
