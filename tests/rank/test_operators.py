"""Every operator of this torch that communicates or waits passes rankbook's hook."""

import pytest
import torch
import torch.distributed as dist
from helpers import fails, passes

UNHOOKED = """
needs_a_hook = [
    schema.name
    for schema in torch._C._jit_get_all_schemas()
    if schema.name.startswith("_c10d_functional::wait")
    or (schema.name.startswith("c10d::") and "ProcessGroup" in str(schema))
]
hooked = torch._C._dispatch_has_kernel_for_dispatch_key
unhooked = [name for name in needs_a_hook if not hooked(name, "BackendSelect")]
"""
# Only accelerators' backends have this operator, so here it is made of gloo's gather.
GATHER_SINGLE = """
def gather_single(output, given, group, root, *_):
    outputs = [list(output.chunk(world_size))] if rank == root else []
    cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return output, torch.ops.c10d.gather_.default.redispatch(cpu, outputs, [given], group, root)

library = torch.library.Library("c10d", "IMPL")
library.impl("gather_into_tensor_", gather_single, "CPU")
"""


def test_torch_has_no_operator_that_the_hook_misses(labs):
    lab = labs(3)
    passes(lab, UNHOOKED)
    assert {"c10d::allreduce_", "_c10d_functional::wait_tensor"} <= {*lab.pull("needs_a_hook")}
    assert lab.pull("unhooked") == []


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this torch has no gather_single")
def test_a_gather_into_one_tensor_is_diagnosed_and_works_after_the_recovery(labs):
    lab = labs(3)
    lab.run(GATHER_SINGLE)
    lab.run("x, y = torch.tensor([rank + 1.0]), torch.zeros(3) if rank == 1 else None")
    hang = fails(lab, "if rank: dist.gather_single(x, y, dst=1)", "hang")
    assert "waits in gather(float32[1], dst=1)" in hang.message
    result = passes(lab, "dist.gather_single(x, y, dst=1)", show=True)
    assert [(call.op, call.root, call.nbytes) for call in result.calls] == [("gather", 1, 4)] * 3
    assert lab.pull("y.tolist()", 1) == [1, 2, 3]
    assert lab.show().data


@pytest.mark.skipif(
    not hasattr(torch.ops._c10d_functional, "wait_tensors"), reason="this torch has no wait_tensors"
)
def test_a_wait_for_several_tensors_is_diagnosed_and_ended(labs):
    lab = labs(3)
    code = """
        ops = torch.ops._c10d_functional
        if rank >= {}:
            parts = [torch.ones(1), torch.ones(2)]
            sums = ops.wait_tensors(ops.all_reduce_coalesced(parts, "sum", dist.group.WORLD))
        """
    assert "variables are kept" in fails(lab, code.format(1), "hang", timeout=60).message
    passes(lab, code.format(0))
    assert lab["torch.cat(sums).tolist()"] == [[3, 3, 3]] * 3
