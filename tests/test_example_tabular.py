import functools
import gzip
import importlib
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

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


def test_default_data(run, example, monkeypatch):
    few_trees = functools.partial(HistGradientBoostingClassifier, max_iter=10)
    monkeypatch.setattr(example("tabular"), "HistGradientBoostingClassifier", few_trees)
    scores = run("--epochs", 3)
    assert list(scores) == ["embeddings", "boosting"]
    assert min(scores.values()) > 0.98


def write_clicks(path, columns, spell=str):
    """A click needs both a liked colour and a middling size. Each row has a note of its own."""
    random = np.random.default_rng(0)
    cells = dict(
        size=random.normal(size=600).round(3),
        colour=random.choice(["red", "green", "blue", "grey"], 600),
        note=[f"note {row}" for row in range(600)],
    )
    is_liked = np.isin(cells["colour"], ["red", "blue"])
    cells["code"] = 2 * random.integers(40, size=600) + is_liked
    cells["click"] = is_liked & (abs(cells["size"]) < 0.9 if "size" in columns else True)
    rows = zip(*(cells[name] for name in [*columns, "click"]))
    lines = [
        ",".join(spell(cell) if row % 2 else str(cell) for cell in line) for row, line in enumerate(rows)
    ]
    path.write_text("\n".join([",".join([*columns, "click"]), *lines]))
    return "--csv", path, "--label", "click", "--epochs", 6


def test_learns_from_numbers_and_texts_whatever_their_case(run, tmp_path):
    path, columns = tmp_path / "clicks.csv", ["size", "colour", "note"]
    scores = run(*write_clicks(path, columns))
    assert scores["embeddings"] > 0.98
    assert run(*write_clicks(path, columns, lambda cell: f" {cell}".upper())) == scores


def test_numbers_can_be_ids(run, tmp_path):
    options = *write_clicks(tmp_path / "clicks.csv", ["code"]), "--buckets", 4
    assert run(*options)["embeddings"] < 0.7
    assert run(*options, "--categorical", "Code")["embeddings"] > 0.98


def test_new_rare_and_missing_values_have_rows_of_their_own(example):
    texts = pd.DataFrame({"city": ["b", "a", "a", "b", "a", "rare", None, "new", "b"]})
    ids, sizes = example("tabular").text_ids(texts, train=np.arange(7))
    assert ids[:, 0].tolist() == [3, 2, 2, 3, 2, 0, 1, 0, 3] and sizes == [4]


def test_the_smallest_table(run, tmp_path):
    (path := tmp_path / "table.csv").write_text("x,t,y\n" + "1,p,a\n2,q,b\n" * 5)
    assert run("--csv", path, "--label", "y", "--epochs", 1)["embeddings"] == 1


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
        (b"x,y\n" + b",a\n,b\n" * 5, "no column with values"),
    ],
)
def test_a_file_that_cannot_be_used_names_the_cause(run, tmp_path, content, message):
    path = tmp_path / "table.csv"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run("--csv", path, "--label", "y")
