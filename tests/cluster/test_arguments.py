import pytest
from IPython.core.error import UsageError

import rankbook
from rankbook._cluster import limits
from rankbook._cluster.arguments import targets
from rankbook._core.devices import Machine, choose
from rankbook._core.flags import parse
from rankbook._core.text import ranks_label

CPU = Machine({"cuda": 0}, ["gloo"])


def gpus(count):
    return Machine({"cuda": count}, ["gloo", "nccl"])


@pytest.mark.parametrize(
    ("asked", "machine", "backend", "devices"),
    [
        ((None, None, None), CPU, "gloo", ["cpu"] * 4),
        ((None, None, None), gpus(1), "gloo", ["cpu"] * 4),
        ((None, None, None), gpus(2), "nccl", ["cuda:0", "cuda:1"]),
        ((3, None, None), gpus(2), "gloo", ["cpu"] * 3),
        ((None, " NCCL", None), gpus(1), "nccl", ["cuda:0"]),
        ((3, "Gloo", "CUDA"), gpus(2), "gloo", ["cuda:0", "cuda:1", "cuda:0"]),
        ((None, None, "3, 1"), gpus(4), "nccl", ["cuda:3", "cuda:1"]),
        ((2, "gloo", "cuda:1"), gpus(4), "gloo", ["cuda:1", "cuda:1"]),
        ((None, None, None), Machine({"xpu": 2}, ["gloo", "xccl"]), "xccl", ["xpu:0", "xpu:1"]),
        ((1, "HCCL", None), Machine({"npu": 2}, ["gloo", "hccl"]), "hccl", ["npu:0"]),
        ((2, None, "cpu"), gpus(8), "gloo", ["cpu"] * 2),
        ((4, "nccl", None), gpus(1), "nccl", ["cuda:0"] * 4),
        ((3, "nccl", "cuda"), gpus(2), "nccl", ["cuda:0", "cuda:1", "cuda:0"]),
        ((None, None, "1,1"), gpus(2), "nccl", ["cuda:1", "cuda:1"]),
        ((2, None, "0,1,0"), gpus(2), "nccl", ["cuda:0", "cuda:1"]),
    ],
)
def test_choosing_devices(asked, machine, backend, devices):
    plan = choose(*asked, machine)
    assert (plan.backend, list(plan.devices)) == (backend, devices)
    shared = "cpu" not in devices and len(set(devices)) < len(devices)
    assert plan.shared == ("timings mean nothing" in plan.note) == shared


def test_falling_back_to_the_cpu_is_said():
    assert "Using the CPU" in choose(4, None, None, gpus(2)).note


@pytest.mark.parametrize(
    ("asked", "machine", "said"),
    [
        (
            (2, "nccl", None),
            CPU,
            r'(?s)backend="gloo": available.*no cuda device and .* without nccl',
        ),
        ((2, "glue", None), CPU, r"(?s)no backend 'glue'.*available"),
        ((2, None, "tpu"), CPU, r"(?s)no device type 'tpu'.*available"),
        ((2, "nccl", "cpu"), gpus(2), r"(?s)nccl on cpu cannot run.*available"),
        ((2, None, "cuda:0,cuda:5"), gpus(2), "only cuda:0 to cuda:1"),
        ((2, None, "cuda:1"), gpus(2), "a device per rank"),
        ((4, None, "cuda"), gpus(2), r'start\(2\).*backend="nccl"\) or .*backend="gloo"\)'),
        ((2, "xccl", "0,0"), Machine({"xpu": 2}, ["gloo", "xccl"]), r'start\(2, device="cpu"\)'),
    ],
)
def test_a_refusal_says_what_is_available(asked, machine, said):
    with pytest.raises(ValueError, match=said):
        choose(*asked, machine)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"ranks": -1}, "from 1 to"),
        ({"ranks": 2.5}, "not 2.5"),
        ({"ranks": 10**6}, "can run up to"),
        ({"ignore": ["hang"]}, "hazard, nonfinite, divergence, leak"),
    ],
)
def test_bad_arguments_start_nothing(options, said):
    with pytest.raises(ValueError, match=said):
        rankbook.Lab(**options)


def test_a_containers_memory_limits_the_ranks(monkeypatch):
    monkeypatch.setattr(limits, "_cgroup", lambda *_: [2**31])
    with pytest.raises(ValueError, match="is free"):
        limits.check_ranks(32, fork=True)


@pytest.mark.parametrize(
    ("line", "ranks", "code"),
    [
        ("x = 1", (0, 1, 2, 3), "x = 1"),
        ("-x", None, None),
        ("-t 0 x = 1", (0,), "x = 1"),
        ("-t1 --show f(-1)", (1,), "f(-1)"),
        ("--targets=0,2 y", (0, 2), "y"),
        ("-T 0, 2 y", (0, 2), "y"),
        ("-t [3, 1] y", (1, 3), "y"),
        ("-t 1: y", (1, 2, 3), "y"),
        ("-t ::2", (0, 2), ""),
        ("-t 0-2", (0, 1, 2), ""),
        ("-t -1", (3,), ""),
        ("-t range(1, 3)", (1, 2), ""),
        ("-t ALL -o r print(f'{rank}')", (0, 1, 2, 3), "print(f'{rank}')"),
        ("-total", (0, 1, 2, 3), "-total"),
    ],
)
def test_flags(line, ranks, code):
    if ranks is None:
        with pytest.raises(UsageError, match=f"no flag {line}"):
            parse(line)
        return
    flags, rest = parse(line)
    assert (targets(flags.targets, 4), rest) == (ranks, code)


@pytest.mark.parametrize("on", [4, [0, 9], "x", "", [], "0-99999999999", 1.5])
def test_wrong_ranks_are_refused(on):
    with pytest.raises(ValueError, match="has ranks 0–3"):
        targets(on, 4)


def test_ranks_label():
    assert [ranks_label(r) for r in ([2], [1, 0], [0, 1, 2, 3, 7])] == [
        "rank 2",
        "ranks 0, 1",
        "ranks 0–3, 7",
    ]
