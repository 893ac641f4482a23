"""Makes the site's navigation from the links on the first pages of the manual and the course."""

import re

SECTION = re.compile(r"^## (.+)\n((?:(?!## ).*\n)*)", re.MULTILINE)
# A page is listed by a link that begins an item or a table's row.
ENTRY = re.compile(r"^[-|] \[.+?\]\(([^)#]+)\.(?:md|ipynb)\)", re.MULTILINE)


def add_toctrees(_app, name, source):
    if name.endswith("/README"):
        for title, body in SECTION.findall(source[0]):
            if pages := "\n".join(ENTRY.findall(body)):
                source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {title}\n\n{pages}\n```\n"


def setup(app):
    app.connect("source-read", add_toctrees)
