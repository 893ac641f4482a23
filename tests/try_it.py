"""The "Try it" of each lesson, done as it is written, in the kernel that has just run the lesson.

Three checks tie a function to its lesson. The code in the task's backticks must be code that the
function ran or edited, each <data> of the answer must be in an output, and the checksum must be
that of the section, so that whoever rewrites one reads the other.
"""

import re
import textwrap
import zlib
from pathlib import Path

import nbformat
from lesson_text import QUOTE, TRY_IT, findings, is_quoted, raised, shown

STEPS = {}


def lesson(number, checksum):
    def register(function):
        STEPS[number] = function, checksum
        return function

    return register


def section(notebook):
    [text] = [text for cell in notebook.cells for text in TRY_IT.findall(cell.source)]
    return text


def checksum(notebook):
    return f"{zlib.crc32(section(notebook).encode()):08x}"


class Student:
    def __init__(self, client, folder):
        self.client, self.folder = client, Path(folder)
        self.cells = [cell for cell in client.nb.cells if cell.cell_type == "code"]
        self.typed, self.seen = [], []

    def run(self, source, *, finds=()):
        """What a new cell shows. It fails, or warns, only with what `finds` names."""
        cell = nbformat.v4.new_code_cell(textwrap.dedent(source).strip())
        cell.metadata.tags = ["raises-exception"]
        self.client.nb.cells.append(cell)
        self.client.execute_cell(cell, len(self.client.nb.cells) - 1)
        self.typed.append(cell.source)
        self.seen.append(text := shown([cell]))
        print(cell.source, text[:3000], sep="\n", end="\n\n")
        if finds is not None:
            assert findings(cell) == list(finds), findings(cell)
            assert raised(cell) == bool({"Hang", "Error"} & {*finds})
        return text

    def _index(self, words):
        return next(n for n, cell in enumerate(self.cells) if words in cell.source)

    def rerun(self, words, *, after=0, finds=()):
        """The first cell that has these words, or one of those after it."""
        return self.run(self.cells[self._index(words) + after].source, finds=finds)

    def change(self, old, new, *, where=None):
        """In the first cell that has `where`, or else `old`."""
        cell = self.cells[self._index(where or old)]
        assert cell.source.count(old) == 1
        self.typed.append(cell.source)
        cell.source = cell.source.replace(old, new)
        return cell.source

    def edit(self, old, new, *, where=None, finds=()):
        return self.run(self.change(old, new, where=where), finds=finds)

    def choose(self, **controls):
        """Sets the controls of the lesson's last explorer, one after another."""
        [*_, cell] = (cell for cell in self.cells if "rankbook.explore(" in cell.source)
        return self.run(
            f"explorer = Out[{cell.execution_count}]\n"
            f"for name, value in {controls}.items(): explorer._controls[name].value = value\n"
            "print(explorer._message)\n"
            "explorer._outcome and explorer._outcome.figure"
        )

    def follow(self, number):
        task, _, answer = section(self.client.nb).partition("<details>")
        STEPS[number][0](self)
        typed, seen = "\n".join(self.typed), " ".join(self.seen)
        undone = [code for code in re.findall("`([^`]+)`", task) if code not in typed]
        assert not undone, undone
        false = [quote for quote in QUOTE.findall(answer) if not is_quoted(*quote, seen)]
        assert not false, false


EQUALS, AGREE = "✓ Equals the expected result", "agree with a single-process run"


def audit_differs(text):
    return "differs" in text and AGREE not in text


@lesson("01", "7b576a76")
def tour(student):
    assert EQUALS in student.choose(op="reduce_scatter")
    assert EQUALS in student.choose(op="all_to_all")


@lesson("02", "3327ff47")
def ranks_and_groups(student):
    assert "24 25 26 27 28 29 30 31 8 9" in student.choose(reduce_op="MAX")
    assert EQUALS in student.choose(shape="2x3")


@lesson("03", "cad6fa94")
def rooted_ops(student):
    assert EQUALS in student.choose(root=2)
    assert f"{EQUALS} on ranks 0–3" in student.choose(op="scatter")
    assert f"{EQUALS} on rank 2" in student.choose(op="gather")
    assert f"{EQUALS} on rank 2" in student.choose(op="reduce")


@lesson("04", "acf79a1a")
def all_rank_ops(student):
    assert EQUALS in student.choose(dim=0)
    assert EQUALS not in student.choose(op="reduce_scatter")
    assert EQUALS in student.choose(dim=1)


@lesson("05", "b61c21d5")
def async_calls(student):
    for op in "all_reduce", "reduce_scatter":
        text = student.choose(op=op)
        assert EQUALS in text
        assert "in flight" in text


@lesson("06", "ce590c81")
def algorithms(student):
    assert EQUALS in student.choose(shape="8", ranks=8)
    for algorithm in "ring", "tree", "recursive_doubling":
        assert EQUALS in student.choose(algorithm=algorithm)


@lesson("07", "74534b2b")
def costs(student):
    """The answers promise curves, and no times."""
    student.run('lab.sweep(["reduce_scatter", "all_gather", "all_reduce"], "64..4M")')
    student.run('first = lab.sweep("all_reduce", "64..4M")\nlab = rankbook.start(4)')
    both = student.run('first + lab.sweep("all_reduce", "64..4M")')
    assert "2 ranks" in both
    assert "4 ranks" in both
    student.run("%px from rankbook.algorithms import ring_all_reduce, tree_all_reduce")
    student.run('lab.sweep("all_reduce", "64..4M", using=["ring_all_reduce", "tree_all_reduce"])')


@lesson("08", "3ee1290f")
def ddp(student):
    backward = "nn.functional.mse_loss(model(inputs), targets).backward()"
    cell = f"%%px --timeline\nwith model.no_sync():\n    {backward}\n    {backward}\n"
    student.run(f"{cell}{backward}\noptimizer.step()")
    text = student.run(f"{cell}    {backward}\noptimizer.step()", finds=["Divergence"])
    assert "all_reduce 1" not in text


@lesson("09", "203fd453")
def sharding(student):
    def peak(text):
        return float(re.search(r"max \(dotted\) ([\d.]+)", text)[1])

    by_layer = peak(shown([student.cells[student._index("fully_shard(") + 1]]))
    student.edit("(*model, model)", "[model]")
    assert peak(student.rerun("fully_shard(", after=1)) > by_layer
    student.rerun("fully_shard(", after=2)
    seeded = "torch.manual_seed(0)\nmodel = build()"
    student.change("model = build()", seeded, where="fully_shard(")
    student.edit("mesh=everyone", "mesh=mesh")
    student.run('lab.show("model[0].weight")')


@lesson("10", "85cf5be3")
def memory(student):
    # The leaking version ends at 30 MiB.
    def ends_small():
        return "True" in student.run("lab._session.last.result.memory[0][-1].allocated < 2**21")

    student.edit("running + loss", "running + loss.detach()")
    assert ends_small()
    student.edit("running + loss.detach()", "running + loss\n    loss.backward()")
    assert ends_small()


@lesson("11", "dd2181f8")
def disagreeing(student):
    student.edit("    if size == 0:\n        continue\n", "")
    student.edit("dist.all_gather(everyone, scores)", "dist.all_gather_object(everyone, scores)")
    student.edit("10 / count", "10 / max(count, 1)")
    ring = "dist.recv(x, (rank - 1) % world_size)\ndist.send(x, (rank + 1) % world_size)"
    assert "recv" in student.run(f"%%px\n{ring}", finds=["Hang"])


@lesson("12", "041cb778")
def reports(student):
    report = student.folder / "bug.ipynb"
    student.typed.append(before := report.read_text())
    student.typed.append(after := before.replace("[4, 6, 4, 4]", "[4, 4, 4, 4]"))
    report.write_text(after)
    student.rerun("rankbook replay bug.ipynb")


@lesson("13", "83ff2a83")
def health(student):
    assert "exits with 0" not in student.run("two_machines(1, 2)")
    assert student.run("two_machines(1, 1)").count("exits with 0") == 2


@lesson("14", "957d9791")
def audit(student):
    clip, average = (
        "    nn.utils.clip_grad_norm_(model.parameters(), 0.1)\n",
        "    average(model)\n",
    )
    assert AGREE in student.edit(clip + average, average + clip)
    loop = "    for tokens in DataLoader"
    assert AGREE in student.edit(loop, f"    sampler.set_epoch(epoch)\n{loop}")
    student.edit("nn.Linear(16, 20)", "nn.Dropout(0.1), nn.Linear(16, 20)")
    assert AGREE in student.rerun("%%px --audit")
    summed = "for p in model.parameters(): dist.all_reduce(p.grad)"
    assert audit_differs(student.edit("average(model)", summed, where="%%px --audit", finds=None))


@lesson("15", "abb75da8")
def tensor_parallel(student):
    def counts():
        ops = "[call.op for call in lab._session.last.result.calls if call.rank == 0]"
        text = student.run(f"print(*map({ops}.count, ['all_gather', 'reduce_scatter']))")
        return [int(count) for count in re.findall(r"\d+", text)]

    student.rerun("parallelize_module(")
    student.rerun("parallelize_module(", after=1)
    before = counts()
    assert audit_differs(student.edit(", before_step=sum_norms", "", finds=None))
    gather = "PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())"
    student.edit(
        f'"attention": {gather},\n    "attention.[qkv]": ColwiseParallel()',
        '"attention.[qkv]": ColwiseParallel(input_layouts=Shard(1))',
    )
    assert AGREE in student.rerun("parallelize_module(", after=1)
    assert counts() == [count + 2 for count in before]


@lesson("16", "2accecab")
def pipeline(student):
    gpipe, one_f_one_b = '"F" * m + "B" * m', "ahead = "
    # The idle times are measured, so no test can hold them to a figure.
    student.edit("pause=0.04", "pause=0.08 if rank == 1 else 0.04", where=gpipe)
    one_by_one = "(dist.batch_isend_irecv([message])[0] for message in messages)"
    student.edit("dist.batch_isend_irecv(messages)", one_by_one)
    student.rerun(gpipe)
    student.rerun(one_f_one_b, finds=["Hang"])
    student.edit(one_by_one, "dist.batch_isend_irecv(messages)")
    student.edit("m = 8", "m = 16")
    student.edit("m = 16", "m = 12", finds=["Error"])


@lesson("17", "7cfe46e6")
def experts(student):
    step, summed = "    optimizer.step()", "    dist.all_reduce(layer.experts.grad)\n"
    assert audit_differs(student.edit(step, summed + step, finds=None))
    assert AGREE in student.edit(summed, "")
    assert audit_differs(student.edit("layer(tokens)", "layer(tokens, capacity=12)", finds=None))


@lesson("18", "4722b09e")
def context_parallel(student):
    moved, later = "return Shift.apply(grad, -ctx.way), None", "positions[rank][:, None]\n"
    student.edit(moved, "return grad, None")
    student.typed.append("Shift.backward")
    assert audit_differs(student.rerun("class Shift", after=1, finds=None))
    student.edit("return grad, None", moved)
    student.edit(later, f"{later}        if later.all(): continue\n")
    assert "backward" in student.rerun("class Shift", after=1, finds=["Hang"])


@lesson("19", "5991e53a")
def layouts(student):
    student.run('rankbook.plan("layout.py tp 8192 2048", ranks=1024, per_machine=4, **cluster)')
    text = student.run('rankbook.plan("layout.py fsdp 8192 16384", ranks=64).memory(by="kind")')
    assert "activations" in text
    student.run(
        'rankbook.plan("layout.py fsdp 128 64", ranks=4, link=lab.sweep("all_reduce", "64..16M"))'
    )


@lesson("20", "d71fe593")
def dead_job(student):
    old = "continue"
    for new in 'raise ValueError("bad batch")', "import os; os._exit(1)":
        student.edit(old, new)
        student.rerun("def torchrun")
        text = student.run('rankbook.read_recording("logs")')
        assert re.search(r"(Error|Crash)\b.{0,12}rank 1", text, re.IGNORECASE)
        old = new
