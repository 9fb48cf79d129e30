"""Reads a CSV file as people and spreadsheets save it. A failure is a `TableError` that names the cause."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from pandas.io.common import get_handle

SEPARATORS = ",;\t|"
MISSING = {"", "?", "na", "n/a", "#n/a", "nan", "null"}
NO_NUMBER = {"-", ".", "none"}  # Missing in a numeric column, but fair names for a class.
GROUP_MARKS = " '\N{RIGHT SINGLE QUOTATION MARK}"


class TableError(ValueError):
    pass


def _key(name: str) -> str:
    """Column names match whatever their case and spacing."""
    return re.sub(r"[\W_]+", "", name).casefold() or name.strip()


def _read_text(path: Path, encoding: str) -> str:
    try:
        with get_handle(path, "r", encoding=encoding, compression="infer") as file:
            return file.handle.read()
    except UnicodeError as error:
        raise TableError(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as CSV in UTF-8, "
            "or name its encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from error
    except (OSError, EOFError, LookupError) as error:
        raise TableError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _find_header(lines: list[str], required: Sequence[str]) -> tuple[int, str]:
    """The position of the first line that names all required columns, and its separator."""
    wanted, widest = set(map(_key, required)), [""]
    for position, line in enumerate(lines[:100]):
        splits = {
            mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in SEPARATORS
        }
        mark = max(splits, key=lambda mark: (wanted <= set(map(_key, splits[mark])), len(splits[mark])))
        names = [name.strip() for name in splits[mark] if name.strip()]
        if len(names) > 1 and wanted <= set(map(_key, names)):
            return position, mark
        widest = max(widest, names, key=len)
    if len(widest) < 2:
        raise TableError("found no columns: separate them by commas, semicolons, tabs or bars")
    absent = ", ".join(repr(name) for name in required if _key(name) not in map(_key, widest))
    raise TableError(f"found no column {absent}; the header seems to be: {', '.join(widest)}")


def read_table(path: Path, required: Sequence[str], encoding: str = "utf-8-sig") -> pd.DataFrame:
    """The cells as stripped strings, or NaN where they are missing, indexed by line number.

    The header is the first line with the `required` columns, which come back spelled as given. Lines above
    it, empty rows and columns without a name are left out. The file may be compressed.
    """
    lines = io.StringIO(_read_text(path, encoding), newline=None).readlines()
    if not any(map(str.strip, lines)):
        raise TableError(f"{path} is empty")
    rows, first, read = {}, 0, 0
    try:
        first, separator = _find_header(lines, required)
        reader = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True)
        for cells in reader:
            rows[first + read + 1], read = list(map(str.strip, cells)), reader.line_num
    except csv.Error as error:
        raise TableError(f"line {first + read + 1} of {path} is not valid CSV: {error}") from error

    header = rows.pop(first + 1)
    width = max(position for position, name in enumerate(header) if name) + 1
    rows = {line: cells for line, cells in rows.items() if any(cells) and cells != header}
    if not rows:
        raise TableError(f"{path} has a header but no rows")
    for line, cells in rows.items():
        if any(cells[len(header) :]):
            raise TableError(f"line {line} has {len(cells)} cells, but the header has {len(header)}")
        if any(separator in cell and "\n" in cell for cell in cells[-1:]) and len(cells) < width:
            raise TableError(f"line {line} opens a quote that is not closed")
        cells[:] = cells[:width] + [""] * (width - len(cells))

    spelling = {_key(name): name for name in required}
    names = [spelling.get(_key(name), name) for name in header[:width]]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise TableError(f"the header has {count} columns named {name!r}")
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=names, dtype=object)
    table = table.drop(columns="", errors="ignore")
    table.attrs["separator"] = separator
    return table.mask(table.apply(lambda column: column.str.lower().isin(MISSING)))


def _parse(cells: pd.Series, point: str) -> pd.Series:
    """Numbers with this decimal mark, whose thousands may be set off by the other mark. NaN for the rest."""
    group = re.escape("," if point == "." else ".")
    marks = f"[{group}{GROUP_MARKS}]"
    is_grouped = cells.str.fullmatch(rf"[+-]?[1-9]\d{{0,2}}(?:{marks}\d{{3}})+(?:{re.escape(point)}\d*)?")
    plain = cells.mask(is_grouped, cells.str.replace(marks, "", regex=True))
    plain = plain.mask(plain.str.contains(group)).str.replace(point, ".")
    return pd.to_numeric(plain, errors="coerce")


def as_numbers(column: pd.Series, decimal: str | None = None) -> pd.Series | None:
    """The column's numbers, or None if it is mostly text. `decimal` is "." or ",", or else inferred."""
    column = column.mask(column.str.lower().isin(NO_NUMBER))
    distinct = column.dropna().drop_duplicates()
    cells = distinct.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-").str.strip("$€£% ")
    readings = {point: _parse(cells, point) for point in decimal or ".,"}
    best = max(readings.values(), key=pd.Series.count)
    numbers = column.map(dict(zip(distinct, best)))
    if 2 * numbers.count() <= column.count():
        return None
    for line, cell in distinct[best.isna()].head(1).items():
        raise TableError(
            f"line {line}: {cell!r} in column {column.name!r} is not a number. Correct or clear it."
        )
    for other in readings.values():
        # Between commas, 1.234 has a decimal point. Anywhere else, such a cell can be read in two ways.
        is_usual = column.attrs.get("separator") != ";" and not cells.str.contains(",").any()
        if other.count() == best.count() and not is_usual:
            for line, cell in distinct[other != best].head(1).items():
                raise TableError(
                    f"line {line}: {cell!r} in column {column.name!r} can be read in two ways. "
                    "Pass --decimal . or --decimal ,"
                )
    return numbers
