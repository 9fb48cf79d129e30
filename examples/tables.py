"""Reads a CSV or text file as people and spreadsheets save it. A failure is a `TableError` that names the cause."""

import argparse
import csv
import dataclasses
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
from pandas.io.common import get_handle

SEPARATORS = (",", ";", "\t", "|", "::")
MISSING = {"", "?", "na", "n/a", "#n/a", "nan", "null"}
NO_NUMBER = {"-", ".", "none"}  # Missing in a numeric column, but fair names for a class.
GROUP_MARKS = " '\N{RIGHT SINGLE QUOTATION MARK}"


class TableError(ValueError):
    pass


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a file cannot always tell about itself."""

    encoding: str = "utf-8"
    separator: str | None = None
    columns: Sequence[str] = ()  # for a file without a header

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--encoding", default="utf-8", help="of the file (default: UTF-8)")
        parser.add_argument("--separator", help="between cells, unless it is a tab or one of , ; | ::")
        parser.add_argument("--columns", help="for a file without a header, its columns' names: a,b,c")

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> "Layout":
        separator = options.separator and options.separator.replace(r"\t", "\t")
        columns = [name.strip() for name in options.columns.split(",")] if options.columns else ()
        return cls(options.encoding, separator, columns)


def _key(name: str) -> str:
    """Column names match whatever their case and spacing."""
    return re.sub(r"[\W_]+", "", name).casefold() or name.strip()


def read_text(path: Path, encoding: str) -> str:
    """The text, with one spelling of line ends and accents. The file may be compressed."""
    not_text = (
        f"{path} is not {encoding} text. Save it as CSV or plain text in UTF-8, "
        "or name its encoding, as in --encoding cp1252 or --encoding utf-16."
    )
    try:
        with get_handle(path, "r", encoding=encoding, compression="infer") as file:
            text = file.handle.read()
    except UnicodeError as error:
        raise TableError(not_text) from error
    except (
        OSError,
        EOFError,
        LookupError,
        ValueError,
        zlib.error,
        lzma.LZMAError,
        zipfile.BadZipFile,
    ) as error:
        raise TableError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if text.count("\0") > len(text) / 10:  # UTF-16 without its mark is valid UTF-8.
        raise TableError(not_text)
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", re.sub("[\0\ufeff]", "", text)))


def _split(line: str, separator: str) -> list[str]:
    """One line's cells. A separator of several characters is chosen so that no cell needs quotes."""
    if len(separator) > 1:
        return [cell.strip() for cell in line.split(separator)]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _find_header(lines: list[str], required: Sequence[str], marks: Sequence[str]) -> tuple[int, str]:
    """The position of the first line that names all required columns, and its separator."""
    wanted, widest = set(map(_key, required)), [""]
    for position, line in enumerate(lines[:100]):
        splits = {mark: _split(line, mark) for mark in marks}
        mark = max(splits, key=lambda mark: (wanted <= set(map(_key, splits[mark])), len(splits[mark])))
        names = list(filter(None, splits[mark]))
        if len(names) > 1 and wanted <= set(map(_key, names)):
            return position, mark
        widest = max(widest, names, key=len)
    if len(widest) < 2:
        raise TableError("found no columns: name what is between the cells, as in --separator ' '")
    absent = ", ".join(repr(name) for name in required if _key(name) not in map(_key, widest))
    raise TableError(
        f"found no column {absent}; the header seems to be: {', '.join(widest)}. "
        f"If the file has no header, name its {len(widest)} columns in order, as in --columns {','.join(required)},..."
    )


def _find_separator(lines: list[str], width: int, marks: Sequence[str]) -> str:
    """The separator that gives most lines `width` cells."""
    fits = {mark: sum(len(_split(line, mark)) == width for line in lines[:100]) for mark in marks}
    if not any(fits.values()):
        raise TableError(
            f"--columns has {width} names, but no line has {width} cells. Check it, or pass --separator."
        )
    return max(marks, key=fits.__getitem__)


def _has_stray_quote(lines: list[str], cells: list[str], separator: str) -> bool:
    """Whether a row that spans these lines does so by mistake, and has swallowed the rows after it."""
    try:
        next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True

    # A second stray quote, as in 5'3", closes the first. Then the lines between still look like rows.
    def outline(line: str) -> list[bool]:
        return [cell[:1].isdigit() for cell in _split(line.replace('"', ""), separator)[: len(cells)]]

    first, *others = map(outline, lines)
    return len(first) == len(cells) and first in others


def _read_rows(lines: list[str], first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row from `lines[first]` on."""
    if len(separator) > 1:
        yield from enumerate((_split(line, separator) for line in lines[first:]), first + 1)
        return
    reader, start = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True), first
    for cells in reader:
        end = first + reader.line_num
        if end - start > 1 and _has_stray_quote(lines[start:end], cells, separator):
            raise TableError(f"line {start + 1} opens a quote that is not closed. Close it, or remove it.")
        yield start + 1, list(map(str.strip, cells))
        start = end


def read_table(path: Path, required: Sequence[str], layout: Layout | None = None) -> pd.DataFrame:
    """The cells as stripped strings, or NaN where they are missing, indexed by line number.

    The header is the first line with the `required` columns, which come back spelled as given. Lines above
    it, empty rows and columns without a name are left out.
    """
    layout = layout or Layout()
    text = read_text(path, layout.encoding)
    if not text.strip():
        raise TableError(f"{path} is empty")
    csv.field_size_limit(2**31 - 1)  # An open quote is then reported as such, however much text follows.
    lines = [f"{line}\n" for line in f"{text}\n".split("\n")]
    marks = [layout.separator] if layout.separator else SEPARATORS
    if layout.columns:
        if absent := [name for name in required if _key(name) not in map(_key, layout.columns)]:
            raise TableError(f"--columns lacks {', '.join(map(repr, absent))}")
        separator = _find_separator(lines, len(layout.columns), marks)
        rows, header = dict(_read_rows(lines, 0, separator)), list(layout.columns)
    else:
        first, separator = _find_header(lines, required, marks)
        rows = dict(_read_rows(lines, first, separator))
        header = rows.pop(first + 1)

    width = max(position for position, name in enumerate(header) if name) + 1
    rows = {line: cells for line, cells in rows.items() if any(cells) and cells != header}
    if not rows:
        raise TableError(f"{path} has a header but no rows")
    for line, cells in rows.items():
        if any(cells[len(header) :]):
            raise TableError(f"line {line} has {len(cells)} cells, but the header has {len(header)}")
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


def refuse_rounded(column: pd.Series, *, is_time: bool = False) -> None:
    """A spreadsheet shortens numbers of 12 digits or more to 9.78E+12, and keeps 15 digits at most.

    Times may well be whole seconds in a finer unit, so there a run of zeros proves nothing.
    """
    cells = column.dropna().drop_duplicates()
    parts = cells.str.extract(r"^\d[.,]?(\d*)[eE]\+(\d\d)$").dropna()
    rounded = cells[parts.index][parts[1].astype(int) > parts[0].str.len().clip(lower=10)]
    long = cells[cells.str.fullmatch(r"[1-9]\d{15,}")]
    if not is_time and len(long) >= 5 and long.str.fullmatch(r"\d{15}0+").all():
        rounded = long
    for line, cell in rounded.head(1).items():
        raise TableError(
            f"line {line}: {cell!r} in column {column.name!r} has lost its last digits, as when a spreadsheet "
            "saves a long number, so different values have become equal. Export the column again, as text."
        )


def as_ids(column: pd.Series) -> pd.Series:
    """Cells that name things. 1 and 1.0 are one id, but 01, 1.1 and 1.10 are three others."""
    refuse_rounded(column)
    return column.str.replace(r"^(-?\d+)[.,]0{1,2}$", r"\1", regex=True)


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
