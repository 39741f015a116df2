"""The manual as a site. `make docs` builds it, without the network."""

import re
import sys
from pathlib import Path

from sphinx.application import Sphinx

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import lightning_map

project = "lightning_map"
release = lightning_map.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]

myst_heading_anchors = 4  # as on GitHub
default_role = "literal"  # so that backticks in a docstring mean code, as in Markdown

add_module_names = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False


def add_sidebar(app: Sphinx, page: str, source: list[str]) -> None:
    """Make the sidebar from the tables of the index, which then needs no markup that GitHub cannot show."""
    if page == "index":
        for section in source[0].split("\n## ")[1:]:
            pages = re.findall(r"^\| \[(.*?)\]\((.*?)\.md\)", section, re.MULTILINE)
            entries = "\n".join(f"{title} <{name}>" for title, name in pages)
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {section.splitlines()[0]}\n\n{entries}\n```\n"


def keep_colons(app: Sphinx, kind: str, name: str, member: object, options: object, lines: list[str]) -> None:
    """Napoleon takes what comes before a colon on an attribute's first line for its type, so start with a comment."""
    if kind in ("attribute", "property") and lines:
        lines[:0] = ["..", ""]


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_sidebar)
    app.connect("autodoc-process-docstring", keep_colons, priority=400)
