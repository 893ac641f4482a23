"""The HTML that the explorer and the exercises share.

JupyterLab's HTML export prints most tags as text. It keeps b, i, div, span, pre, table, tr and td.
"""

import html

# Both read on a light and on a dark theme.
GOOD, BAD = "#2a9d55", "#e0533d"


def headline(text: str, colour: str) -> str:
    return f"<b style='color:{colour}'>{html.escape(text)}</b>"


def code_block(code: str) -> str:
    """One click selects it all."""
    style = (
        "margin:8px 0; padding:8px 12px; line-height:1.45; white-space:pre-wrap; user-select:all;"
        "word-break:normal; border:1px solid #8884; background:#8881"
    )
    return f"<pre style='{style}'>{html.escape(code)}</pre>"
