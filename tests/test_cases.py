"""Every program in cases/ gives the finding that its header names, and the lab carries on."""

import pytest
import stand_ins
from failing_programs import name, paths

from rankbook._features.selftest.case import MARK, Case
from rankbook._features.selftest.judge import run_case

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
# The audits that CI runs on gloo, faulty and fixed, with those above and the correct programs.
CI_AUDITS = {
    *SOME_AUDITS,
    *("contrastive_gradient_one_nth", "resume_gives_all_rank0_moments", "row_parallel_bias_summed"),
    *("tp_label_smoothing_local_vocab", "tp_ranks_sample_own_tokens", "stream_sharded_twice"),
    *("margin_loss_weights_outside_ddp", "token_mean_of_means", "same_data_on_every_rank"),
    *("scheduler_stepped_by_every_rank", "pipeline_tied_weight_unsynced", "dp_batches_overlap"),
    *("sampler_epoch_never_set", "tp_ranks_get_different_batches", "fsdp2_clips_local_shards"),
}
# A header `not on nccl` also holds for the backends that imitate it.
IMITATES = dict.fromkeys(stand_ins.ROWS, "nccl") | {"uncuttable": "gloo"}


def pytest_generate_tests(metafunc):
    """Without --backend, the stand-ins run too: in CI, on failures and `correct/`."""
    chosen, folder = (metafunc.config.getoption(option) for option in ("backend", "cases"))
    found = {path: Case.read(path) for path in paths("correct", "faulty", "fixed", folder=folder)}
    if not found:
        raise pytest.UsageError(f"{folder} has no case in faulty/, fixed/ or correct/.")
    cases = []
    for mode in [chosen] if chosen else ["gloo", "queued", "uncuttable"]:
        for path, case in found.items():
            in_ci = case.fails and (mode != "uncuttable" or name(path) in QUICK)
            in_ci |= mode == "gloo" or (mode == "queued" and path.parent.name == "correct")
            if case.audit:
                in_ci = mode == "gloo" and (path.stem in CI_AUDITS or path.parent.name == "correct")
                if not chosen and mode != "gloo" and path.stem not in SOME_AUDITS:
                    continue
            marks = [] if chosen or in_ci else [pytest.mark.slow]
            if not chosen and (mode != "gloo" or name(path) not in QUICK):
                marks.append(pytest.mark.broad)
            label = name(path) if chosen or mode == "gloo" else f"{name(path)}-{mode}"
            cases.append(pytest.param(case, mode, id=label, marks=marks))
    metafunc.parametrize(("case", "mode"), cases)


def test_case(case, mode, labs, tmp_path, monkeypatch):
    backend = IMITATES.get(mode, mode)
    if why := case.obstacle(mode, backend, "cpu" if backend == "gloo" else "cuda"):
        pytest.skip(why)
    assert MARK in case.code or not case.fails
    lab = labs(case.size, mode)
    if "use_local_synchronization" in case.code:
        # torch needs the members to be in equally many groups, whatever other tests have left.
        lab.run("dist.destroy_process_group()")
    if case.audit:
        # The reference run would copy the checkout, and first run every earlier case.
        monkeypatch.chdir(tmp_path)
        lab.restart()
    # An audit starts its reference run on the lab's backend.
    with stand_ins.rows():
        run_case(case, lab, timeout=120)
