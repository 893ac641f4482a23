"""Runs a script that was written for GPUs on a CPU lab, and says so."""

import contextlib
import os
import re
from collections.abc import Iterator

import torch
import torch.distributed as dist

from rankbook._core.protocol import IMITATED_GPUS, Script
from rankbook._rank import errors
from rankbook._rank.agent import Agent
from rankbook._rank.compat.probes import supports
from rankbook._rank.imitation import Imitation

# What Python, torch and Triton say where code needs a real GPU.
_NO_CPU_FORM = re.compile(
    r"No module named '(triton|flash_attn\w*|apex|transformer_engine|xformers|cupy|pynvml)\b"
    r"|active driver|cannot be accessed from Triton|not compiled with CUDA|no NVIDIA driver"
    r"|No CUDA GPUs|dummy base class|not linked with support for cuda|libcuda|CUDA_HOME"
    r"|from the '(CPU|CUDA)' backend|ProcessGroupNCCL|attribute '_cuda|Cannot access accelerator"
    r"|must be (a |on )?CUDA|not (supported|implemented) (for|on) CPU|SyncBatchNorm.* GPU"
    r"|No viable backend for scaled_dot_product"
)


@contextlib.contextmanager
def without_gpus(agent: Agent, file: str, script: Script) -> Iterator[Imitation | None]:
    if agent.device.type != "cpu" or not supports("imitation"):
        yield None
        return

    def on_use() -> None:
        # What is compiled for the CPU tells nothing of a GPU, and takes minutes and a C++ compiler.
        # Compiled modules keep their wrappers, and so their parameters' names.
        imitation.undo.enter_context(torch.compiler.set_stance("force_eager"))
        if agent.names["rank"] == 0:
            backend = dist.get_backend() if dist.is_initialized() else "gloo"
            line = (
                f"{script.argv[0]} is written for GPUs. It runs here on {backend} and the CPU, "
                "without torch.compile.\n"
            )
            # The script may have replaced `print` and `sys.stderr`.
            os.write(2, line.encode(errors="replace"))

    top = script.module.partition(".")[0]
    imitation = Imitation(
        agent.names["local_rank"],
        max(int(os.environ.get(name, "1")) for name in ("LOCAL_WORLD_SIZE", IMITATED_GPUS)),
        expected=script.needs_gpu,
        on_use=on_use,
        package=top and f"{script.root(file) / top}/",
    )
    try:
        with imitation.installed():
            yield imitation
    except Exception as error:
        if _NO_CPU_FORM.search(errors.explain(error).text):
            error.add_note(
                "This needs a real GPU, and has no form for the CPU. To run the script on this "
                "lab, turn that part off, or replace it with torch's own operators."
            )
        raise
