"""Scripts that were written for GPUs, on a CPU lab."""

import textwrap

import pytest
from helpers import fails, passes

from rankbook._cluster.scripts import script_cell

NOTE = "train.py is written for GPUs. It runs here on gloo and the CPU, without torch.compile.\n"
HEAD = "import os, sys, torch, torch.distributed as dist\nlocal = int(os.environ['LOCAL_RANK'])\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(source, name="train.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(HEAD + textwrap.dedent(source).lstrip("\n"))
        return name

    return write


TRAINING = """
    assert torch.cuda.is_available() and torch.accelerator.device_count() == 2
    dist.init_process_group("nccl", device_id=torch.device(local))
    torch.cuda.set_device(f"cuda:{local}")
    model = torch.compile(torch.nn.Linear(8, 4).to(local))
    model = torch.nn.parallel.DistributedDataParallel(model, [local], output_device=local)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    scaler = torch.cuda.amp.GradScaler(init_scale=4.0)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    side = torch.cuda.Stream()
    start.record()
    for batch in torch.utils.data.DataLoader(torch.randn(8, 8), 4, pin_memory=True):
        with torch.cuda.stream(side), torch.cuda.nvtx.range("copy"):
            x = batch.pin_memory().cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        x.record_stream(side)
        with torch.autocast("cuda"):
            out = model(x)
        out.register_hook(lambda grad: grad * torch.ones(1, device="cuda", dtype=grad.dtype))
        scaler.scale(loss := out.float().square().mean()).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        if local == 0 or "bug" not in sys.argv:
            dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
    end.record(), torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0
    print(out.dtype, scaler.get_scale(), *model.state_dict())
    dist.barrier(device_ids=[local])
    dist.destroy_process_group()
    """


def test_it_trains_says_so_once_and_its_bug_is_found(labs, write, capsys):
    lab = labs(2)
    result = lab.run_script(write(TRAINING))
    assert result.stdout[1] == "torch.float16 4.0 module._orig_mod.weight module._orig_mod.bias\n"
    assert capsys.readouterr().err.count(NOTE) == 1
    assert result.findings == []
    (finding,) = lab.run_script("train.py", "bug", check=False).findings
    assert finding.kind in ("hang", "mismatch")
    assert "dist.all_reduce(loss.detach()" in finding.message
    lab.release()
    # Cells are left as they are.
    if not lab["torch.cuda.device_count()"][0]:
        passes(lab, "assert not torch.cuda.is_available()")
        fails(lab, "torch.ones(1).cuda()", "error")
        fails(lab, "torch.ones(1, device='cuda')", "error")


def test_meshes_groups_generators_threads_and_checkpoints(labs, write):
    source = """
        import threading, zipfile
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
        kind = torch.accelerator.current_accelerator().type
        mesh = init_device_mesh(kind, (2,))
        with torch.device("meta"):
            model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
        model.to_empty(device=kind).reset_parameters()
        x = torch.rand(2, 4, device=local, generator=torch.Generator("cuda").manual_seed(0))
        model(x).sum().backward()
        older = FullyShardedDataParallel(torch.nn.Linear(4, 4), device_id=local)
        older(x).sum().backward()
        dist.all_reduce(torch.cuda.FloatTensor([1]), group=dist.new_group(backend="nccl"))
        made = []
        thread = threading.Thread(target=lambda: made.append(torch.ones(1, device="cuda")))
        thread.start(), thread.join()
        torch.save(x, f"{local}.pt")
        with zipfile.ZipFile(f"{local}.pt") as old, zipfile.ZipFile(f"gpu{local}.pt", "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name).replace(b"\\3\\0\\0\\0cpu", b"\\4\\0\\0\\0cuda"))
        made += [torch.load(f"gpu{local}.pt"), torch.load(f"{local}.pt", map_location="cuda:0")]
        print([each.device.type for each in made], isinstance(torch.Generator(), torch.Generator))
        """
    assert labs(2).run_script(write(source)).stdout[0] == "['cpu', 'cpu', 'cpu'] True\n"


def test_attention_with_sharded_heads_sends_nothing(labs, write):
    source = """
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        attention = torch.nn.functional.scaled_dot_product_attention
        whole = torch.linspace(0, 1, 48).view(1, 2, 6, 4).requires_grad_()
        mine = whole.detach().chunk(2, 1)[local].requires_grad_()
        x = DTensor.from_local(mine, init_device_mesh("cuda", (2,)), [Shard(1)])
        attention(x, x, x, is_causal=True).to_local().square().sum().backward()
        attention(whole, whole, whole, is_causal=True).square().sum().backward()
        torch.testing.assert_close(mine.grad, whole.grad.chunk(2, 1)[local])
        """
    result = labs(2).run_script(write(source))
    assert [call.op for call in result.calls if call.nbytes] == []


def test_a_device_that_comes_from_a_file_is_noticed_at_its_first_use(labs, write, capsys):
    source = """
        name = "cu" + "da"
        with torch.device("meta"):
            torch.ones(1, device="cpu").to(name)
        print(torch.ones(1, device=name).device, torch.ones(1).device)
        """
    assert not script_cell(write(source)).script.needs_gpu
    result = labs(2).run_script("train.py")
    assert (result.stdout[0], capsys.readouterr().err) == ("cpu cpu\n", f"[rank 0] {NOTE}")


def test_a_script_with_a_path_for_the_cpu_takes_it(labs, write, capsys):
    source = """
        device = "cuda" if torch.cuda.is_available() and not torch.version.cuda else "cpu"
        torch.cuda.manual_seed(0), torch.cuda.empty_cache()
        print(device, torch.overrides.has_torch_function([torch.ones(1).to(device)]))
        """
    result = labs(2).run_script(write(source))
    assert (result.stdout[0], capsys.readouterr().err) == ("cpu False\n", "")


@pytest.mark.broad
def test_torch_compile_still_works_beside_the_imitation(labs, write):
    compiling = """
        def step(x): return x.to("cpu") + torch.cuda.is_available()
        torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1))
        """
    labs(2).run_script(write("        torch.cuda.set_device(local)" + compiling))
    labs(2).run_script(write(compiling))
    passes(labs(2), compiling)


def test_what_has_no_form_for_the_cpu_is_an_error_with_its_line(labs, write):
    source = "torch.cuda.set_device(local)\ngraph = torch.cuda.CUDAGraph(); graph.capture_begin()"
    (finding,) = labs(2).run_script(write(source), check=False).findings
    assert (finding.kind, finding.line) == ("error", 4)
    assert "needs a real GPU" in finding.message


ASKS = "torch.cuda.is_available()"
CHOICE = f"device = 'cuda' if {ASKS} else 'cpu'\n"


@pytest.mark.parametrize(
    ("source", "arguments", "expected"),
    [
        (f"backend = 'nccl'\ndtype = 'bfloat16' if {ASKS} else 'float16'", "", True),
        (f"{CHOICE}assert {ASKS}", "", True),
        (f"{CHOICE}from checks import enough\nif not enough(2):\n    sys.exit()", "", True),
        (f"def main():\n    if not {ASKS}:\n        return\n    {CHOICE}", "", True),
        ("device = f'cuda:{local}'", "", True),
        ("device = sys.argv[1]", "--device=cuda", True),
        ("add_argument('--device', default='cuda')", "--device cpu", False),
        ("add_argument('--backend', choices=['nccl', 'gloo'])", "", False),
        (f"use = {ASKS}\nbackend = 'nccl' if use else 'gloo'\nassert backend", "", False),
        (f"{CHOICE}add_argument('--backend', default='nccl')", "", False),
        (f"if {ASKS}:\n    torch.cuda.set_device(local)", "", False),
        (f"{CHOICE}def sync():\n    if not {ASKS}:\n        return", "", False),
        (f"{CHOICE}if args.cuda and not {ASKS}:\n    raise ValueError", "", False),
        (f"TrainingArguments(bf16={ASKS}, use_cpu=not {ASKS})", "", False),
        (f"Trainer(accelerator='gpu' if {ASKS} else 'cpu')", "", False),
    ],
)
def test_which_scripts_are_told_that_there_is_a_gpu(write, source, arguments, expected):
    write("def enough(n):\n    have = torch.cuda.device_count()\n    return have >= n", "checks.py")
    assert script_cell(f"{write(source)} {arguments}").script.needs_gpu is expected


def test_a_module_runs_as_with_python_m(labs, write, tmp_path):
    write("RATE = 0.5", "project/settings.py")
    write("print('package')", "project/__init__.py")
    source = "from .settings import RATE\nprint(__name__, __spec__.name, RATE, *sys.argv)"
    main = tmp_path / write(source, "project/train.py")
    for _ in range(2):
        result = labs(2).run_script("-m project.train", "-m", 3)
        assert result.stdout[1] == f"package\n__main__ project.train 0.5 {main} -m 3\n"
    write("", "project/__main__.py")
    assert script_cell("-m project").script.module == "project.__main__"
    assert script_cell("-m project.train:RATE").script.call == "RATE(rank, world_size)"
    for typed, text in {"project.no": "no module project.no", "a/b.py": "module's name"}.items():
        with pytest.raises(ValueError, match=text):
            script_cell(f"-m {typed}")


def test_two_projects_may_have_modules_of_one_name(labs, write):
    for project in ("first", "second"):
        write(f"NAME = {project!r}", f"{project}/own_model.py")
        script = write("import own_model\nprint(own_model.NAME)", f"{project}/train.py")
        assert labs(2).run_script(script).stdout[0] == f"{project}\n"
