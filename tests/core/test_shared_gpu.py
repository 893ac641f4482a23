"""Several NCCL ranks on one GPU. Only the tests marked gpu run NCCL itself."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from absent_gpus import ABSENT_GPUS

import rankbook
from rankbook._cli import main
from rankbook._cluster.placement import Placement
from rankbook._core.devices import DEVICE_TYPES, Machine, choose
from rankbook._features.explorer.choice import Choice
from rankbook._features.explorer.run import run
from rankbook._features.report.replay.program import read

ONE, TWO = (Machine({"cuda": count}, ["gloo", "nccl"]) for count in (1, 2))


@pytest.fixture
def place(labs):
    def place(machine, **asked):
        return Placement(replace(labs(2)._session.settings, device=None, **asked), machine)

    return place


def specs(placement):
    host = {"cores": 2, "interface": "eth1"}
    return [placement.spec(rank, host, ("127.0.0.1", 1)) for rank in range(4)]


def test_each_rank_of_each_machine_claims_a_host_of_its_own(place):
    ranks = specs(place(ONE, ranks=4, backend="nccl", machines=2))
    # Unlike `defaults`, `env` wins over what a rank inherits.
    assert len({spec["env"]["NCCL_HOSTID"] for spec in ranks}) == 4
    for spec in ranks:
        assert (spec["device"], spec["defaults"]["NCCL_NET"]) == ("cuda:0", "Socket")
        assert spec["defaults"]["NCCL_SOCKET_IFNAME"] == "eth1"


@pytest.mark.parametrize(("machine", "backend"), [(TWO, "nccl"), (ONE, "gloo")])
def test_other_labs_leave_nccl_s_transports_alone(place, machine, backend):
    for spec in specs(place(machine, ranks=4, backend=backend, machines=2)):
        assert not {"NCCL_HOSTID", "NCCL_NET"} & {*spec["env"], *spec["defaults"]}


@pytest.mark.parametrize(
    ("device", "indices", "visible"),
    [("0,0,0,0", "0000", []), ("0,1,0,1", "0101", []), ("5,2,3,7", "2013", [2, 3, 5, 7])],
)
def test_local_rank_is_the_index_of_the_ranks_device(labs, device, indices, visible):
    settings = replace(labs(2)._session.settings, ranks=4, backend="nccl", device=device)
    ranks = specs(Placement(settings, Machine({"cuda": 8}, ["nccl"])))
    assert [(spec["env"]["LOCAL_RANK"], spec["device"], spec["visible"]) for spec in ranks] == [
        (index, f"cuda:{index}", visible) for index in indices
    ]


def test_picked_devices_count_among_those_that_the_user_left_visible():
    cuda, name = DEVICE_TYPES["cuda"], "CUDA_VISIBLE_DEVICES"
    assert cuda.showing([1, 2], {}) == {name: "1,2"}
    assert cuda.showing([1, 2], {name: "7,GPU-ab12,4"}) == {name: "GPU-ab12,4"}
    assert cuda.showing([1], {"HIP_VISIBLE_DEVICES": "4,5"})["HIP_VISIBLE_DEVICES"] == "5"


def test_another_machine_must_have_the_devices_that_were_planned(place):
    place(ONE, ranks=4, backend="nccl", machines=2).check("node1", TWO)
    with pytest.raises(ValueError, match=r"On node1: .* cannot use cuda:0,cuda:1"):
        place(TWO, ranks=4, backend="nccl", machines=2).check("node1", ONE)


def test_the_sweep_and_the_explorer_say_that_timings_mean_nothing(labs, monkeypatch):
    lab = labs(2)
    monkeypatch.setattr(
        lab._session.cluster, "plan", lab._session.cluster.plan._replace(shared=True)
    )
    sweep = lab.sweep(sizes="1K", warmup=1, repeats=1)
    for text in (repr(sweep), sweep.figure().to_json(), run(lab._session, Choice(ranks=2)).verdict):
        assert "timings mean nothing" in text


@pytest.mark.slow
def test_a_report_s_script_and_start_cell_share_the_gpu_again(tmp_path, monkeypatch):
    with rankbook.Lab(2, device="cpu") as lab:
        lab.run("import os\nprint('network:', os.getenv('NCCL_NET'))\ndist.barrier()")
    (tmp_path / "sitecustomize.py").write_text(ABSENT_GPUS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("GPUS", "1")
    monkeypatch.setenv("NCCL_HOSTID", "inherited")
    lab._session.cluster.plan = choose(2, "nccl", None, ONE)
    account = lab.report(tmp_path, verify=True)
    assert "bug.py exited with code 0" in account
    assert "Ranks shared a device" in account
    assert "network: Socket" in (tmp_path / "bug.md").read_text()
    start = read(tmp_path / "bug.ipynb").start
    assert (
        choose(start["ranks"], start["backend"], start["device"], ONE) == lab._session.cluster.plan
    )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_real_nccl_on_one_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    with rankbook.Lab(4, backend="nccl") as lab:
        assert "timings mean nothing" in capsys.readouterr().err
        lab.run("x = torch.ones(1, device=device)\ndist.all_reduce(x)\nprint(x.item())")
        assert "bug.py exited with code 0" in lab.report(verify=True)
        assert lab["x.item()"] == [4] * 4
    assert "NCCL_HOSTID" in Path("bug.py").read_text()
    assert main(["replay", "bug.ipynb", "--yes"]) == 0
    assert main(["check", "--backend=nccl", "--ranks=4", "--timeout=120"]) == 0
