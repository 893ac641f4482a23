"""Each hang and mismatch of cases/, run as a recorded job, is explained as a lab explains it."""

import re
from pathlib import Path

import pytest
from jobs import Job, script

FAULTY = Path(__file__).parents[2] / "cases" / "faulty"
# Its calls are identical on every rank, down to the line.
INVISIBLE = "order_metric_dict_keys"
# gloo aborts a rank within the call, before that can be written down.
ABORTS = {"alltoall_splits_disagree", "fsdp2_expert_unused", "functional_all_to_all_splits"}
ABORTS |= {"shape_ragged_all_gather"}
# These need no peer to stand still on a backend with streams.
QUEUED = {"barrier_in_rank0_save", "ddp_uneven_batches", "object_gather_per_local_key"}
QUEUED |= {"order_broadcast_vs_allreduce", "p2p_both_send_first", "skip_backward_on_zero_loss"}


def header(path, name):
    return re.search(rf"^# {name}: (.*)", path.read_text(), re.MULTILINE)[1]


CASES = [
    pytest.param(path, mode, id=f"{path.stem}-{mode}")
    for path in sorted(FAULTY.glob("*.py"))
    if re.search("hang|mismatch", header(path, "expect")) and path.stem != INVISIBLE
    for mode in ["gloo", *["queued"] * (path.stem in QUEUED)]
]


@pytest.mark.broad
@pytest.mark.parametrize(("path", "mode"), CASES)
def test_case(path, mode, labs, tmp_path):
    code, size = path.read_text(), int(header(path, "world_size"))
    # The prelude takes the place of the first line, which is a comment.
    with Job(tmp_path, script(code.partition("\n")[2], mode), size) as job:
        recording = job.until(lambda seen: seen.outcome == "failed" and settled(seen, job))
    print(recording)
    found = recording.findings[0]
    if path.stem in ABORTS and found.kind == "crash":
        assert "SIGABRT" in found.message
        assert code.splitlines()[found.line - 1].endswith("# here")
        return
    in_lab = labs(size, mode).run(code, check=False, timeout=120).findings[0]
    assert found.kind == in_lab.kind
    if found.line != in_lab.line:
        # With no majority, a lab points at whichever rank came later.
        assert len(in_lab.ranks) == size
        assert code.splitlines()[found.line - 1].endswith("# here")
    if header(path, "ranks") != "any":
        assert found.ranks == in_lab.ranks


def settled(recording, job):
    """The first two ranks that disagree make a finding, but it takes all to name the odd one."""
    traces = recording._traces.values()
    quiet = all(t.last.still > 1 or t.last.exit is not None or t.last.child for t in traces)
    return (quiet and len(traces) == recording.world_size) or job.process.poll() is not None
