"""The explorer's code, as cells that give the same numbers when they are pasted."""

import html
import sys

from rankbook._cluster.session import current
from rankbook._core.devices import Option
from rankbook._core.text import plural
from rankbook._features.explorer.choice import BUILT_IN, Choice
from rankbook._plot.markup import code_block


def cells(choice: Choice, option: Option) -> list[str]:
    """A `%%px` cell, after one that starts a lab if the user's would not do."""
    session, code = current(), choice.code()
    ours = (
        key
        for key, value in vars(sys.modules["__main__"]).items()
        if type(value).__name__ == "Lab" and vars(value).get("_session") is session
    )
    name = next((key for key in ours if not key.startswith("_")), None)
    wanted = choice.ranks, option.device, option.backend
    fits = session and (session.world_size, session.device, session.backend) == wanted
    start = []
    if not fits or (choice.algorithm != BUILT_IN and name is None):
        name = name or "lab"
        where = f'device="{option.device}", backend="{option.backend}"'
        start = [f"import rankbook\n\n{name} = rankbook.start({choice.ranks}, {where})"]
    if not fits:
        needs = f"This needs a lab of {plural(choice.ranks, 'rank')}."
        code = f'assert world_size == {choice.ranks}, "{needs}"\n{code}'
    if choice.algorithm != BUILT_IN:
        code += f"\n# In the next cell, {name}.steps() draws the slider."
    elif code.endswith("\nwork.wait()"):
        code += ";"  # Or the cell would show its True.
    return [*start, f"%%px --show\n{code}"]


def bundle(cells: list[str]) -> dict[str, str]:
    note = "To run the code below, start a lab like this one first. It replaces your own."
    page = f"<div>{html.escape(note)}</div>" * (len(cells) > 1) + "".join(map(code_block, cells))
    return {"text/plain": "\n\n".join(cells), "text/html": page} if cells else {}
