"""The audit's dealings with a device, on the stand-in or with the device's module replaced."""

import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import stand_ins
import torch
from helpers import run

from rankbook._features.audit.on_rank import reading


def audited(lab, code):
    """The ranks' side of an audit, without the reference run."""
    with mock.patch("rankbook._features.audit.run._audit") as audit:
        result = run(lab, code, audit=True, timeout=20)
    return result, audit.call_args and audit.call_args.args[1].outcomes


@pytest.fixture
def lab(labs):
    with stand_ins.rows():
        yield labs(2, "queued")


@pytest.mark.broad
def test_reading_a_sum_does_not_make_an_async_call_block(lab):
    result, outcomes = audited(lab, stand_ins.OVERLAPPED)
    assert not result.findings, result.findings[0].message
    sums = [each.result for each in outcomes[0].records["Audit"].reductions]
    assert sums == [[0]] + [[2]] * 40


@pytest.mark.broad
def test_a_hang_is_found_while_the_audit_waits_for_the_device(lab):
    code = """
        weight = torch.ones(100, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        weight.grad = torch.ones(100)
        if rank: dist.all_reduce(weight.grad); optimizer.step()
        """
    result, _ = audited(lab, code)
    assert [(finding.kind, finding.line) for finding in result.findings] == [("hang", 4)]
    assert "variables are kept" in result.findings[0].message


class Elsewhere(torch.Tensor):
    """It claims a device that every build of torch can move a tensor to."""

    device = torch.device("meta")
    is_cuda = True

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_samples_come_back_on_the_kind_of_device_that_they_were_on():
    samples = [(torch.ones(2).as_subclass(Elsewhere), torch.ones(3))]
    ((far, near),) = pickle.loads(pickle.dumps(reading.Pickled(reading.pickled(samples))))
    assert (far.device.type, far.shape, near.device.type) == ("meta", (2,), "cpu")


def test_the_reference_run_gets_the_state_of_the_devices_generator(monkeypatch):
    generators = {torch.device("cuda", i): torch.Generator().manual_seed(i) for i in range(2)}
    module = SimpleNamespace(
        get_rng_state=lambda device: generators[device].get_state(),
        set_rng_state=lambda state, device: generators[device].set_state(state),
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    of_reference, of_rank = generators
    reading.set_generator_states(of_reference, reading.generator_states(of_rank))
    assert torch.equal(*(torch.rand(3, generator=each) for each in generators.values()))


@pytest.mark.parametrize(
    ("operator", "dtype", "matmul", "rounds"),
    [
        ("conv2d", torch.float32, "ieee", True),
        ("conv2d", torch.float64, "tf32", False),
        ("linear", torch.float32, "ieee", False),
        ("linear", torch.float32, "tf32", True),
        ("relu", torch.float32, "tf32", False),
    ],
)
def test_tf32_counts_only_where_it_may_be_used(monkeypatch, operator, dtype, matmul, rounds):
    monkeypatch.setattr(torch.cuda, "is_tf32_supported", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=matmul))
    result = torch.ones(1, dtype=dtype)
    assert reading.spacing_inside(operator, result.as_subclass(Elsewhere)) == rounds * 2**-10
    assert reading.spacing_inside(operator, result) == 0
