"""Sphinx's settings for `make docs`. The site's front page is the README, and its menu follows the README's links."""

import re
from typing import Any

project = "torch_ops"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*"]
html_theme = "furo"
html_title = project
default_role = "code"
myst_heading_anchors = 3
autodoc_default_options = {
    "members": True,
    "inherited-members": "Module,Optimizer,tuple",
    "show-inheritance": True,
}
autodoc_inherit_docstrings = True
autodoc_member_order = "groupwise"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_custom_sections = ["Shape"]
napoleon_use_ivar = True


def add_menu(app: Any, name: str, source: list[str]) -> None:
    if name == root_doc:
        table = source[0].partition("## Documentation")[2]
        linked = [page for page in re.findall(r"\]\(([\w/]+)\.md\)", table) if page in app.env.found_docs]
        pages = dict.fromkeys([*linked, *sorted(app.env.found_docs - {root_doc}, reverse=True)])
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *pages, "```", ""])


def escape_stars(app: Any, what: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """In a shape such as (*, D), the star would open an emphasis."""
    lines[:] = [
        line
        if line.lstrip().startswith((">>>", "..."))
        else re.sub(r"(`+[^`]*`+)|(?<=\()\*(?=[,)])", _escaped, line)
        for line in lines
    ]


def _escaped(match: re.Match[str]) -> str:
    return match[1] or r"\*"


def setup(app: Any) -> None:
    app.connect("source-read", add_menu)
    app.connect("autodoc-process-docstring", escape_stars, priority=900)
