"""The one line that begins a notebook."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rankbook._cluster.session import make_current
from rankbook._core.refusals import plainly
from rankbook._lab import Lab


@plainly
def start(
    ranks: int | None = None,
    *,
    backend: str | None = None,
    device: str | Sequence[str | int] | None = None,
    seed: int | None = None,
    env: Mapping[str, object] | None = None,
    watch: bool = True,
    ignore: Iterable[str] = (),
    preload: Iterable[str] = (),
    machines: int = 1,
    address: str | None = None,
    launcher: Any = None,
) -> Lab:
    """Start ranks with a process group, in place of the last lab, and point `%%px` at them.

    It also works in pytest, and in a script, which needs no `__main__` guard.

    Args:
        ranks: How many. The default is one per accelerator, or 4 CPU ranks with fewer than two.
        backend: Such as "gloo" or "nccl". The default is the device's own.
        device: A device type, such as "cpu" or "cuda", or a list of particular devices.
        seed: Rank r is seeded with `seed + r`. Without one, it is drawn and kept as `lab.seed`.
        env: Environment variables for the ranks, on top of `os.environ`. With
            {"PYTHONHASHSEED": "random"} each rank has its own hash seed, and not one of two.
        watch: With False, no calls are recorded, and a hang lasts until you interrupt it.
        ignore: Warnings to turn off: "hazard", "nonfinite", "divergence", "leak", "parity" or
            "suspect".
        preload: Modules to import once for all ranks, which must not touch a device.
            "torch._dynamo" saves seconds at the first optimizer or DDP model.
        machines: With more than one, listen beyond loopback and wait for `rankbook join`.
        address: This machine's address or interface on the network that the machines share.
        launcher: An ipyparallel engine launcher (SSH, Slurm) that runs `rankbook join` for you.
    """
    # The last lab goes only once the new one is up, so that a mistake here loses nothing.
    lab = Lab(
        ranks,
        backend=backend,
        device=device,
        seed=seed,
        env=env,
        watch=watch,
        ignore=ignore,
        preload=preload,
        machines=machines,
        address=address,
        launcher=launcher,
    )
    make_current(lab._session)
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        from rankbook._notebook.magics import activate

        activate(shell)
    return lab
