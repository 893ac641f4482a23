"""The versions of the libraries beneath torch, which each vendor reports in its own way."""

import contextlib
import importlib.metadata
from collections.abc import Callable

import torch

_READERS: dict[str, Callable[[], object]] = {
    "torch": lambda: torch.__version__,
    "CUDA": lambda: torch.version.cuda,
    "ROCm": lambda: torch.version.hip,
    "cuDNN": torch.backends.cudnn.version,
    "NCCL": lambda: ".".join(map(str, torch.cuda.nccl.version())),
    "XPU": lambda: torch.version.xpu,
    "torch_npu": lambda: importlib.metadata.version("torch_npu"),
}


def versions() -> dict[str, str]:
    """Only those that this build has."""
    found = {}
    for name, read in _READERS.items():
        with contextlib.suppress(AttributeError, ImportError, RuntimeError):
            if version := read():
                found[name] = str(version)
    return found
