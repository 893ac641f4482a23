"""`%%plan`, which needs no lab and so comes with `import rankbook`."""

import re
import shlex
import sys
from argparse import ArgumentParser
from typing import Any, NoReturn


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"%%plan: {message}. Write, say, `%%plan 1024 --device-gib 80`.")


def plan(line: str, cell: str) -> None:
    """Say what this cell would send and hold on so many ranks: `%%plan 1024` or `%%plan 8,64,1024`.

    -t, --on RANKS     the ranks to plan
    -o NAME            keep the plan in this variable of the notebook
    --name TEXT        what to call it beside other plans
    --device-gib GIB   say whether it fits a device of this size
    --link LINK        estimate the traffic's time: 5us,50GB/s, or a variable such as a sweep
    --inside LINK      the link inside a machine, if that is another
    --speed DEVICE     estimate the throughput: H100, or a device's peak in TFLOP/s
    --efficiency SHARE of that peak, while computing (0.4)
    --per-machine N    the ranks of one machine (8)
    --steps N          stop a loop after this many optimizer steps (3)
    """
    from IPython.core.error import UsageError
    from IPython.core.getipython import get_ipython
    from IPython.display import display

    from rankbook._features.plan import flags, run

    shell: Any = get_ipython()
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("ranks", nargs="+")
    parser.add_argument("-o", "--out")
    flags.configure(parser)
    try:
        # The command names the count with a flag, which people type here too.
        words = [re.sub("^(-n|--ranks=?)", "", word) for word in shlex.split(line, comments=True)]
        args = parser.parse_args(flags.tidied(list(filter(None, words))))
        if args.out and not args.out.isidentifier():
            raise ValueError(f"-o needs a name, not {args.out!r}.")
        made = run.plan(cell + "\n", " ".join(args.ranks), **flags.read(args, shell.user_ns))
    except ValueError as error:
        raise UsageError(str(error)) from None
    if args.out:
        shell.user_ns[args.out] = made
    display(made)


def register() -> None:
    """A recorded job imports rankbook too, and must not pay for IPython."""
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        shell.register_magic_function(plan, "cell")
