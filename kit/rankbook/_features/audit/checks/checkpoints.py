"""A rank must load what it had when the checkpoint was saved, and leave no tensor unset."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from rankbook._core.text import listed, ranks_label
from rankbook._features.audit.checks.fault import RunFault
from rankbook._features.audit.checks.replicas import apart
from rankbook._features.audit.records import EMPTY, PARAMETER, Load, Log, Probe, Update
from rankbook._features.audit.table import CHECKPOINTS, START

LOST = "The resumed run has lost the optimizer's state"
RESTORE = (
    "Save optimizer.state_dict() with the model and load it, or use get_state_dict and "
    "set_state_dict of torch.distributed.checkpoint.state_dict for a sharded model."
)
_SHARDS = (
    "Gather the state before it is saved, with FSDP.optim_state_dict or "
    "torch.distributed.checkpoint, or let each rank save and load a file of its own."
)


def faults(logs: list[Log]) -> Iterator[RunFault]:
    found = [
        *_unmatched(logs),
        *_never_initialized(logs),
        *(f for at in _resumes(logs) for f in _resumed(logs, at)),
    ]
    return islice(sorted([*found, *_random(logs)], key=lambda fault: fault.suspect), 1)


def confirmed(logs: list[Log]) -> bool:
    """Whether the run saved and resumed by itself, so that the load could be checked."""
    return any(_saved_at(logs, index) is not None for index in _resumes(logs))


def _step(log: Log, load: Load) -> int:
    return log.updates[load.updates - 1].step + 1 if load.updates else 0


def _unmatched(logs: list[Log]) -> Iterator[RunFault]:
    # A program may try one prefix, and then another.
    last = [{each.updates: each for each in log.loads if each.what == "model"} for log in logs]
    failed = {r: each for r, own in enumerate(last) for each in own.values() if each.unmatched}
    for rank, load in islice(failed.items(), 1):
        own, given = load.unmatched or ("", "")
        yield RunFault(
            CHECKPOINTS,
            _step(logs[rank], load),
            tuple(failed),
            load.place,
            "load_state_dict loaded nothing, because none of its keys match the model's.",
            f"The checkpoint has keys such as {given!r} and the model {own!r}, and strict=False "
            "hides that. The model keeps the weights that it had.",
            "Add or remove the prefix, or load into the module that was saved, and use "
            "strict=True.",
        )


def _never_initialized(logs: list[Log]) -> Iterator[RunFault]:
    """A broadcast from C++ is not seen, so one rank's having values is enough."""
    found = [
        each for log in logs for each in log.local_tensors.values() if each.used and all(each.shape)
    ]
    filled = {each.name for each in found if each.origin.how != EMPTY}
    empty = sorted(
        (each for each in found if each.name not in filled), key=lambda each: each.kind != PARAMETER
    )
    for first in empty[:1]:
        yield RunFault(
            START,
            first.step,
            tuple(range(len(logs))),
            first.origin.place,
            "Nothing initializes "
            f"{listed(list(dict.fromkeys(each.label for each in empty)), 2)} after to_empty.",
            "The model starts with whatever that memory held.",
            "Initialize or load every parameter and buffer afterwards. A checkpoint does not hold "
            "the buffers that are not persistent.",
            # A cache is filled before it is read.
            suspect=first.kind != PARAMETER,
        )


def _resumes(logs: list[Log]) -> list[int]:
    """The numbers of the optimizer steps that follow a load, or begin with a new optimizer."""
    count = min(len(log.updates) for log in logs)
    loads = {load.updates for log in logs for load in log.loads if load.what == "optimizer"}
    first = {each.optimizer: index for index, each in reversed(list(enumerate(logs[0].updates)))}
    found = sorted({*loads, *first.values()})
    return [i for i in found if i < count and all(log.updates[i].before for log in logs)]


def _saved_at(logs: list[Log], index: int) -> int | None:
    """The step after which some rank had the very weights that it has now."""
    for earlier in reversed(range(index)):
        for log in logs:
            then, now = log.updates[earlier].after, log.updates[index].before
            if then and now and now.weights.any() and np.array_equal(then.weights, now.weights):
                return earlier
    return None


def _resumed(logs: list[Log], index: int) -> Iterator[RunFault]:
    update, saved = logs[0].updates[index], _saved_at(logs, index)
    now = [probe for log in logs if (probe := log.updates[index].before)]
    loads = {e.what: e.place for log in logs for e in log.loads if e.updates == index}
    place = loads.get("optimizer") or loads.get("model") or update.place

    def fault(ranks: list[int], *texts: str, suspect: bool = False) -> RunFault:
        return RunFault(CHECKPOINTS, update.step, tuple(ranks), place, *texts, suspect=suspect)  # type: ignore[arg-type, misc]

    if "optimizer" in loads and (ranks := _share_one_state(now)):
        yield fault(
            ranks,
            f"After the load, the optimizer's state on {ranks_label(ranks)} is rank 0's, which "
            "belongs to another shard of the model.",
            "Weights are then updated with the moments of other weights.",
            _SHARDS,
        )
    then = [] if saved is None else [log.updates[saved].after for log in logs]
    pairs = {r: (a, b) for r, (a, b) in enumerate(zip(then, now, strict=False)) if a}
    if (
        saved is None
        or not loads
        or any(a.weights.shape != b.weights.shape for a, b in pairs.values())
    ):
        return
    if ranks := [
        r for r, (a, b) in pairs.items() if apart(b.weights, a.weights, 0.02).mean() > 0.5
    ]:
        yield fault(
            ranks,
            f"After the load, the weights on {ranks_label(ranks)} are not those that were there "
            "when the checkpoint was saved.",
            "The other ranks got theirs back.",
            "Load on every rank, and give each rank its own shard of a sharded model.",
        )
    ranks = [r for r, (a, b) in pairs.items() if apart(b.states, a.states, 0.02).any()]
    if ranks and not any(pairs[rank][1].states.any() for rank in ranks):
        if "optimizer" in loads or any(log.saved_optimizer for log in logs):
            why = "Its weights are those of the checkpoint, but its moments start from zero."
            headline = f"{LOST} on {ranks_label(ranks)}."
            yield fault(ranks, headline, why, RESTORE, suspect="optimizer" not in loads)
    elif ranks and "optimizer" in loads:
        headline = (
            f"After the load, the optimizer's state on {ranks_label(ranks)} is not the one that "
            "went with these weights."
        )
        yield fault(
            ranks, headline, "The moments are of other weights, or of another step.", _SHARDS
        )
    elif "optimizer" in loads and _restarts(logs[0].updates[saved], update):
        yield fault(
            list(pairs),
            "After the load, the learning rate schedule starts again from its beginning.",
            "The optimizer's state was restored, and the scheduler's was not.",
            "Save scheduler.state_dict() too, and load it.",
            suspect=True,
        )


def _restarts(saved: Update, resumed: Update) -> bool:
    return resumed.scheduled == 0 < saved.scheduled


def _share_one_state(probes: list[Probe]) -> list[int]:
    first = probes[0]
    return [
        rank
        for rank, each in enumerate(probes)
        if np.array_equal(each.states, first.states)
        and (first.states.any(1) & apart(each.weights, first.weights, 0.1)).mean() > 0.5
        and apart(each.gradients, first.gradients, 0.1).any()
    ]


def _random(logs: list[Log]) -> Iterator[RunFault]:
    own = [[load for load in log.loads if load.what == "random"] for log in logs]
    for loads in zip(*own, strict=False):
        before, after = map(set, zip(*(load.generators for load in loads), strict=True))
        resumes = any(e.what == "model" and e.updates == loads[0].updates for e in logs[0].loads)
        if resumes and len(before) > 1 and len(after) == 1 and any(load.seeded for load in loads):
            yield RunFault(
                CHECKPOINTS,
                _step(logs[0], loads[0]),
                tuple(range(len(logs))),
                loads[0].place,
                "Every rank loads the same random state, although each had its own before.",
                "From here on, all ranks draw the same dropout masks, noise and augmentations.",
                "Save the random state of each rank, and give each its own back.",
                suspect=True,
            )
