"""Sphinx's settings for `make docs`. The site's front page is the README, and its menu follows the README's links."""

import re
from typing import Any

import torch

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


def read_as_plain_text(app: Any, what: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """Docstrings are written for `help()`: one backtick marks code, and the star in (*, D) is no emphasis."""

    def convert(match: re.Match[str]) -> str:
        return f"``{match[1]}``\\ " if match[1] else r"\*"

    for number, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            lines[number] = re.sub(r"(?<![`:])`([^`]+)`(?!`)|(?<=\()\*(?=[,)])", convert, line)


def skip_borrowed_text(app: Any, what: str, name: str, value: Any, skip: bool, options: Any) -> bool | None:
    """Leaves out members that would show PyTorch's docstring, or a named tuple's "Alias for field"."""
    text = getattr(value, "__doc__", None) or ""
    is_pytorchs = hasattr(torch.nn.Module, name) or hasattr(torch.optim.Optimizer, name)
    return True if (is_pytorchs and not text) or text.startswith("Alias for field") else None


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", skip_borrowed_text)
    app.connect("source-read", add_menu)
    app.connect("autodoc-process-docstring", read_as_plain_text, priority=100)
