import contextlib
import importlib
import io
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


def import_example(name):
    """As running it would, with its siblings in reach."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module(name)


def run_example(name, *arguments):
    """What `python examples/NAME.py ARGUMENTS` prints."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.setattr("sys.argv", [f"{name}.py", *map(str, arguments)])
        import_example(name).main()
    return output.getvalue()
