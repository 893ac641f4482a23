"""What an answer must and may call and send, judged from its recorded calls."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from rankbook._core.ops import OPS, find_op
from rankbook._core.records import Call, CellResult
from rankbook._core.text import line_label, plural, ranks_label
from rankbook._diagnose.schedule import rounds

# The functions of torch.distributed that a rule may name, beside the ops that they belong to.
FUNCTIONS = {
    *("isend", "irecv", "batch_isend_irecv", "monitored_barrier", "new_group"),
    *("all_gather_into_tensor", "all_gather_single", "all_gather_coalesced", "all_to_all_single"),
    *("reduce_scatter_tensor", "reduce_scatter_single", "all_reduce_coalesced"),
    *("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
    *("send_object_list", "recv_object_list"),
}
LIMITS = ("max_bytes", "max_calls", "max_steps", "max_peers", "min_bytes")
_ONE_STEP = (
    " A blocking send and a recv take a step each. To do both in one step, start the send with "
    "isend, then call recv, and then wait()."
)

# By rank and `seq`, those of FUNCTIONS through which a call was made.
Functions = Mapping[int, Mapping[int, Collection[str]]]
# An op, and the ranks of its group or the two of a message.
GroupOp = tuple[str, tuple[int, ...]]


def op_names(given: Any) -> list[str]:
    """From names or torch's functions: one, several, or several names in one string."""
    items = [given] if isinstance(given, str) or callable(given) else given or ()
    text = " ".join(str(getattr(item, "__name__", item)) for item in items)
    names: list[str] = []
    for word in (word.rpartition(".")[2] for word in text.replace(",", " ").split()):
        if (plain := word.lower().replace("-", "_")) == "collectives":
            names += [name for name in OPS if name != "send/recv"]
        else:
            names.append(plain if plain in FUNCTIONS else find_op(word).name)
    return names


def carries(name: str, op: str) -> bool:
    """Whether a call of `op` delivers the data of the op or function `name`. "" stands for any."""
    if op in ("barrier", "new_group"):
        return False
    if op in ("send", "recv"):
        return not name or "send" in name or "recv" in name
    longer = [other for other in OPS if other != op and other.startswith(op)]
    return not name or (name.startswith(op) and not name.startswith(tuple(longer)))


def group_traffic(result: CellResult) -> dict[GroupOp, Counter[int]]:
    """The bytes that each rank gave to each op, in each group or between each pair of ranks."""
    sent = defaultdict[GroupOp, Counter[int]](Counter)
    for call in result.calls:
        if call.op != "recv" and call.nbytes:
            sent[call.op, tuple(sorted(call._parties))][call.rank] += call.nbytes
    return sent


def over_group_limits(
    sent: Mapping[GroupOp, Counter[int]], limits: Mapping[GroupOp, float]
) -> Iterator[str]:
    for (op, ranks), limit in limits.items():
        [(rank, count)] = sent[op, ranks].most_common(1)
        if count > limit:
            yield (
                f"Rank {rank} gave {count:,} B to {op} among {ranks_label(ranks)}, and the limit "
                f"for that op among those ranks is {int(limit):,} B."
            )
            return


def traffic(result: CellResult) -> tuple[Counter[int], Counter[int]]:
    """Each rank's bytes sent, and its calls. A collective counts the tensors that it is given."""
    sent, made = Counter[int](), Counter[int]()
    for call in result.calls:
        sent[call.rank] += 0 if call.op == "recv" else call.nbytes
        made[call.rank] += call.op != "new_group"
    return sent, made


class Rules(NamedTuple):
    forbid: Collection[str]
    require: Collection[str]
    # Those of LIMITS that are set.
    limits: Mapping[str, float]
    by_group: bool = False

    def broken_by(self, result: CellResult, functions: Functions, *, watched: bool) -> list[str]:
        if not any(self):
            return []
        if not watched:
            return ["The exercise limits your calls, but with the watcher off none is seen."]
        if result.dropped:
            return [f"Too many calls to check: {result.dropped:,} are no longer on record."]
        return [*self._ops(result, functions), *self._limits(result)]

    def _ops(self, result: CellResult, functions: Functions) -> Iterator[str]:
        # By each name that a rule may use: what to call it, and the first such call.
        used: dict[str, tuple[str, Call]] = {}
        for call in result.calls:
            used.setdefault(
                "send/recv" if call.op in ("send", "recv") else call.op, (call.op, call)
            )
            for name in functions[call.rank].get(call.seq, ()):
                used.setdefault(name, (name, call))
        for label, call in [found for name, found in used.items() if name in self.forbid][:1]:
            place = line_label(call.file, call.line)
            yield f"{label} is not allowed in this exercise.\n  {place}".rstrip()
        # A rank that is alone has nobody to call.
        missing = [name for name in self.require if name not in used]
        if missing and len(result._ranks) > 1:
            yield f"The exercise asks for {' and '.join(missing)}, which no rank called."

    def _limits(self, result: CellResult) -> Iterator[str]:
        sent, made = traffic(result)
        routes = {(call.rank, call.peer) for call in result.calls if call.op == "send"}
        for key, counts, words, unit in (
            ("max_bytes", sent, "sent {:,} B", " B"),
            ("max_calls", made, "made {:,} call{s}", ""),
            ("max_peers", Counter(rank for rank, _ in routes), "sent to {} rank{s}", ""),
        ):
            for rank, count in counts.most_common(1):
                if key in self.limits and count > (limit := self.limits[key]):
                    deed = words.format(count, s="s" * (count != 1))
                    yield f"Rank {rank} {deed}, and the limit is {int(limit):,}{unit}."
        if sent.total() < (least := self.limits.get("min_bytes", 0)):
            yield (
                f"The ranks sent {sent.total():,} B in all. The task cannot be done with less than "
                f"{int(least):,} B, so the rest did not go through the calls."
            )
        if "max_steps" in self.limits:
            steps = len(rounds(call for call in result.calls if call.op != "new_group"))
            if steps > (limit := self.limits["max_steps"]):
                yield (
                    f"It took {plural(steps, 'step')}, and the limit is {int(limit):,}. In a step, "
                    "a rank sends one message and receives one, or joins one collective."
                    + _ONE_STEP
                    * any(call.op == "send" for call in result.calls)
                )
