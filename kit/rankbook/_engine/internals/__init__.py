"""Every use of a private torch name, and the probes that say whether this torch has them."""

from collections.abc import Callable
from operator import attrgetter

import torch

_C10D = "distributed.distributed_c10d"
_NEEDS = {
    "watch": (
        "_C._dispatch_keyset_full_after",
        "_C._DisableTorchDispatch",
        "distributed.ProcessGroup.unbox",
        "distributed.Work.unbox",
        f"{_C10D}._new_process_group_helper",
        f"{_C10D}._process_group_name",
        f"{_C10D}._register_process_group",
        f"{_C10D}._unregister_all_process_groups",
        f"{_C10D}._update_default_pg",
        f"{_C10D}._world",
    ),
    "shortcut": (
        "_C.DispatchKeySet.raw_repr",
        "_C._autograd._profiler_enabled",
        "_C._len_torch_dispatch_stack",
        "distributed.AllreduceOptions.asyncOp",
        "distributed.ProcessGroup._get_backend",
    ),
    "memory": ("utils._python_dispatch.TorchDispatchMode", "Tensor._use_count"),
}


def supports(feature: str) -> bool:
    probes: list[Callable[[], object]] = [lambda: attrgetter(*_NEEDS[feature])(torch)]
    if feature == "watch":
        probes.append(lambda: torch.ops.c10d.barrier.default._handle.redispatch_boxed)
        probes.append(_reduce_ops_have_names)
    try:
        return all(probe() for probe in probes)
    except AttributeError:
        return False


def _reduce_ops_have_names() -> bool:
    schemas = torch._C._jit_get_custom_class_schemas()  # type: ignore[attr-defined]
    return any(schema.name == "op" and "c10d.ReduceOp" in str(schema) for schema in schemas)
