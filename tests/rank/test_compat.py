"""Private names of torch and ipykernel stay in compat/, and a missing one costs one feature."""

import ast
import re
from pathlib import Path

import pytest
from helpers import fails, passes

import rankbook
from rankbook._rank.compat.patches import PATCHES, patch
from rankbook._rank.compat.probes import NEEDS, supports

KIT = Path(rankbook.__file__).parent
TREES = {path: ast.parse(path.read_text()) for path in KIT.rglob("*.py")}
PYTHONS = {"_replace", "_asdict", "_getframe", "_fields", "_exit", "_current_frames"}
PYTHONS |= {"_set_running_loop", "_args", "_target", "_run_module_as_main"}
# They belong to instances. Their absence is caught where they are used, in `recovery/repairs.py`.
FSDP = {"_get_fsdp_state", "_unsharded_param", "_training_state", "_comm_ctx", "_device_handle"}
FSDP |= {"_fsdp_param_group", "_fsdp_param_groups", "_is_root", "_state_ctx", "_module_info"}
FSDP |= {"_all_gather_result", "_all_handles", "_all_fsdp_states", "_exec_order_data", "_params"}
FSDP |= {"_post_backward_callback_queued", "_post_backward_called", "_post_forward_index"}
FSDP |= {"_ran_pre_backward_hook", "_needs_pre_backward_unshard", "_needs_pre_forward_unshard"}
FSDP |= {"_prefetched", "_use_orig_params", "_use_sharded_grad_views"}
FSDP |= {"_uses_param_mixed_precision", "_free_low_precision_sharded_param"}
DDP = {"_join_config", "_comm_hooks", "_has_rebuilt_buckets"}
DDP |= {"_static_graph_delay_allreduce_enqueued"}
TRAIN = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
for _ in range(3): model(torch.full((1, 2), float(rank))).sum().backward()
assert model.module.weight.grad.tolist() == [[1.5, 1.5]]
"""


def own_names():
    names = set()
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    return names


def test_every_private_name_is_in_compat_and_probed():
    allowed = own_names() | PYTHONS
    probed = {part for need in NEEDS.values() for part in re.findall(r"\w+", need.names)}
    for path, tree in TREES.items():
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        private = {name for name in used if re.fullmatch(r"_[^_]\w*", name)} - allowed
        assert private <= (probed | FSDP | DDP if path.parent.name == "compat" else set()), path


def test_the_functions_that_are_matched_on_a_stack_are_probed(monkeypatch):
    in_source = [feature for feature, need in NEEDS.items() if ":" in need.names]
    assert [feature for feature in in_source if not supports(feature)] == []
    monkeypatch.setitem(NEEDS, "renamed", NEEDS["microbatches"]._replace(names="_ops.py:_no_such"))
    assert not supports("renamed")


def lacking(tmp_path, monkeypatch, code):
    (tmp_path / "older_torch.py").write_text(f"import torch, torch._dynamo\n{code}")
    monkeypatch.syspath_prepend(tmp_path)
    return rankbook.Lab(2, device="cpu", preload=["older_torch"])


@pytest.mark.slow
@pytest.mark.parametrize("feature", NEEDS)
def test_a_failed_probe_turns_off_one_feature(feature, tmp_path, monkeypatch, capsys):
    code = (
        "from rankbook._rank.compat import probes\n"
        f"need = probes.NEEDS[{feature!r}]\n"
        f"probes.NEEDS[{feature!r}] = need._replace(names=need.names + ' torch._gone')\n"
        "probes.supports.cache_clear()"
    )
    with lacking(tmp_path, monkeypatch, code) as lab:
        assert capsys.readouterr().err.strip() == NEEDS[feature].without
        result = passes(lab, TRAIN, memory=True)
        assert bool(result.calls) == (feature not in ("watch", "tensors"))
        assert bool(result.memory) == (feature not in ("memory", "tensors"))


def test_a_correct_program_is_not_blamed_for_a_name_that_is_gone(tmp_path, monkeypatch, capsys):
    code = (
        "del torch._C._current_graph_task_id, torch.distributed._register_builtin_comm_hook\n"
        "del torch.nn.parallel.DistributedDataParallel._remove_autograd_hooks\n"
        "from torch.distributed.fsdp import FSDPModule, fully_shard"
    )
    with lacking(tmp_path, monkeypatch, code) as lab:
        said = [NEEDS[feature].without for feature in ("backward passes", "DDP repair")]
        assert capsys.readouterr().err.strip() == " ".join(said)
        passes(lab, TRAIN)
        code = """
            from older_torch import FSDPModule, fully_shard
            sharded = fully_shard(torch.nn.Linear(2, 2))
            FSDPModule.reset_iter_state = lambda self: self._gone
            if rank: (sharded if {} else model)(torch.ones(1, 2)).sum().backward()
            """
        for sharded, name in enumerate(["model", "sharded"]):
            text = f"`{name}` was in the middle of an iteration when a cell failed, and could not"
            assert text in fails(lab, code.format(sharded), "hang").message
            assert text in fails(lab, f"{name}(torch.ones(1, 2))", "error", on=1).message


def test_a_patch_must_be_listed_and_the_manual_has_the_list():
    with pytest.raises(LookupError, match="not in the list"):
        patch("os", "getcwd", None)
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    section = page.partition("## Patches")[2].partition("\n## ")[0]
    names = {name for names, _ in PATCHES.values() for name in names.split()}
    assert names <= {*re.findall(r"\w+", section)}


def test_gloo_is_made_with_the_arguments_of_later_releases():
    code = """
        import functools
        from torch.distributed import distributed_c10d as c10d
        gloo = c10d.ProcessGroupGloo
        gloo.__init__ = functools.partialmethod(gloo.__init__, enable_reconfigure=False)
        x = torch.ones(1)
        dist.all_reduce(x, group=dist.new_group())
        assert x.item() == 2
        """
    with rankbook.Lab(2, device="cpu") as lab:
        passes(lab, code)
