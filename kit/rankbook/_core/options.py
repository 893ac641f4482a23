"""The options of a cell, each of which a feature acts on.

A field here is a flag of the px magics and an argument of `lab.run`, and bug reports keep it.
"""

from dataclasses import dataclass, field, fields


def _option(summary: str) -> bool:
    return field(default=False, metadata={"summary": summary})


@dataclass(frozen=True)
class CellOptions:
    show: bool = _option("draw the tensors before and after each collective")
    memory: bool = _option("draw each rank's memory curves")
    timeline: bool = _option("draw the calls on one clock")
    traffic: bool = _option("draw the calls' bytes and time by mesh dimension and module")

    def chosen(self) -> list[str]:
        return [name for name in SUMMARIES if getattr(self, name)]


SUMMARIES: dict[str, str] = {each.name: each.metadata["summary"] for each in fields(CellOptions)}
PLAIN = CellOptions()
