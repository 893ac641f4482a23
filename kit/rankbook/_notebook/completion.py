"""Tab completion in px cells, from the names that live on the ranks."""

import re
from typing import Any

import IPython

from rankbook._cluster.session import current

_NAME = re.compile(r"(?<![\w.\])'\"])[^\W\d][\w.]*$")


def install(shell: Any, automatic: Any) -> None:
    """`automatic` tells whether %autopx is on."""
    # An older matcher sees one line, and cannot tell a px cell from another.
    if IPython.version_info < (8, 6):
        return
    from IPython.core.completer import SimpleCompletion, context_matcher

    @context_matcher(identifier="rankbook")  # type: ignore[untyped-decorator]
    def on_ranks(context: Any) -> Any:
        line, lab = context.text_until_cursor, current()
        in_px = context.full_text.lstrip().startswith("%%px") and not line.startswith("%%px")
        typed = _NAME.search(line)
        if not (lab and typed and (in_px or line.lstrip().startswith("%px ") or automatic())):
            return {"completions": []}
        answers = lab.supervisor.query("complete", typed[0]).values()
        names = sorted({name for answer in answers for name in answer})
        # The notebook's own names would only mislead.
        return {
            "completions": [SimpleCompletion(name) for name in names],
            "matched_fragment": typed[0],
            "suppress": bool(names) and "import " not in line,
        }

    shell.Completer.custom_matchers.append(on_ranks)
