import contextlib
import dataclasses
import textwrap

import pytest

import rankbook
from rankbook._cluster.session import Session
from rankbook._features.audit import twin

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


@pytest.fixture(scope="module")
def fresh():
    """`fresh(2)` is a restarted lab. Its twins are restarted too, which spares their imports."""
    labs, twins = {}, {}

    @contextlib.contextmanager
    def small_lab(settings):
        if settings.ranks in twins:
            twins[settings.ranks].restart()
        else:
            quick = dataclasses.replace(settings, preload=PRELOAD)
            twins[settings.ranks] = Session(quick, quiet=True)
        yield twins[settings.ranks]

    def get(ranks=2):
        if ranks in labs:
            labs[ranks].restart()
        else:
            labs[ranks] = rankbook.Lab(ranks, seed=0, preload=PRELOAD)
        labs[ranks].run(IMPORTS)
        return labs[ranks]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(twin, "small_lab", small_lab)
        yield get
    for each in [*labs.values(), *twins.values()]:
        each.stop()


@pytest.fixture
def audit(fresh):
    def run(code, ranks=2, **options):
        result = fresh(ranks).run(textwrap.dedent(code).lstrip("\n"), **{"audit": True} | options)
        result.said = "\n".join([*(found.message for found in result.findings), result.audit])
        return result

    return run
