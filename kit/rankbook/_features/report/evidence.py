"""Lines for the plain script that make a silent fault show without rankbook."""

import keyword
import re
from collections.abc import Mapping

from rankbook._cluster.history.entry import Symptom
from rankbook._core.findings import Kind
from rankbook._features.report.model import Report

_SHOW = """\
# The values on the line that rankbook pointed at.
for _name in {names}:
    if isinstance(globals().get(_name), (torch.Tensor, list, dict, str)):
        _value = str(globals()[_name])[:2000]
        print(f"rank {{RANK}}: {{_name}} = {{_value}}\\n", end="", flush=True)"""
_CHECK_CALLS = """\
# Stop at the first {op} that leaves NaN or infinity.
def _checked(collective):
    def call(*args, **kwargs):
        work = collective(*args, **kwargs)
        for given in [*args, *kwargs.values()] if work is None else []:
            for tensor in given if isinstance(given, list) else [given]:
                if torch.is_tensor(tensor):
                    assert tensor.isfinite().all(), f"non-finite values: {{tensor}}"
        return work
    return call
for _name in dir(dist):
    if _name.startswith("{op}"):
        setattr(dist, _name, _checked(getattr(dist, _name)))"""
_CHECK_VARIABLES = """\
for _name, _value in list(globals().items()):
    for _part in _value.parameters() if isinstance(_value, torch.nn.Module) else []:
        for _tensor in (_part, _part.grad):
            assert _tensor is None or _tensor.isfinite().all(), f"non-finite values in {_name}"\
"""
_KEEP_MODELS = """\
# Keep the models that run, to compare their replicas afterwards.
_ran = set()
torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: _ran.add(module))"""
_COMPARE = """\
# The replicas of a DDP model should be equal.
import gc
for _model in gc.get_objects():
    if issubclass(type(_model), torch.nn.parallel.DistributedDataParallel):
        _sums = {name: p.detach().double().sum().item() for name, p in _model.named_parameters()}
        _all = [None] * _model.process_group.size()
        dist.all_gather_object(_all, _sums, group=_model.process_group)
        for _name in _sums:
            _seen = [sums.get(_name) for sums in _all]
            assert len(set(_seen)) == 1, f"the replicas differ: {_name} sums to {_seen}"\
"""
_WEIGHTS = """\
# Run this with --nproc-per-node 1 too, and compare what it prints.
for _optimizer in _stepped:
    _parts = [p.detach() for _group in _optimizer.param_groups for p in _group["params"]]
    _parts = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in _parts]
    _size = sum(p.double().square().sum().item() for p in _parts)
    print(f"rank {RANK}: the squares of the weights sum to {_size:.7g}\\n", end="")"""
_KEEP_OPTIMIZERS = """\
from torch.optim.optimizer import register_optimizer_step_post_hook as _after_step
_stepped = {}
_after_step(lambda optimizer, *_: _stepped.setdefault(optimizer))"""
_BEFORE = "_memory = lambda: {}\n_before = _memory()"
_GROWTH = 'print(f"rank {RANK}: memory grew by {(_memory() - _before) / 2**20:.1f} MiB\\n", end="")'
_PEAK = (
    "resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == 'darwin' else 1024)"
)


def variables(symptom: Symptom | None, env: Mapping[str, str]) -> dict[str, str]:
    """Calls that disagree can pass unnoticed, unless torch is told to compare them."""
    mismatch = symptom and symptom.kind == Kind.MISMATCH and "TORCH_DISTRIBUTED_DEBUG" not in env
    return {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"} if mismatch else {}


def around(symptom: Symptom, report: Report) -> tuple[str, str]:
    """What goes before the cell at issue, and what after it."""
    words = re.findall(r"(?<![\w.])[^\W\d]\w*(?![\w(=])", symptom.source.partition("#")[0])
    names = [w for w in dict.fromkeys(words) if w not in ("dist", "torch", *keyword.kwlist)]
    show = _SHOW.format(names=names) if names else ""
    match symptom.kind:
        case Kind.HAZARD | Kind.MISMATCH:
            return "", show
        case Kind.NONFINITE:
            return _CHECK_CALLS.format(op=symptom.op), f"{show}\n{_CHECK_VARIABLES}".strip()
        case Kind.DIVERGENCE:
            # A model in a function's locals would be gone by the end of the cell.
            return _KEEP_MODELS, _COMPARE
        case Kind.PARITY | Kind.SUSPECT:
            values = report.cells[report.subject].options.compare
            shown = [f"print('rank', RANK, {f'{name} ='!r}, {name})" for name in values]
            return _KEEP_OPTIMIZERS, "\n".join([_WEIGHTS, *shown])
        case Kind.LEAK:
            if report.start["device"] == "cpu":
                return f"import resource\n{_BEFORE.format(_PEAK)}", _GROWTH
            return _BEFORE.format("torch.accelerator.memory_allocated()"), _GROWTH
    return "", ""
