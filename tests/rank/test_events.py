"""Events hook torch only while they have listeners, and torch.compile does not notice them."""

import contextlib

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from rankbook._rank import events


def train(model):
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters()).step()


def test_torch_is_hooked_only_while_there_is_a_listener():
    plain, heard = torch.nn.Module.__call__, []
    first = events.module_call.subscribe(lambda args, _: heard.append("first"))
    with events.module_call.subscribe(lambda args, _: heard.append("second")):
        with first, events.after_step.subscribe(lambda *_: heard.append("step")):
            train(torch.nn.Linear(2, 1))
        train(torch.nn.Linear(2, 1))
    train(torch.nn.Linear(2, 1))
    assert heard == ["first", "second", "step", "second"]
    assert torch.nn.Module.__call__ is plain


def test_a_listener_sees_the_result_or_the_failure_and_may_replace_the_result():
    results = []
    with events.module_call.subscribe(lambda *_: results.append):
        assert torch.nn.Identity()(3) == 3
        with pytest.raises(RuntimeError):
            torch.nn.Linear(2, 1)(torch.ones(3))
        with events.module_call.subscribe(lambda *_: str):
            assert torch.nn.Identity()(4) == "4"
    assert results == [3, events.RAISED, "4"]


@pytest.mark.broad
def test_torch_compile_makes_the_same_graphs():
    def graphs(*subscribed):
        torch.compiler.reset()
        counter, model = CompileCounter(), torch.nn.Sequential(torch.nn.Linear(2, 2))
        with contextlib.ExitStack() as stack:
            for event in subscribed:
                stack.enter_context(event.subscribe(lambda *_: (torch.ones(1) + 1, None)[1]))
            optimizer = torch.optim.SGD(model.parameters())
            step = torch.compile(lambda: optimizer.step(), backend=counter)  # noqa: PLW0108
            compiled = torch.compile(model, backend=counter, fullgraph=True)
            for _ in range(2):
                compiled(torch.ones(2)).sum().backward()
                step()
        return counter.frame_count, counter.op_count

    hooked = events.module_call, events.backward, events.before_step, events.after_step
    assert graphs(*hooked) == graphs()
