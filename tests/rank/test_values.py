import pytest
import torch
from helpers import assert_healthy, fails, passes

MODEL = """
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
torch.manual_seed(0)
m = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
"""


@pytest.fixture
def lab(labs):
    return labs(4)


def test_one_rank(lab):
    passes(lab, "if rank == 2: only = torch.tensor(rank)")
    assert lab.pull(" only ", rank=2) == lab.pull("only", rank=2, full=True) == 2
    for full in (False, True):
        with pytest.raises(KeyError, match="not defined on rank 0"):
            lab.pull("only", full=full)
    with pytest.raises(ValueError, match="does not name ranks"):
        lab.pull("only", rank=4)


@pytest.mark.broad
@pytest.mark.parametrize(
    "wrap",
    [
        "fully_shard(parallelize_module(m, mesh['tp'], plan), mesh=mesh['dp'])",
        *(
            pytest.param(wrap, marks=pytest.mark.slow)
            for wrap in (
                "fully_shard(m[0]); fully_shard(m)",
                "parallelize_module(m, mesh['tp'], plan)",
                "m = torch.nn.parallel.DistributedDataParallel(m)",
            )
        ),
    ],
)
def test_a_model_arrives_whole_and_plain_also_after_a_recovery(lab, wrap):
    passes(lab, f"{MODEL}{wrap}\nm(torch.ones(2, 4)).sum().backward()")
    fails(lab, "if rank: dist.barrier()", "hang")
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    plain(torch.ones(2, 4)).sum().backward()

    pulled = lab.pull("m", rank=3, full=True)

    assert type(pulled) is torch.nn.Sequential
    torch.testing.assert_close(pulled(torch.ones(4)), plain(torch.ones(4)))
    for ours, theirs in zip(pulled.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close((ours, ours.grad), (theirs, theirs.grad))
    state = lab.pull("m.state_dict()", full=True)
    torch.testing.assert_close(list(state.values()), list(plain.state_dict().values()))


def test_dtensors_that_the_peers_lack_are_refused_and_hang_nothing(lab):
    passes(lab, f"{MODEL}x = distribute_tensor(torch.arange(5), mesh['tp'], [Shard(0)])")
    passes(lab, "if rank == 3: del x")
    assert lab.pull("x", rank=1).tolist() == [3, 4]
    assert lab.pull("{'x': x}", rank=1, full=True)["x"].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="on rank 3 it does not hold"):
        lab.pull("x", rank=2, full=True)
    assert_healthy(lab)
