"""What the self-test runs, and on which devices."""

from collections.abc import Iterator
from typing import NamedTuple

from rankbook._core import devices
from rankbook._core.devices import BACKENDS, DevicePlan, Machine
from rankbook._core.ops import OPS
from rankbook._features.selftest.case import FOLDER, Case

OPS_ROW = "ops"
FAULTS = {
    "hang": "ddp_uneven_batches",
    "mismatch": "order_broadcast_vs_allreduce",
    "exception": "exception_while_peers_wait",
    "device-side assert": "embedding_index_out_of_range",
    "dead rank": "crash_segfault_in_native_code",
}
ROWS = (OPS_ROW, *FAULTS)
STEPS = {"DDP step": "ddp_step_as_one_process", "FSDP2 step": "fsdp2_step_as_one_process"}
RESULT = "result"
COLUMNS = (RESULT, *STEPS)
# The fewest among which one rank differs from a majority.
DEFAULT_RANKS = 3

# A backend picks its algorithm by the size of the message.
_OP = """\
from rankbook._core.ops import OPS
from rankbook._rank.op_check import count_wrong

for dtype, count in (torch.float32, 4096), (torch.bfloat16, 1 << 18):
    if wrong := count_wrong(OPS[{name!r}].along(0), {{}}, dtype, count, device):
        raise ValueError(f"{name} of {{dtype}} gave {{wrong}} wrong elements")
"""


class TableCell(NamedTuple):
    """One cell of the table: the cases that must all pass, and what is left out."""

    column: str
    cases: list[Case]
    note: str = ""


def choose(
    ranks: int | None, backend: str | None, device: str | None, machine: Machine
) -> DevicePlan:
    """Unlike `start`, it prefers a single accelerator to the CPU, and lets the ranks share it."""
    usable = [option for option in devices.options(machine) if option.reason is None]
    # As for `rankbook check`, gloo means the CPU unless a device is named.
    if device is None and backend is None:
        device = next((option.device for option in usable if option.device != "cpu"), "cpu")
    elif device is None:
        device = next((option.device for option in usable if option.backend == backend), None)
    plan = devices.choose(None, backend, device, machine)
    if ranks is None:
        several = plan.device != "cpu" and len(plan.devices) > 1
        ranks = len(plan.devices) if several else DEFAULT_RANKS
    return devices.choose(ranks, plan.backend, device, machine)


def checks(row: str, plan: DevicePlan) -> Iterator[TableCell]:
    size, queued = len(plan.devices), BACKENDS[plan.backend].queued
    if row == OPS_ROW:
        lacking = ["send/recv"] if plan.device != "cpu" and not queued else []
        cases = [Case(_OP.format(name=name), size=size) for name in OPS if name not in lacking]
        note = f"send/recv was left out, which {plan.backend} lacks on {plan.device}."
        yield TableCell(RESULT, cases, note if lacking else "")
    else:
        case = Case.read(FOLDER / "faulty" / f"{FAULTS[row]}.py").resized(size)
        # A backend with streams has a device behind them, wherever its tensors are.
        device = "" if queued and plan.device == "cpu" else plan.device
        if why := case.obstacle(plan.backend, device):
            yield TableCell(RESULT, [], why)
            return
        yield TableCell(RESULT, [case])
    for column, name in STEPS.items():
        yield TableCell(column, [Case.read(FOLDER / "correct" / f"{name}.py").resized(size)])
