"""Turns each lesson into a page with its saved outputs. Nothing runs, and nothing is fetched."""

import base64
import html
import re
import struct
from pathlib import Path

import nbformat
from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

ANSI = re.compile(r"\x1b\[[\d;]*\w")
# The styles in outputs are for JupyterLab's own elements.
STYLE = re.compile(r"<style>.*?</style>", re.DOTALL)
FIGURE_WIDTH = 840


def _pre(text):
    return f"<pre>{html.escape(ANSI.sub('', text))}</pre>"


def _html(output):
    if output.output_type == "stream":
        return _pre(output.text)
    if output.output_type == "error":
        return _pre("\n".join(output.traceback))
    data = output.data
    if picture := data.get("image/png"):
        (width,) = struct.unpack_from(">I", base64.b64decode(picture), 16)
        label = html.escape(data.get("text/plain", "").strip("<>"))
        source = f"data:image/png;base64,{picture.strip()}"
        return f'<img alt="{label}" width="{min(width, FIGURE_WIDTH)}" src="{source}">'
    return STYLE.sub("", data["text/html"]) if "text/html" in data else _pre(data["text/plain"])


def _fenced(language, text):
    return f"``````{language}\n{text}\n``````"


def _blocks(cell):
    if cell.cell_type == "markdown":
        yield cell.source
        return
    yield _fenced("ipython3", cell.source)
    for output in cell.outputs:
        if text := output.get("data", {}).get("text/markdown"):
            yield text
        else:
            div = f'<div class="output {output.output_type}">{_html(output)}</div>'
            yield _fenced("{raw} html", div)


def to_markdown(app, name, source):
    if Path(app.env.doc2path(name)).suffix == ".ipynb":
        cells = nbformat.reads(source[0], as_version=4).cells
        source[0] = "\n\n".join(block for cell in cells for block in _blocks(cell))


def _visit_formula(writer, node):
    """Browsers draw MathML themselves, where Sphinx's default would load MathJax from a CDN."""
    writer.body.append(tex2mathml(node.astext(), as_block=isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def setup(app):
    app.connect("source-read", to_markdown)
    app.add_html_math_renderer("mathml", (_visit_formula, None), (_visit_formula, None))
