"""After a failure: says what state this rank's models are in, and resets those that it is told to.

Only the notebook can decide, because a model must be reset on all of its ranks or on none.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankbook._core.protocol import ModelState, OptimizerState, Repair, Survey
from rankbook._rank import checksums
from rankbook._rank.compat import tensors, world
from rankbook._rank.compat.models import fsdp1, fsdp2, parallel, pipelines, reducers
from rankbook._rank.recovery import refusals, steps
from rankbook._rank.recovery.inventory import Inventory
from rankbook._rank.recovery.models import Models

POWER_SGD = (
    "PowerSGD has lost its error feedback, and makes two iterations without compression before it "
    "starts again."
)
UNCHECKED = (
    "This model could not be checked after an earlier failure, so its gradients might be wrong. "
    "Build it again on all ranks."
)


class _Model(NamedTuple):
    owner: Any
    state: ModelState
    parameters: list[torch.Tensor]
    # The gradients that are in no parameter's `grad`.
    aside: list[torch.Tensor]
    # It takes the agreed `iteration`, and returns remarks.
    reset: Callable[[int], list[str]]


def survey(models: Models, found: Inventory, failed: set[int], readable: bool) -> Survey:
    ran = models.job in failed
    optimizers = {name: each for each in found.optimizers if (name := found.name(each))}
    held = {name: {*map(id, steps.parameters(each))} for name, each in optimizers.items()}
    everything, states = list(_models(models, found)), []
    copyable: set[int] = set()
    for owner, plain, parameters, aside, _ in everything:
        own = {*map(id, parameters)}
        state = plain._replace(
            optimizers=tuple(sorted(name for name in held if held[name] & own)),
            steps=max((models.steps.by_parameter.get(at, 0) for at in own), default=0)
            if ran
            else None,
            # No `zero_grad` clears what an unfinished accumulation has put aside.
            midway=plain.midway or bool(aside and ran and "FSDP" in models.libraries),
            has_gradients=bool(aside) or _has_gradients(parameters, readable),
        )
        if state.replicas:
            copyable |= own
            values = {str(at): p for at, p in enumerate(parameters) if tensors.has_storage(p)}
            checksum = hash(tuple(checksums.read(values).values())) if readable else None
            state = state._replace(used=ran and models.used(owner), checksum=checksum)
        states.append(state)
    in_step = any(id(schedule) in models.midway for schedule in found.schedules)
    known = {id(p) for each in everything for p in each.parameters}
    parts = {id(p) for each in everything if each.state.key[0] != "DDP" for p in each.parameters}

    def describe(name: str, optimizer: Any) -> OptimizerState:
        parameters = steps.parameters(optimizer)
        tally = models.steps.tallies.get(optimizer, steps.Tally())
        if not _has_gradients(parameters, readable):
            gradients = "none"
        elif tally.gradient == steps.last_gradient(optimizer):
            gradients = "stepped"
        else:
            gradients = "partial" if in_step or models.in_backward else "whole"
        # ZeroRedundancyOptimizer keeps each rank's shard of the state in another optimizer.
        wraps = any(isinstance(part, torch.optim.Optimizer) for part in vars(optimizer).values())
        return OptimizerState(
            steps=tally.steps if ran else None,
            torn=ran and id(optimizer) in models.steps.under_way,
            tainted=ran and models.tainted and tally.steps > 0,
            communicated=tally.communicated,
            gradients=gradients,
            used=ran and models.used(optimizer),
            schedulers=_schedulers(found, optimizer),
            copyable=held[name] <= copyable and not (wraps or held[name] & parts),
            distributed=any(
                id(each) in known or hasattr(each, "placements") for each in parameters
            ),
        )

    scalers = [found.name(each) for each in found.scalers if found.name(each) and each.is_enabled()]
    return Survey(states, {name: describe(name, o) for name, o in optimizers.items()}, scalers)


def carry_out(models: Models, found: Inventory, decision: Repair) -> list[str]:
    remarks: list[str] = []
    for model in list(_models(models, found)):
        if model.state.key in decision.resets:
            remarks += _reset(model, decision.resets[model.state.key])
    for optimizer in found.optimizers:
        if why := decision.spoiled.get(found.name(optimizer)):
            _refuse_parameters(found, steps.parameters(optimizer), why)
    models.midway.clear()
    return remarks


def _reset(model: _Model, count: int) -> list[str]:
    try:
        return model.reset(count)
    except Exception as error:
        name = f"`{model.state.name}`" if model.state.name else "A model"
        text = (
            f"{name} was in the middle of an iteration when a cell failed, and could not be reset "
            f"({error}). Build it again on all ranks."
        )
        refusals.refuse(model.owner, text)
        return [text]


def refuse_all(found: Inventory) -> None:
    sharded = [each for each in found.modules if fsdp1.is_sharded(each) or fsdp2.is_sharded(each)]
    for owner in (*found.ddp, *sharded, *found.schedules):
        refusals.refuse(owner, UNCHECKED)


def _refuse_parameters(found: Inventory, parameters: list[torch.Tensor], why: str) -> None:
    held = {*map(id, parameters)}
    users = [module for module in found.modules if held & {*map(id, module.parameters())}]
    text = (
        f"This model cannot be used as an earlier failure has left it. {why} Load a checkpoint "
        "into the model and its optimizer on all ranks, or build them again."
    )
    refusals.refuse_until_loaded(users, parameters, text)


def _models(models: Models, found: Inventory) -> Iterator[_Model]:
    groups = world.registered()
    for model in found.ddp:
        if model.process_group in groups:
            members = tuple(dist.get_process_group_ranks(model.process_group))
            yield _ddp(models, model, found.name(model), members)
    for module in found.modules:
        for library in (fsdp1, fsdp2):
            if library.is_sharded(module) and (root := _fsdp(models, library, module, found)):
                yield root
    for schedule in found.schedules:
        stages = pipelines.stages(schedule)
        if (stages[0].group or dist.group.WORLD) in groups:
            yield _pipeline(models, schedule, found.name(schedule))


def _ddp(models: Models, model: Any, name: str, members: tuple[int, ...]) -> _Model:
    def reset(iteration: int) -> list[str]:
        remarks = [POWER_SGD] * reducers.compresses(model)
        refusals.refuse_old_graphs(model, refusals.accumulators(reducers.renew(model, iteration)))
        return remarks

    parameters, tracked = list(model.parameters()), models.ddp.get(model)
    shapes = tuple(tuple(each.shape) for each in reducers.replicated(model).values())
    alike = len(shapes) == len(parameters) and not parallel.averages_elsewhere(model)
    state = ModelState(
        # A copy of a model was not seen being wrapped.
        ("DDP", members, tracked.key if tracked else name, hash(shapes)),
        name,
        reducers.phase(model),
        # Nothing says whether a backward pass reached a model that is not tracked.
        midway=id(model) in models.midway or (models.in_backward and not tracked),
        iteration=reducers.iteration(model),
        replicas=members if alike else (),
        uneven=reducers.joins(model),
    )
    return _Model(model, state, parameters, [], reset)


def _fsdp(models: Models, library: Any, module: Any, found: Inventory) -> _Model | None:
    def reset(_: int) -> list[str]:
        nodes = fsdp1.accumulators(module) if library is fsdp1 else []
        library.reset(module)
        refusals.refuse_old_graphs(module, nodes)
        return []

    name, midway = found.name(module), any(id(part) in models.midway for part in module.modules())
    # The parameters' shapes may differ between ranks, and depend on what is gathered.
    key = "FSDP", tuple(key for key, _ in module.named_modules())
    try:
        if not library.is_root(module):
            # It may be the root on a rank that got as far as the first forward pass.
            return None
        state = ModelState(key, name, library.phase(module), midway or library.is_midway(module))
        return _Model(module, state, library.shards(module), library.unreduced(module), reset)
    except AttributeError:
        # This torch has other names. The reset will fail too, and the model then raises.
        return _Model(module, ModelState(key, name, (), midway), [], [], reset)


def _pipeline(models: Models, schedule: Any, name: str) -> _Model:
    def reset(exchanges: int) -> list[str]:
        pipelines.reset(schedule, exchanges)
        return []

    stages, count = pipelines.stages(schedule), pipelines.exchanges(schedule)
    key = "pipeline", tuple(sorted(pipelines.members(schedule))), stages[0].num_stages, name
    state = ModelState(key, name, (count,), id(schedule) in models.midway, count)
    parameters = [parameter for stage in stages for parameter in stage.submod.parameters()]
    return _Model(schedule, state, parameters, [], reset)


def _has_gradients(parameters: list[torch.Tensor], readable: bool) -> bool:
    """Those that were set to zero do not count."""
    gradients = [tensors.local_part(p.grad) for p in parameters if p.grad is not None]
    return any(not (readable and tensors.has_storage(each)) or each.any() for each in gradients)


def _schedulers(found: Inventory, optimizer: Any) -> dict[str, int]:
    """Without those that another one steps."""
    own = [
        each
        for each in found.schedulers
        if found.name(each)
        and getattr(each.optimizer, "param_groups", None) is optimizer.param_groups
    ]
    lists = [part for each in own for part in vars(each).values() if type(part) in (list, tuple)]
    inner = {id(item) for items in lists for item in items}
    return {found.name(each): each.last_epoch for each in own if id(each) not in inner}
