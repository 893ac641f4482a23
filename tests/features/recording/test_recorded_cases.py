"""Each hang and mismatch of cases/, run as a recorded job, is explained as a lab explains it."""

import pytest
from failing_programs import CASES
from jobs import Job, script

# gloo aborts a rank within the call, before that can be written down.
ABORTS = {"alltoall_splits_disagree", "fsdp2_expert_unused", "functional_all_to_all_splits"}
ABORTS |= {"shape_ragged_all_gather"}
# These need no peer to stand still on a backend with streams.
QUEUED = {"barrier_in_rank0_save", "ddp_uneven_batches", "object_gather_per_local_key"}
QUEUED |= {"order_broadcast_vs_allreduce", "p2p_both_send_first", "skip_backward_on_zero_loss"}
# Its set is ordered by addresses, which two processes sometimes order alike.
BY_CHANCE = {"gradients_reduced_in_set_order"}


RECORDED = [
    (name, mode)
    for name, case in CASES.items()
    if {"hang", "mismatch"} & {*case.kinds} and name not in BY_CHANCE
    for mode in ["gloo", *["queued"] * (name in QUEUED)]
]


@pytest.mark.broad
@pytest.mark.parametrize(("name", "mode"), RECORDED)
def test_case(name, mode, labs, tmp_path):
    code, size = CASES[name].code, CASES[name].size
    # The prelude takes the place of the first line, which is a comment.
    with Job(tmp_path, script(code.partition("\n")[2], mode), size) as job:
        recording = job.until(lambda seen: seen.outcome == "failed" and settled(seen, job))
    print(recording)
    found = recording.findings[0]
    if name in ABORTS and found.kind == "crash":
        assert "SIGABRT" in found.message
        assert code.splitlines()[found.line - 1].endswith("# here")
        return
    in_lab = labs(size, mode).run(code, check=False, timeout=120).findings[0]
    assert found.kind == in_lab.kind
    if found.line != in_lab.line:
        # With no majority, a lab points at whichever rank came later.
        assert len(in_lab.ranks) == size
        assert code.splitlines()[found.line - 1].endswith("# here")
    if CASES[name].ranks is not None:
        assert found.ranks == in_lab.ranks


def settled(recording, job):
    """The first two ranks that disagree make a finding, but it takes all to name the odd one."""
    traces = recording._traces.values()
    quiet = all(t.last.still > 1 or t.last.exit is not None or t.last.child for t in traces)
    return (quiet and len(traces) == recording.world_size) or job.process.poll() is not None
