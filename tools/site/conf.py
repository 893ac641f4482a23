"""How Sphinx builds the manual. `make docs` runs it."""

import sys
from pathlib import Path

import rankbook

sys.path.insert(0, str(Path(__file__).parent))

project = "rankbook"
release = rankbook.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "contents",
    "help_text",
    "lessons",
]

root_doc = "docs/README"
include_patterns = [
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "docs/*.md",
    "notebooks/*.md",
    "notebooks/*.ipynb",
]
source_suffix = {".md": "markdown", ".ipynb": "markdown"}
myst_enable_extensions = ["dollarmath", "html_image"]
myst_dmath_allow_space = myst_dmath_allow_digits = False
myst_heading_anchors = 4
smartquotes = False
highlight_language = "none"

default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_default_options = {"members": True}
# As with arguments, one entry may then describe several fields.
napoleon_custom_sections = [("Attributes", "params_style")]

html_theme = "furo"
html_title = f"rankbook {release}"
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_extra_path = ["index.html"]
html_math_renderer = "mathml"
html_copy_source = html_show_copyright = html_use_index = False
