import pytest

import rankbook
from rankbook._cluster.cell_view import CellView
from rankbook._cluster.scripts import script_cell
from rankbook._core.options import CellOptions


@pytest.fixture(scope="module")
def cuda_labs():
    """Like `labs`, on NCCL. The ranks share the GPUs where there are too few."""
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and torch finds none")
    running = {}

    def get(ranks):
        if ranks not in running:
            running[ranks] = rankbook.Lab(ranks, device="cuda", backend="nccl", seed=0)
        return running[ranks]

    yield get
    for lab in running.values():
        lab.stop()


@pytest.fixture(params=["labs", pytest.param("cuda_labs", marks=pytest.mark.gpu)])
def device_labs(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def pxrun():
    """Does what `%pxrun` does with a line, on any lab."""

    def run(lab, line, **flags):
        return lab._session.collect(
            lab._session.send(script_cell(line, CellOptions(**flags)), None),
            CellView(),
            timeout=280,
        )

    return run
