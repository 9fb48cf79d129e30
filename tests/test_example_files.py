"""The examples' readers give every row of a file as it was meant, or name what is wrong with it."""

import gzip

import pytest

from tests.example_runs import import_example, run_example

corpus, interactions, tables = map(import_example, ("corpus", "interactions", "tables"))
EVENTS = [["7", "0104257", "5", "881250949"], ["8", "104257", "3", "881250950"]]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="file.csv"):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def read_log(path, **layout):
    return interactions.read_log(path, interactions.COLUMNS, None, tables.Layout(**layout))


def reviews(notes):
    """600 rows, with these notes by line number."""
    return "\n".join(["x,y,note", *(f"{line},a,{notes.get(line, 'fine')}" for line in range(2, 602))])


@pytest.mark.parametrize(
    "notes",
    [
        {102: '"Best ever'},
        {102: '"Best ever', 300: '"Worst'},
        {102: '"Best ever', 300: '"Good, cheap"'},
        {102: '"Best ever', 103: 'only 12"'},
        {102: '"Best, ever', 300: 'only 12"'},
        {102: '"Best ever', 500: "long " * 30_000},
        {601: '"Best ever'},
    ],
)
def test_a_stray_quote_is_reported_with_its_line(saved, notes):
    with pytest.raises(tables.TableError, match=f"line {min(notes)} opens a quote"):
        tables.read_table(saved(reviews(notes)), ["y"])


@pytest.mark.parametrize(
    "note", ['"Two\nlines"', '"Good, cheap,\n\nfast, small, ""new"""', '"Weird" Al', 'a 12" pan']
)
def test_other_quotes_lose_no_row(saved, note):
    table = tables.read_table(saved(reviews({102: note})), ["y"])
    assert table["x"].tolist() == list(map(str, range(2, 602)))


@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize("cell", ["9.78000E+12", "9,78E+12", "1e+15"])
def test_numbers_that_a_spreadsheet_rounded_are_refused(saved, column, cell):
    row = ";".join(cell if position == column else "1" for position in range(3))
    with pytest.raises(tables.TableError, match=f"line 3.*{interactions.COLUMNS[column]}.*spreadsheet"):
        read_log(saved(f"user;item;time\n1;1;1\n{row}\n"))


def test_ids_cut_to_15_digits_are_refused_and_whole_ones_stay_apart(saved):
    def log(ids):
        return saved("user,item,time\n" + "".join(f"u,{item},1700000000000000000\n" for item in ids))

    whole = [str(123456789012345000 + 999 * step) for step in range(9)]
    ids = [*whole, "1e+05", "12E345", "9.780306406157E+12", "01", "1", "1.1", "1.10"]
    assert read_log(log([*ids, "1.0"]))["item"].tolist() == [*ids, "1"]
    with pytest.raises(tables.TableError, match=r"line 2.*spreadsheet"):
        read_log(log(f"{item[:15]}000" for item in whole))


def test_classes_are_ids_too(saved):
    def classify(*labels):
        rows = [f"{x},{label}" for x, label in enumerate(labels * 8)]
        return run_example(
            "tabular", "--csv", saved("\n".join(["x,y", *rows])), "--label", "y", "--epochs", 1
        )

    assert "3 classes" in classify("1.1", "1.10", "2", "2.0")
    assert "Merged 1 classes" in classify("a", "A", "b")
    with pytest.raises(SystemExit, match="spreadsheet"):
        classify("9.78E+12", "9.79E+12")


@pytest.mark.parametrize("separator", ["\t", "::", ",", " ", " -> "])
def test_a_log_without_a_header_is_read_by_the_options_that_its_refusal_names(saved, separator):
    path = saved("".join(separator.join(event) + "\n" for event in EVENTS))
    named = {} if separator in tables.SEPARATORS else {"separator": separator}
    with pytest.raises(tables.TableError, match="--separator" if named else "4 columns.*--columns"):
        read_log(path)
    log = read_log(path, columns=["user", "item", "rating", "time"], **named)
    assert log.to_numpy().tolist() == [[user, item, int(time)] for user, item, _, time in EVENTS]


@pytest.mark.parametrize(
    ("columns", "message"), [("user,item,time", "no line has 3 cells"), ("user,item,a,b", "lacks 'time'")]
)
def test_columns_that_do_not_fit_are_refused(saved, columns, message):
    path = saved("".join("\t".join(event) + "\n" for event in EVENTS))
    with pytest.raises(SystemExit, match=message):
        run_example("recommender", path, "--columns", columns)


def test_saved_forms_of_a_text_read_alike(saved):
    text = "café b\n\nb, c"
    for content, name, encoding in [
        ("\ufeff" + text.replace("\n", "\r\n"), "a.txt", "utf-8"),
        (text.replace("é", "e\N{COMBINING ACUTE ACCENT}").replace("\n", "\r"), "a.txt", "utf-8"),
        (gzip.compress(text.encode("cp1252")), "a.txt.gz", "cp1252"),
    ]:
        assert corpus.read_documents(saved(content, name), encoding) == [text]


def test_rare_words_become_one():
    ids, vocabulary = corpus.encode(corpus.WORD_OR_MARK.findall("a b\nb, c"), min_count=2)
    assert [vocabulary[i] for i in ids] == ["<unknown>", "b", "b", "<unknown>", "<unknown>"]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("café".encode("utf-16"), "a.txt", "not utf-8 text.*--encoding"),
        ("cafe".encode("utf-16-le"), "a.txt", "not utf-8 text.*--encoding"),
        (gzip.compress(b"some text", mtime=0)[:-9], "a.gz", "cannot read"),
        (gzip.compress(b"some text", mtime=0)[:10] + b"\xff" * 20, "a.gz", "cannot read"),
        (b"some text", "a.zip", "cannot read"),
    ],
)
def test_a_text_that_cannot_be_read_names_the_cause(saved, content, name, message):
    with pytest.raises(SystemExit, match=message):
        corpus.read_documents(saved(content, name))
