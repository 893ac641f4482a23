"""The state of a pipeline's schedule between and within steps."""

import sys
from itertools import chain
from typing import Any

import torch.distributed as dist

MODULE = "torch.distributed.pipelining.stage"
STAGE = f"{MODULE}._PipelineStageBase"
# A stage's methods that run one microbatch, whose number is their first argument.
PASSES = {
    "forward_one_chunk": "forward",
    "backward_one_chunk": "backward",
    "backward_weight_one_chunk": "backward",
}
# What only a step under way holds, in a schedule and in its stages.
_UNDER_WAY = {
    *("_internal_losses", "fwd_recv_ops", "bwd_recv_ops", "unshard_ops", "unsharded_stages"),
    *("backward_counter", "fwd_cache", "bwd_cache", "output_chunks", "backward_state", "dw_runner"),
}


def imported() -> bool:
    """Importing pipelining takes seconds, so that is left to the program."""
    return hasattr(sys.modules.get(MODULE), STAGE.rpartition(".")[2])


def is_stage(value: object) -> bool:
    kind = getattr(sys.modules.get(MODULE), STAGE.rpartition(".")[2], ())
    return issubclass(type(value), kind)


def schedule_class() -> type | None:
    module = sys.modules.get("torch.distributed.pipelining.schedules")
    return getattr(module, "_PipelineSchedule", None)


def stages(schedule: Any) -> list[Any]:
    """None if its constructor raised."""
    own = vars(schedule)
    return [own["_stage"]] if "_stage" in own else list(own.get("_stages", ()))


def members(schedule: Any) -> set[int]:
    return {*dist.get_process_group_ranks(stages(schedule)[0].group or dist.group.WORLD)}


def _flags(schedule: Any) -> list[str]:
    """They say that the stages have exchanged their shapes: for forward, and then for backward."""
    return [name for name in vars(schedule) if name.endswith("_initialized")]


def exchanges(schedule: Any) -> int:
    return sum(getattr(schedule, name) for name in _flags(schedule))


def reset(schedule: Any, agreed_exchanges: int) -> None:
    """Bring it back from the middle of a step. An exchange that a rank has missed is made again."""
    for part in (schedule, *stages(schedule)):
        for name in vars(part).keys() & _UNDER_WAY:
            getattr(part, name).clear()
    for stage in stages(schedule):
        for receive in chain(*stage.args_recv_info.values(), *stage.grad_recv_info.values()):
            # Where a step takes its buffer out, as in torch 2.16, one that is left stops the next.
            if hasattr(receive, "take_buffer"):
                receive.buffer = None
    for name in _flags(schedule)[agreed_exchanges:]:
        setattr(schedule, name, False)
