"""Private names of torch and ipykernel stay in compat/, and a missing one costs one feature."""

import ast
import re
from pathlib import Path

import pytest
from helpers import fails, passes

import rankbook
from rankbook._rank import events
from rankbook._rank.compat.patches import PATCHES, patch
from rankbook._rank.compat.probes import NEEDS, supports

PACKAGE = Path(rankbook.__file__).parent
TREES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
PYTHONS = {"_replace", "_asdict", "_getframe", "_fields", "_exit", "_current_frames"}
PYTHONS |= {"_set_running_loop", "_args", "_target", "_run_module_as_main"}
# Strings that look private: parts of names, and names of other libraries' or rankbook's own.
OTHERS = {"_like", "_as", "_make", "_init_weights", "_shared_state", "_session", "_lessons"}
OTHERS |= {
    "_pdbcmd",
    "_foreach",
    "_clear_",
    "_chunk_id",
    "_ops",
    "_py_warnings",
    "_list",
    "_revive",
}
# A method's prefix, and the modules that old reports name.
OTHERS |= {"_on_", "_memory_log", "_protocol", "_sweep_curves"}
# Only some releases of torch have these, and the code does without them.
OPTIONAL = {"_fsdp_param_groups", "_grouped_mm"}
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


def private_names(tree):
    """Attributes, imports, and strings that are a private name or a path to one."""
    prose = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name):
                yield from re.findall(r"^_[^\W_]\w*", name)
            case ast.Import() | ast.ImportFrom() if "torch" in (text := ast.unparse(node)):
                yield from re.findall(r"\b_[^\W_]\w*", text)
            case ast.Constant(str(text)) if node not in prose:
                paths = re.findall(r"^_[a-z]\w+$|\btorch\.[\w.]+|^[\w/]+\.py$|^\w+/[\w/]+$", text)
                yield from re.findall(r"\b_[^\W_]\w*", " ".join(paths))


def test_every_private_name_is_in_compat_and_probed():
    allowed = own_names() | PYTHONS | OTHERS | {path.stem for path in PACKAGE.rglob("_*")}
    probed = {part for need in NEEDS.values() for part in re.findall(r"\w+", need.names)}
    found = {
        (path.name, name)
        for path, tree in TREES.items()
        for name in {*private_names(tree)} - allowed
        if not ("compat" in path.parts and name in probed | OPTIONAL)
    }
    assert not found, sorted(found)


def test_the_scan_finds_each_way_to_a_private_name():
    code = (
        "import torch._a; from torch.x import _b; t._c; getattr(t, '_dd'); f('torch.x._e', '_f.py')"
    )
    assert {*private_names(ast.parse(code))} == {"_a", "_b", "_c", "_dd", "_e", "_f"}


def users_of(pattern):
    """The files whose code, as opposed to its strings, has a name that matches."""
    return {
        path.relative_to(PACKAGE).as_posix()
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute | ast.alias)
        and re.fullmatch(pattern, ast.unparse(node).rpartition(".")[2])
    }


def test_only_one_module_walks_stacks():
    walks = "f_back|walk_stack|extract_stack|format_stack|getouterframes"
    assert users_of(walks) == {"_rank/stacks.py"}


def test_only_one_module_hooks_steps_modules_and_batches():
    assert users_of(r"register_(optimizer|module|step)_\w*hook( as \w+)?") == {"_rank/events.py"}
    hooked = {(e._owner, e._name) for e in vars(events).values() if type(e) is events.CallEvent}
    patches = {
        tuple(getattr(argument, "value", None) for argument in node.args[:2])
        for tree in TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("patch", "patched")
    }
    assert ("torch.nn.Module", "__call__") in hooked
    assert hooked.isdisjoint(patches)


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


@pytest.mark.slow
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


@pytest.mark.broad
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
