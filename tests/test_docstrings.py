"""Runs the docstrings' examples, and holds the public ones to what the API reference needs."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import torch_ops

MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(torch_ops.__path__, "torch_ops.")
    if module.name != "torch_ops.__main__"
]
EXAMPLES = [test for module in MODULES for test in doctest.DocTestFinder().find(module) if test.examples]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name.removeprefix("torch_ops."))
def test_example_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs = {"torch": torch, "torch_ops": torch_ops, "__name__": "__main__"}
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(example, out=report.append).failed, "".join(report)


REFERENCE = (Path(__file__).parent.parent / "docs" / "reference.rst").read_text(encoding="utf-8")
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, re.findall(r"automodule:: (\S+)", REFERENCE))
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


def undescribed_arguments(function, text):
    """The arguments that no entry of `Args:` names. One entry may name several, as in `device, dtype:`."""
    entries = re.findall(r"^ +([\w*, \\]+?)(?: \(.*?\))?:", text.partition("Args:")[2], re.MULTILINE)
    described = set(re.findall(r"\w+", " ".join(entries)))
    return [name for name in inspect.signature(function).parameters if name not in {*described, "self"}]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_describes_its_arguments_and_has_an_example(name):
    text = inspect.cleandoc(PUBLIC[name].__doc__ or "")
    if PUBLIC[name] not in (
        torch_ops.Head,
        torch_ops.Sampler,
    ):  # Users meet these bases, but never call them.
        assert undescribed_arguments(PUBLIC[name], text) == []
    assert ">>>" in text


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if inspect.isclass(value)])
def test_public_methods_have_docstrings(name):
    ours = [base for base in PUBLIC[name].__mro__ if base.__module__.startswith("torch_ops")]
    methods = {method for base in ours for method in vars(base) if not method.startswith("_")}
    values = {method: getattr(PUBLIC[name], method) for method in sorted(methods)}
    assert [method for method, value in values.items() if callable(value) and not inspect.getdoc(value)] == []


def test_the_reference_reaches_every_public_name():
    exported = {
        getattr(module, name)
        for module in MODULES
        if "._" not in module.__name__
        for name in getattr(module, "__all__", ())
    }
    results = set(map(pkgutil.resolve_name, re.findall(r"autoclass:: (\S+)", REFERENCE)))
    assert exported - set(PUBLIC.values()) == results
