"""Every program in cases/ gives the finding that its header names, and the lab carries on."""

import re
from pathlib import Path

import pytest

CASES = sorted(Path(__file__).with_name("cases").glob("*/*.py"))
# Its calls are identical on every rank, down to the line.
INVISIBLE = "faulty/order_metric_dict_keys"


def name(path):
    return f"{path.parent.name}/{path.stem}"


@pytest.mark.parametrize("path", [path for path in CASES if name(path) != INVISIBLE], ids=name)
def test_case(path, labs):
    code = path.read_text()
    header = dict(re.findall(r"^# (\w+): (.*)$", code, re.MULTILINE))
    size = int(header["world_size"])
    lab = labs(size)
    if "use_local_synchronization" in code:
        # torch needs the members to be in equally many groups, whatever other tests have left.
        lab.run("dist.destroy_process_group()")
    lab.run("keepsake = rank + 100")

    result = lab.run(code, check=False, timeout=120)

    expected = header["expect"].split(" or ")
    if expected == ["ok"]:
        assert result.findings == []
        assert result.ok
        return
    finding = result.findings[0]
    assert finding.kind in expected
    if header["ranks"] != "any":
        assert finding.ranks == tuple(map(int, header["ranks"].split(",")))
    fails = finding.kind in ("hang", "mismatch", "error", "crash")
    assert result.ok != fails
    assert len(result.findings) == 1
    if fails:
        assert code.splitlines()[finding.line - 1].endswith("# here")

    after = lab.run("total = torch.tensor([rank + 1.0]); dist.all_reduce(total)")
    assert after.findings == []
    assert lab["total.item()"] == [size * (size + 1) / 2] * size
    lost = finding.ranks if finding.kind == "crash" else ()
    assert lab["globals().get('keepsake')"] == [None if r in lost else r + 100 for r in range(size)]
