import textwrap

import pytest

import rankbook

PRELOAD = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel")
IMPORTS = """
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import *
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def mine(tensor, dim=0):
    return tensor.chunk(world_size, dim)[rank]
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def fresh():
    """`fresh(2)` is a restarted lab, so that its reference has no earlier cells to run."""
    labs = {}

    def get(ranks=2):
        if ranks in labs:
            labs[ranks].restart()
        else:
            labs[ranks] = rankbook.Lab(ranks, seed=0, preload=PRELOAD)
        labs[ranks].run(IMPORTS)
        return labs[ranks]

    yield get
    for each in labs.values():
        each.stop()


@pytest.fixture
def audit(fresh):
    def run(code, ranks=2, **options):
        result = fresh(ranks).run(textwrap.dedent(code).lstrip("\n"), **{"audit": True} | options)
        result.said = "\n".join([*(found.message for found in result.findings), result.audit])
        return result

    return run
