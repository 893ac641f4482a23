"""Calls that are alike share a template. Those of one line that differ in anything must not."""

import pytest
from helpers import fails, passes


def own(result):
    return [call for call in result.calls if call.rank == 0]


def test_calls_from_one_line_keep_their_own_arguments(labs):
    code = """
        pairs, numbers = torch.ones(3, 2), torch.ones(3, dtype=torch.complex64)
        for _ in range(2):
            for x in (pairs, pairs[:], numbers, pairs.double(), pairs[0]):
                for op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
                    dist.all_reduce(x, op)
            for root in (0, 1):
                dist.broadcast(pairs, root)
        """
    kinds = [("float32", (3, 2))] * 2 + [
        ("complex64", (3,)),
        ("float64", (3, 2)),
        ("float32", (2,)),
    ]
    expected = [(*kind, op, None) for kind in kinds for op in ("SUM", "AVG")]
    expected += [("float32", (3, 2), None, root) for root in (0, 1)]
    calls = own(passes(labs(2), code))
    assert [(c.dtype, c.shape, c.reduce_op, c.root) for c in calls] == expected * 2
    assert [call.seq for call in calls] == list(range(1, 25))


def test_calls_from_one_line_keep_their_own_module_and_thread(labs):
    code = """
        import threading
        class Summing(torch.nn.Module):
            def forward(self, x):
                dist.all_reduce(x)
                return x
        twice = torch.nn.Sequential(Summing(), Summing())
        twice(torch.ones(2))
        other = threading.Thread(target=twice, args=(torch.ones(2),), name="other")
        other.start(); other.join()
        """
    seen = [(call.module, call.thread) for call in own(passes(labs(2), code))]
    assert seen == [(module, thread) for thread in ("MainThread", "other") for module in "01"]


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_reduce(torch.ones(4 + odd))",
        "dist.all_reduce(torch.ones(4), (dist.ReduceOp.SUM, dist.ReduceOp.MAX)[odd])",
        "dist.all_to_all_single(torch.ones(4), torch.ones(4), [2, 2], [2 - odd, 2 + odd])",
    ],
)
def test_a_line_that_agreed_before_is_still_checked(labs, call):
    code = f"for step in range(5):\n    odd = step == 3 and rank == 0\n    {call}"
    assert fails(labs(2), code, "mismatch").line == 3


@pytest.mark.parametrize("size", [4, 4000])
def test_an_overflow_is_seen_although_one_rank_brings_little(labs, size):
    code = f"dist.all_reduce(torch.full(({size},), (3e38, 3e38, 1.0)[rank]))"
    (finding,) = labs(3).run(code).findings
    assert (finding.kind, finding.ranks) == ("nonfinite", (0, 1, 2))
    assert "overflowed" in finding.message


def test_calls_inside_the_same_functions_keep_their_own_line_and_phase(labs):
    code = """
        def reduce(x, first):
            if first: dist.all_reduce(x)
            else: dist.all_reduce(x)
        def forward(*args): reduce(*args)
        for _ in range(2):
            for function in (reduce, forward):
                function(torch.ones(2), True), function(torch.ones(2), False)
        """
    seen = [(call.line, call.phase) for call in own(passes(labs(2), code))]
    assert seen == [(line, phase) for phase in (None, "forward") for line in (2, 3)] * 2


def test_code_that_is_compiled_anew_is_not_taken_for_the_code_before(labs):
    code = """
        for line in range(1, 40):
            exec(compile("\\n" * (line - 1) + "dist.barrier()", f"/made/{line}.py", "exec"))
        """
    seen = [(call.file, call.line) for call in own(passes(labs(2), code))]
    assert seen == [(f"/made/{line}.py", line) for line in range(1, 40)]


def test_calls_from_one_line_follow_the_meshes_that_come_and_go(labs):
    code = """
        import gc
        def reduce(): dist.all_reduce(torch.ones(2), group=group)
        def named(name):
            return dist.DeviceMesh.from_group(group, device.type, mesh_dim_names=(name,))
        group = dist.new_group()
        reduce(); older = named("a")
        reduce(); newer = named("b")
        reduce(); del newer; gc.collect()
        reduce()
        """
    calls = own(passes(labs(2), code))
    assert [call.mesh_dim for call in calls if call.op == "all_reduce"] == [None, "a", "b", "a"]


def test_the_map_of_used_parameters_belongs_to_no_layer(labs):
    code = """
        layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model = torch.nn.parallel.DistributedDataParallel(layers, find_unused_parameters=True)
        model(torch.ones(2)).sum().backward()
        """
    calls = [call for call in own(passes(labs(2), code)) if call.phase == "backward"]
    assert [(call.dtype, call.module) for call in calls] == [("float32", ""), ("int32", None)]
