"""Reads a lesson's prose and outputs."""

import itertools
import re

from rankbook._plot.theme import PLOTLY_MIME

FINDING = re.compile(
    r"^(Hang|Mismatch|Error|Crash|Hazard|Divergence|Non-finite|Leak"
    r"|(?:At step \d+, t|T)he result differs|A shuffling)\b",
    re.MULTILINE,
)
# A number in the prose that the code cells just above must show: <data>24 B</data>, or, where their
# output has other words for it, <data value="6 steps">six</data>.
QUOTE = re.compile(r'<data(?: value="([^"]*)")?>(.*?)</data>', re.DOTALL)
# Its quotes are of what the reader's own steps show, and `try_it.py` checks those.
TRY_IT = re.compile(r"## Try it\n.*?</details>", re.DOTALL)


def findings(cell):
    """The kinds that a cell's errors and warnings name."""
    texts = [out.get("evalue", "") for out in cell.outputs]
    texts += [out.text for out in cell.outputs if out.get("name") == "stderr"]
    return FINDING.findall("\n".join(texts))


def raised(cell):
    return any(output.output_type == "error" for output in cell.outputs)


def texts(value):
    """Every string in some outputs, those of figures included."""
    if isinstance(value, dict):
        skipped = ("image/png", "bdata", "text/html" if PLOTLY_MIME in value else "")
        value = [item for key, item in value.items() if key not in skipped]
    if isinstance(value, list):
        return [text for item in value for text in texts(item)]
    return [value] if isinstance(value, str) else []


def _plain(text):
    return " ".join(re.sub(r"</?[a-z][^>]*>|[`*]", " ", text).split())


def shown(cells):
    return _plain(" ".join(texts([cell.outputs for cell in cells])))


def is_quoted(value, words, text):
    quote = _plain(value or words)
    found = re.search(rf"(?<!\d)(?<!\d[.,]){re.escape(quote)}(?![.,]?\d)", text)
    return bool(found) and {*re.findall(r"\d+", words)} <= {*re.findall(r"\d+", quote)}


def false_quotes(notebook):
    false, above = [], ""
    for code, group in itertools.groupby(notebook.cells, lambda cell: cell.cell_type == "code"):
        if code:
            above = shown(group)
            continue
        quotes = QUOTE.findall("\n".join(TRY_IT.sub("", cell.source) for cell in group))
        false += [words for value, words in quotes if not is_quoted(value, words, above)]
    return false
