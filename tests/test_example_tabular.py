import gzip
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
CLEAN = "size,price,kind\n1200,1.5,a\n3,,b\n"


@pytest.fixture
def example(monkeypatch):
    """Imports an example as running it would."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def run(example, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["tabular.py", *map(str, arguments)])
        example("tabular").main()
        return {name: float(auc) for name, auc in re.findall(r"(\w+) +(\d\.\d+)\n", capsys.readouterr().out)}

    return run


def test_default_data(run):
    scores = run("--steps", 20)
    assert list(scores) == ["standardised", "bucketed", "interpolated"]
    assert min(scores.values()) > 0.98


def test_buckets_learn_what_a_line_cannot(run, tmp_path):
    values = np.random.default_rng(0).normal(size=600)
    rows = [f"{x:.4f},text,{'none' if abs(x) < 0.7 else 'some'}" for x in values] + [",text,some"] * 20
    (path := tmp_path / "band.csv").write_text("\n".join(["x,note,label", *rows]))
    scores = run("--csv", path, "--label", "label", "--steps", 30)
    assert scores["standardised"] < 0.7
    assert min(scores["bucketed"], scores["interpolated"]) > 0.98


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        "Sales, 2024\n\nsize,price,KIND,\n,,,\n1200, 1.5 ,a,\n\n3,n/a,b,\n",
        "size;price;kind\n1 200;1,5;a\n3;-;b\n",
        'size,price,kind\n"1,200.0",$1.50,a\n3,?,b\n',
        ",size,price,kind\n0,1200,1.5,a\n1,3,,b\n",
    ],
)
def test_saved_forms_read_alike(example, tmp_path, text):
    tables = example("tables")
    (path := tmp_path / "table.csv.gz").write_bytes(gzip.compress(text.encode()))
    table = tables.read_table(path, ["kind"])
    assert list(table) == ["size", "price", "kind"]
    assert table["kind"].tolist() == ["a", "b"] and tables.as_numbers(table["kind"]) is None
    np.testing.assert_equal(
        [tables.as_numbers(table[n]).tolist() for n in ("size", "price")], [[1200, 3], [1.5, np.nan]]
    )


def test_decimal_mark_settles_an_ambiguous_number(example, tmp_path):
    tables = example("tables")
    (path := tmp_path / "table.csv").write_text("x;y\n1.234;a\n")
    column = tables.read_table(path, ["y"])["x"]
    assert [tables.as_numbers(column, mark).item() for mark in ".,"] == [1.234, 1234]
    with pytest.raises(tables.TableError, match=r"line 2: '1\.234' .* --decimal"):
        tables.as_numbers(column)


ROWS = b"1,a\n2,b\n" * 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"x,y\n", "no rows"),
        (b"x,y\n\xe9,a\n", "not utf-8 text.*--encoding"),
        (b"x y\n1 a\n", "found no columns"),
        (b"x,z\n" + ROWS, "no column 'y'.*x, z"),
        (b"x,y,Y\n1,2,3\n", "2 columns named 'y'"),
        (b"x,y\n1,a,3\n" + ROWS, "line 2 has 3 cells"),
        (b'x,y\n"1,a\n' + ROWS, "line 2 opens a quote"),
        (b"x,y\n" + ROWS + b"oops,a\n", "line 12: 'oops' in column 'x' is not a number"),
        (b"x,y\n" + ROWS + b"3,c\n", "line 12: class 'c' .* has 1 rows"),
        (b"x,y\n1,a\n2,a\n", "two classes"),
        (b"x,y\n1,\n", "two classes"),
        (b"x,y\n" + b"p,a\nq,b\n" * 5, "no numeric column"),
        (b"x,y\n" + b",a\n,b\n" * 5, "no numeric column"),
    ],
)
def test_a_file_that_cannot_be_used_names_the_cause(run, tmp_path, content, message):
    path = tmp_path / "table.csv"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run("--csv", path, "--label", "y")
