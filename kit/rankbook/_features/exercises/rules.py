"""What an answer may call and send, judged from its recorded calls."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from rankbook._core.records import CellResult
from rankbook._core.text import line_label, plural


def traffic(result: CellResult) -> tuple[Counter[int], Counter[int]]:
    """Each rank's bytes sent, and its calls. A collective counts the tensors that it is given."""
    sent, made = Counter[int](), Counter[int]()
    for call in result.calls:
        sent[call.rank] += 0 if call.op == "recv" else call.nbytes
        made[call.rank] += call.op != "new_group"
    return sent, made


class Rules(NamedTuple):
    forbid: Collection[str]
    max_bytes: float | None
    max_calls: float | None

    def broken_by(self, result: CellResult, *, watched: bool) -> list[str]:
        if not self.forbid and self.max_bytes is None and self.max_calls is None:
            return []
        if not watched:
            return ["The exercise limits your calls, but with the watcher off none is seen."]
        problems = []
        banned = {part for op in self.forbid for part in op.split("/")}
        if call := next((call for call in result.calls if call.op in banned), None):
            place = "" if call.file == result._file else line_label(call.file, call.line)
            problems.append(f"{call.op} is not allowed in this exercise.\n  {place}".rstrip())
        sent, made = traffic(result)
        for rank, count in sent.most_common(1):
            if self.max_bytes is not None and count > self.max_bytes:
                limit = f"{int(self.max_bytes):,} B"
                problems.append(f"Rank {rank} sent {count:,} B, and the limit is {limit}.")
        for rank, count in made.most_common(1):
            if self.max_calls is not None and count > self.max_calls:
                limit = f"{int(self.max_calls):,}"
                problems.append(
                    f"Rank {rank} made {plural(count, 'call')}, and the limit is {limit}."
                )
        if result.dropped:
            problems.append(f"Too many calls to check: {result.dropped:,} are no longer on record.")
        return problems
