"""Every program in cases/ gives the finding that its header names, and the lab carries on."""

import re

import pytest
import stand_ins
from failing_programs import FAILURES, INVISIBLE, case, headers, name

# `make test` runs these on gloo. tests/diagnose has the other failures as stored records.
QUICK = {
    "faulty/async_used_without_wait",
    "faulty/ddp_uneven_batches",
    "faulty/drift_forward_through_module",
    "faulty/exception_while_peers_wait",
    "faulty/nonfinite_nan_from_empty_mask",
    "faulty/shape_ragged_all_gather",
    "correct/any_source_recv",
    "correct/ddp_join_uneven",
}
# The audits that also run on the stand-ins.
SOME_AUDITS = ("sp_norm_gradient_unreduced", "gather_cuts_gradient", "eval_counts_padding")
# A header `not on nccl` also holds for the backends that imitate it.
IMITATES = dict.fromkeys(stand_ins.ROWS, "nccl") | {"uncuttable": "gloo"}


def pytest_generate_tests(metafunc):
    """Without --backend, the stand-ins run too: in CI, on the failures and `correct/`."""
    chosen, folder = (metafunc.config.getoption(option) for option in ("backend", "cases"))
    paths = [
        p for part in ("correct", "faulty", "fixed") for p in sorted(folder.glob(f"{part}/*.py"))
    ]
    if not paths:
        raise pytest.UsageError(f"{folder} has no case in faulty/, fixed/ or correct/.")
    cases = []
    for mode in [chosen] if chosen else ["gloo", "queued", "uncuttable"]:
        for path in (path for path in paths if name(path) != INVISIBLE):
            in_ci = headers(path)["expect"].startswith(FAILURES)
            in_ci |= mode == "gloo" or (mode == "queued" and path.parent.name == "correct")
            if "run" in headers(path):
                in_ci = mode == "gloo"
                if not chosen and mode != "gloo" and path.stem not in SOME_AUDITS:
                    continue
            marks = [] if chosen or in_ci else [pytest.mark.slow]
            if not chosen and (mode != "gloo" or name(path) not in QUICK):
                marks.append(pytest.mark.broad)
            label = name(path) if chosen or mode == "gloo" else f"{name(path)}-{mode}"
            cases.append(pytest.param(path, mode, id=label, marks=marks))
    metafunc.parametrize(("path", "mode"), cases)


def test_case(path, mode, labs, tmp_path, monkeypatch):
    code, header = path.read_text("utf-8-sig"), headers(path)
    for key, why in header.items():
        if key.startswith("not on ") and {mode, IMITATES.get(mode)} & {*re.findall(r"\w+", key)}:
            pytest.skip(why)
    size = int(header["world_size"])
    lab = labs(size, mode)
    if "use_local_synchronization" in code:
        # torch needs the members to be in equally many groups, whatever other tests have left.
        lab.run("dist.destroy_process_group()")
    lab.run("keepsake = rank + 100")

    options = {}
    if "run" in header:
        # The reference run would copy the checkout, and first run every earlier case.
        monkeypatch.chdir(tmp_path)
        lab.restart()
        lab.run("keepsake = rank + 100")
        options = {"audit": header["run"].removeprefix("audit").strip() or True}

    # An audit starts its reference run on the lab's backend.
    with stand_ins.rows():
        result = lab.run(code, check=False, timeout=120, **options)

    expected = header["expect"].split(" or ")
    outcome = "match" if expected == ["ok"] else "differ"
    assert result.audit_outcome == (header.get("outcome", outcome) if options else None), (
        result.audit
    )
    if expected == ["ok"]:
        assert result.findings == [], result.findings[0].message
        assert result.ok
        assert re.search(header.get("says", "agree" * bool(options)), result.audit), result.audit
        return
    assert result.findings, result.audit
    finding = result.findings[0]
    case(path).check(finding)
    fails = finding.kind in FAILURES
    assert result.ok != fails
    assert len([f for f in result.findings if f.kind != "divergence" or not options]) == 1
    assert "# here" in code or not fails

    after = lab.run("total = torch.tensor([rank + 1.0], device=device); dist.all_reduce(total)")
    assert after.findings == []
    assert lab["total.item()"] == [size * (size + 1) / 2] * size
    lost = finding.ranks if finding.kind == "crash" else ()
    assert lab["globals().get('keepsake')"] == [None if r in lost else r + 100 for r in range(size)]
