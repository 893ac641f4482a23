"""Recorded jobs on a device that has few streams, and that can fail."""

import pytest
import stand_ins
from jobs import Job, script

from rankbook import read_recording

pytestmark = pytest.mark.broad


def test_recording_takes_no_stream_of_the_jobs(tmp_path):
    with Job(tmp_path, script(stand_ins.OVERLAPPED, "queued")) as job:
        assert job.wait() == 0, job.printed()
    assert not read_recording(job.logs).findings


def test_a_device_side_assert_does_not_end_the_recording(tmp_path):
    code = """
        x = torch.ones(1); dist.all_reduce(x); x.item()
        try: torch.nn.Embedding(10, 4)(torch.tensor([10 * rank])).tolist()
        finally: dist.all_reduce(x); x.item()
        """
    with Job(tmp_path, script(code, "queued")) as job:
        job.wait()
    finding = read_recording(job.logs).findings[0]
    assert (finding.kind, finding.ranks, finding.line) == ("error", (1,), 4), finding.message
    assert "index is out of range" in finding.message
