"""The run of a report's plain script under torchrun."""

import pytest

from rankbook._features.report.verify import verify

LISTENERS = """\
import psutil
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 0:
    torchrun = psutil.Process().parent()
    for process in [torchrun, *torchrun.children(recursive=True)]:
        hosts = {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
        print("listens on", *hosts)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.broad
def test_torchrun_and_its_ranks_listen_on_loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "fabric0")
    monkeypatch.setenv("PET_STANDALONE", "1")

    ending, output = verify(LISTENERS, "bug.py", 2, 200)

    assert ending == "exited with code 0", output
    heard = [line for line in output.splitlines() if line.startswith("listens on")]
    assert heard == ["listens on 127.0.0.1"] * 3
