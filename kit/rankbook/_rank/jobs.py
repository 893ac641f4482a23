"""The jobs that work on the agent itself."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from rankbook._core.protocol import Connected, DeviceStuckError, Group, Outcome, Repair, Survey
from rankbook._core.records import Channel
from rankbook._rank.agent import Agent
from rankbook._rank.compat import probes, tensors
from rankbook._rank.feature import RankFeature
from rankbook._rank.recovery import inventory, repairs
from rankbook._rank.recovery.groups import ABORT_TIMEOUT

T = TypeVar("T")


def connect(
    agent: Agent,
    _: Outcome,
    epoch: int,
    subgroups: list[Group],
    count: int,
    features: Sequence[RankFeature],
) -> Connected:
    """Build the groups, anew if need be."""
    agent.reserve.release()
    if not agent.features:
        agent.install(features)
    lacking = probes.remarks(skip="" if agent.groups.spec["watch"] else "watch")
    if not agent.watching:
        agent.groups.connect(epoch)
        for group in subgroups:
            _offer(agent, group, dist.new_group(list(group.members)))
        return Connected(False, lacking, [])
    if agent.streams:
        agent.groups.abort()
        if not agent.streams.settles(ABORT_TIMEOUT if agent.stopper.aborting else 2):
            raise DeviceStuckError("a call that cannot be aborted is still on the device")
        if error := agent.streams.clock.error:
            # What was queued behind an aborted call has run on wrong values.
            raise error
        agent.streams.forget()
    agent.watcher.reset(epoch)
    agent.orphans.announce()
    agent.groups.rebuild(epoch, subgroups, count)
    for handle, known in agent.groups.known.items():
        _offer(agent, known.group, handle)
    agent.watcher.broken = False
    remarks = agent.orphans.refuse(agent.namespace)
    for observer in agent.installed.values():
        observer.rebuilt()
    return Connected(True, lacking, remarks)


def survey(agent: Agent, _: Outcome, failed: set[int]) -> Survey:
    """What state the jobs `failed` have left this rank's models in."""
    # Reading a device's memory behind an unfinished call could wait for ever.
    readable = not (agent.streams and agent.streams.unfinished())
    return repairs.survey(agent.models, _inventory(agent), failed, readable)


def repair(agent: Agent, _: Outcome, decision: Repair) -> list[str]:
    """Returns remarks on what could not be kept."""
    return repairs.carry_out(agent.models, _inventory(agent), decision)


def refuse_models(agent: Agent, _: Outcome) -> None:
    repairs.refuse_all(_inventory(agent))


def _inventory(agent: Agent) -> inventory.Inventory:
    frames = agent.frames
    return inventory.take(agent.namespace, [*frames.failure.hidden, *frames.latest.hidden])


def _offer(agent: Agent, group: Group, handle: object) -> None:
    if group.name.startswith("machine") and agent.names["rank"] in group.members:
        agent.names["local_group"] = agent.namespace["local_group"] = handle


def unwatched(agent: Agent, _: Outcome, function: Callable[..., T], args: tuple[Any, ...]) -> T:
    agent.watcher.exempt = True
    try:
        with agent.interruptible(), tensors.plain_functions():
            return function(agent.namespace, *args)
    finally:
        agent.watcher.exempt = False


def tallies(agent: Agent, _: Outcome) -> dict[Channel, tuple[int, tuple[int, ...]]]:
    """For each channel, the calls that this rank has made on it, and who else must make them."""
    groups = {known.group.name: known.group.members for known in agent.groups.known.values()}
    return {
        channel: (count, groups[channel.group])
        for channel, count in agent.watcher.counts.items()
        if channel.group in groups
    }


def post_mortem(agent: Agent, _: Outcome, file: str) -> bool:
    """False if the rank has no stopped frames of that cell."""
    if (traceback := agent.frames.traceback(file)) is None:
        return False
    with agent.interruptible():
        agent.console.post_mortem(traceback)
    return True


def release(agent: Agent, _: Outcome, restore: bool) -> None:
    agent.frames.release()
    if restore:
        agent.reruns.restore()
