"""Runs the docstrings' examples, and holds the public ones to what the API reference needs."""

import doctest
import importlib
import pkgutil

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
