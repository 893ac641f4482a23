"""Puts into words what a model's state says about an error."""

import re
from collections.abc import Mapping

from rankbook._core.protocol import Clue, Raised
from rankbook._core.records import Call
from rankbook._core.text import module_label, tensor_label
from rankbook._diagnose.hints import hints
from rankbook._diagnose.remedies import Advice
from rankbook._diagnose.scene import Scene

_NOT_GATHERED = "so its parameters were not gathered, and are still sharded DTensors."
_COLUMNS = (
    "Tensor parallelism splits `{module}` by columns over {parts} ranks{along}, so on each rank "
    "its output has {local} of {whole} features."
)
# By a clue's kind: the facts, and the advice if those support any.
_CLUES: dict[str, tuple[str, str]] = {
    "method": (
        f"FSDP2 hooks only forward. `{{model}}` was entered by `{{method}}`, {_NOT_GATHERED}",
        Advice.REGISTER_METHOD,
    ),
    "forward": (
        f"Calling `forward` directly bypasses FSDP2's hooks on `{{model}}`, {_NOT_GATHERED}",
        Advice.CALL_MODULE,
    ),
    "outside": (
        "`{part}` was used outside the forward of its FSDP2 module `{model}`, where parameters are "
        "not gathered, and are sharded DTensors.",
        Advice.INSIDE_FORWARD,
    ),
    "copy": (
        "FSDP2 has made the parameters of `{part}` sharded DTensors, but `{name}` is a plain "
        "tensor of the full shape.",
        Advice.SHARD_ALIKE,
    ),
    "columns": (_COLUMNS, ""),
    "reshaped": (_COLUMNS, Advice.LOCAL_SIZE),
    "heads": (f"{_COLUMNS} But `{{name}}` is still {{heads}}, for all ranks.", Advice.LOCAL_SIZE),
    "whole expected": (_COLUMNS, Advice.COLUMNS_THEN_ROWS),
    "rows": (
        "Tensor parallelism splits `{module}` by rows over {parts} ranks{along}, so on each rank "
        "it takes {local} of {whole} features. It was given all {whole}.",
        Advice.WHOLE_INPUT,
    ),
    "shard": (
        "In `{module}`, `{name}` is a DTensor of shape {whole}. Its dim {dim} is split over "
        "{parts} ranks{along}, and this rank holds {local}.",
        "",
    ),
    "stage": (
        "Stage {stage} of the pipeline runs `{module}`, and got {inputs} from stage {before}.",
        Advice.STAGE_ORDER,
    ),
    "unused": ("In the step before, DDP got no gradient for {names}.", Advice.FIND_UNUSED),
}
_SPEC = re.compile(r"\b(DTensor)?Spec\(|OpSchema\(")
_WIDEST = 200


def explain(clue: Clue | None) -> tuple[list[str], list[str]]:
    """The notes and the advice. A clue of another release gives none."""
    try:
        texts = [text.format_map(clue.facts) for text in _CLUES[clue.kind]] if clue else []
    except KeyError:
        texts = []
    return texts[:1], texts[1:]


def shortened(raised: Raised) -> list[str]:
    """An error's lines, with torch's dumps of DTensorSpec cut to one."""
    first, *rest = raised.text.splitlines()
    if raised.clue and raised.clue.kind == "unused":
        # The rest is a page of guesses at what the clue says.
        return ["".join(first.partition(". ")[:2]).strip()]
    if len(first) > 2 * _WIDEST and hints(first):
        # torch goes on to list every possible cause.
        first = "".join(first.partition(". ")[:2]).strip()
    dumps = [line for line in rest if _SPEC.search(line)]
    lines = [first, *(line for line in rest if line not in dumps[1:])]
    return [_brief(line) if _SPEC.search(line) else line for line in lines]


def _brief(line: str) -> str:
    """Keeps each tensor's shape and placements."""
    line = re.sub(r"(\bmesh=| on )DeviceMesh\((?:[^()]|\([^()]*\))*\),? ?", "", line)
    line = re.sub(r", stride=\([^()]*\)|(tensor_meta=TensorMeta|torch\.Size)(?=\()", "", line)
    return line if len(line) <= _WIDEST else f"{line[:_WIDEST].rpartition(' ')[0]} …"


def on_stages(scene: Scene, calls: Mapping[int, Call]) -> tuple[str, str] | None:
    """For a pipeline's message whose two sides disagree: a note and the advice."""
    sides = {call.op: call for call in calls.values() if call._microbatch is not None}
    if len(sides) < 2:
        return None
    send, recv = sides["send"], sides["recv"]

    def stage(call: Call) -> str:
        return " ".join(filter(None, ["stage", module_label(call) and f"`{module_label(call)}`"]))

    note = (
        f"The pipeline's {stage(send)} on rank {send.rank} sends "
        f"{tensor_label(send.dtype, send.shape)}, but the {stage(recv)} on rank {recv.rank} "
        f"expects {tensor_label(recv.dtype, recv.shape)}."
    )
    passed = any(c._microbatch is not None and c.end for c in scene.states[recv.rank].recent)
    features = send.dtype == recv.dtype and send.shape[-1:] == recv.shape[-1:]
    return note, Advice.STAGE_SHAPES if passed or features else Advice.STAGE_ORDER
