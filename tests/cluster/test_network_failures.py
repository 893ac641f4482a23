"""A connection between two ranks is closed while every rank lives."""

import pytest
import stand_ins
from helpers import passes, run

pytestmark = pytest.mark.broad

# Rank 1 shuts down one of the new group's connections, so a third rank notices nothing.
CUT = """
    import os, socket
    from rankbook._rank.recovery.sockets import open_sockets
    before, x = open_sockets(), torch.ones(4)
    group = dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
    loss = model(torch.ones(2)).sum()
    dist.barrier(group); dist.barrier()
    for descriptor, _ in sorted(open_sockets() - before) if rank == 1 else ():
        with socket.socket(fileno=os.dup(descriptor)) as own:
            listens = own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if not listens and own.getpeername()[1] != int(os.environ["MASTER_PORT"]):
                own.shutdown(socket.SHUT_RDWR)
                break
    """
CALLS = {
    "blocking": "dist.all_reduce(x, group=group); x.tolist()",
    "caught": "try: dist.all_reduce(x, group=group)\nexcept RuntimeError: pass",
    "ddp": "loss.backward()",
}


@pytest.mark.parametrize(
    ("ranks", "mode", "name"), [*((3, "gloo", name) for name in CALLS), (2, "queued", "blocking")]
)
def test_the_cell_ends_with_a_finding_that_blames_no_crash(labs, ranks, mode, name):
    with stand_ins.rows():
        lab = labs(ranks, mode)
        passes(lab, CUT)
        result = run(lab, CALLS[name], timeout=30)
        said = "\n".join(finding.message for finding in result.findings)
        assert {finding.kind for finding in result.findings} == {"error"}, said
        assert "No rank has died" in said
        assert "variables are kept" in said
        assert "Stopped at the timeout" not in said
        again = "y = torch.ones(1); dist.all_reduce(y, group=group); assert y.item() == world_size"
        passes(lab, f"{again}\ndel model, loss; dist.destroy_process_group(group)")
