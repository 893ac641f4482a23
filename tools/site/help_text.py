"""The `{help}` block, which shows what `rankbook COMMAND --help` or `%MAGIC?` prints."""

import contextlib
import inspect
import io
import os
from unittest import mock

from docutils import nodes
from sphinx.util.docutils import SphinxDirective

from rankbook._cli import main
from rankbook._notebook import plan_magic
from rankbook._notebook.magics import PxMagics


def help_text(typed):
    if typed.startswith("%"):
        name = typed.strip("%?")
        return inspect.getdoc(plan_magic.plan if name == "plan" else getattr(PxMagics, name))
    with (
        mock.patch.dict(os.environ, COLUMNS="100", NO_COLOR="1"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            main(typed.split()[1:])
        except SystemExit as end:
            if end.code:
                raise ValueError(f"`{typed}` prints no help.") from None
    return printed.getvalue()


class Help(SphinxDirective):
    has_content = True

    def run(self):
        return [nodes.literal_block(text=help_text(typed)) for typed in self.content]


def setup(app):
    app.add_directive("help", Help)
