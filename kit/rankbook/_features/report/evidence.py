"""Lines for the plain script that make a silent fault show without rankbook."""

import keyword
import re
from collections.abc import Mapping

from rankbook._cluster.history.entry import Entry, Symptom
from rankbook._core import source
from rankbook._core.findings import Kind
from rankbook._features.report import checks
from rankbook._features.report.model import Report

_SHOW = """\
# The values on the line that rankbook pointed at.
for _name in {names}:
    if isinstance(globals().get(_name), (torch.Tensor, list, dict, str)):
        _value = str(globals()[_name])[:2000]
        print(f"rank {{RANK}}: {{_name}} = {{_value}}\\n", end="", flush=True)"""
_DETAIL = """\
dist.set_debug_level_from_env()
# Under TORCH_DISTRIBUTED_DEBUG=DETAIL, torch 2.13 crashes as it logs a new DDP model on gloo.
dist.Logger.set_construction_data_and_log = lambda *args: None"""
_AGREE = """\
# torch compares only the calls' ops, shapes and dtypes. This compares the rest, through the store.
import collections, functools, inspect
_made = collections.Counter()
def _agree(kind, ranks, mine):
    _made[key := f"{kind} on ranks {ranks}"] += 1
    first = _store.compare_set(f"{key}/{_made[key]}", "", mine).decode()
    assert first == mine, f"mismatch in {key}: rank {RANK} has {mine}, and another has {first}"
def _compared(collective):
    @functools.wraps(collective)
    def call(*args, **kwargs):
        bound = inspect.signature(collective).bind(*args, **kwargs)
        bound.apply_defaults()
        given, group = bound.arguments, bound.arguments.get("group") or dist.group.WORLD
        if isinstance(group, dist.ProcessGroup):
            ranks = dist.get_process_group_ranks(group)
            roots = [given.get("src"), given.get("dst")]
            inner = [given.get("group_src"), given.get("group_dst")]
            roots += [ranks[index] for index in inner if index is not None]
            root = next((rank for rank in roots if rank is not None), None)
            op = getattr(given.get("op"), "op", given.get("op"))
            _agree(collective.__name__, ranks, f"op={op}, root={root}")
        return collective(*args, **kwargs)
    return call
for _name in ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor", "broadcast",
              "gather", "scatter"):
    setattr(dist, _name, _compared(getattr(dist, _name)))"""
_AGREE_ON_LAYERS = """\
# FSDP2 gathers a layer when it is called, so all its ranks must call the same one.
from torch.distributed.fsdp import FSDPModule as _Sharded
_layers = {}
def _same_layer(module, _):
    if isinstance(module, _Sharded):
        for name, part in module.named_modules():
            shards = [p for p in part.parameters() if hasattr(p, "device_mesh")]
            ranks = shards and shards[0].device_mesh.mesh.tolist()
            _layers.setdefault(part, (name or "the model", ranks))
        _agree("FSDP2's layer", _layers[module][1], _layers[module][0])
torch.nn.modules.module.register_module_forward_pre_hook(_same_layer)"""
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
for _name, _value in [*globals().items(), *((type(_m).__name__, _m) for _m in _ran)]:
    for _part in _value.parameters() if isinstance(_value, torch.nn.Module) else []:
        for _tensor in (_part, _part.grad):
            assert _tensor is None or _tensor.isfinite().all(), f"non-finite values in {_name}"\
"""
_KEEP_MODELS = """\
# Keep the models that run, to check them afterwards.
from torch.nn.modules.module import register_module_forward_pre_hook as _before_forward
_ran = {}
_before_forward(lambda module, _: _ran.setdefault(module))"""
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
            assert len(set(_seen)) == 1, f"the replicas differ: {_name} sums to {_seen}"
# So should those of a DTensor, along each dimension of its mesh that it is not sharded on.
for _model in _ran:
    for _name, _part in _model.named_parameters(recurse=False):
        for _dim, _placement in enumerate(getattr(_part, "placements", ())):
            if _placement.is_replicate():
                _seen = [None] * _part.device_mesh.size(_dim)
                _sum = _part.detach().to_local().double().sum().item()
                dist.all_gather_object(_seen, _sum, group=_part.device_mesh.get_group(_dim))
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


def variables(symptom: Symptom | None, env: Mapping[str, str]) -> dict[str, str]:
    """Calls that disagree can pass unnoticed, unless torch is told to compare them."""
    mismatch = symptom and symptom.kind == Kind.MISMATCH and "TORCH_DISTRIBUTED_DEBUG" not in env
    return {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"} if mismatch else {}


def prepare(report: Report) -> str:
    """What goes before the first group is made, and before any module binds torch's names."""
    env = report.start["env"] | variables(report.symptom, report.start["env"])
    parts = [_DETAIL] * (env.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL")
    if report.symptom and report.symptom.kind == Kind.MISMATCH:
        codes = [*(cell.code for cell in report.cells), *(text for _, text in report.modules)]
        parts += [_AGREE, *[_AGREE_ON_LAYERS] * any("fully_shard" in code for code in codes)]
    if report.symptom and report.symptom.kind == Kind.PARITY:
        parts.append(checks.REFERENCE)
    return "\n".join(parts)


def around(symptom: Symptom, report: Report) -> tuple[str, str]:
    """What goes before the cell at issue, and what after it."""
    words = re.findall(r"(?<![\w.])[^\W\d]\w*(?![\w(=])", symptom.source.partition("#")[0])
    names = [w for w in dict.fromkeys(words) if w not in ("dist", "torch", *keyword.kwlist)]
    show = _SHOW.format(names=names) if names else ""
    match symptom.kind:
        case Kind.MISMATCH:
            return "", show
        case Kind.HAZARD:
            return f"{checks.HAZARD}\n_finish = _check_buffers({symptom.op!r})", "_finish()"
        case Kind.NONFINITE:
            before = f"{_CHECK_CALLS.format(op=symptom.op)}\n{_KEEP_MODELS}"
            return before, f"{show}\n{_CHECK_VARIABLES}".strip()
        case Kind.DIVERGENCE:
            # A model in a function's locals would be gone by the end of the cell.
            return _KEEP_MODELS, _COMPARE
        case Kind.PARITY:
            options = (cell := report.cells[report.subject]).options
            call = f"_finish = _check_parity({options.against}, {options.steps}, {options.compare})"
            return f"{checks.PARITY}\n{call}\n{_reference(cell)}", "_finish()"
        case Kind.SUSPECT:
            values = report.cells[report.subject].options.compare
            shown = [f"print('rank', RANK, {f'{name} ='!r}, {name})" for name in values]
            return _KEEP_OPTIMIZERS, "\n".join([_WEIGHTS, *shown])
        case Kind.CRASH:
            return "import faulthandler\nfaulthandler.enable()", ""
        case Kind.LEAK:
            on_cpu = report.start["device"] == "cpu"
            return f"{checks.LEAK}\n_finish = _check_growth({symptom.op!r}, {on_cpu})", "_finish()"
    return "", ""


def _reference(cell: Entry) -> str:
    """What the reference run executes in place of the cell, if the audit was given that."""
    if not cell.options.reference:
        return ""
    code, lines = cell.options.reference, ["if _results:"]
    if cell.reference and (script := cell.reference.script):
        code = cell.reference.code
        lines += [
            f"    sys.argv = {['reference.py', *script.argv[1:]]}",
            "    dist.init_process_group = dist.destroy_process_group = lambda *args, **_: None",
        ]
        if script.call:
            code = f"__name__ = '__mp_main__'\n{code}\n{script.call}"
    return "\n".join([*lines, f"    exec({source.literal(code)})", "    _finish()"])
