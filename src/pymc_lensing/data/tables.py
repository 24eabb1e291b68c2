"""Small tables as people type them, or save them from a spreadsheet. pandas splits the cells."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from astropy.coordinates import SkyCoord
from astropy.table import Table as AstropyTable

from pymc_lensing.data.files import escape_file_name, report_read_errors
from pymc_lensing.data.table_cells import (
    Column,
    Row,
    Table,
    assign_columns,
    find_decimal_marks,
    parse_heading,
    select_cells,
)

MAX_BYTES = 50_000_000
MAX_COLUMNS = 2000
_MAX_TITLE_LINES = 300
_MAX_SURPLUS_CELLS = 20  # a row with more stops the table, and not only itself
_WHITESPACE = r"\s+"
_SEPARATORS = (",", ";", "\t", "|", _WHITESPACE)
_ASTROPY_SUFFIXES = (".ecsv", ".fits", ".vot", ".xml")

_BRACKETED = re.compile(r"\s*([(\[][^()\[\]]*[)\]])")
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")


def _split_cells(text: str, separator: str, width: int | None = None) -> list[list[str]]:
    """Return a list of cells for each record, blank ones included."""
    names = range(width) if width else None
    frame = pd.read_csv(
        io.StringIO(text), sep=separator, header=None, names=names, index_col=False, dtype=str,
        na_filter=False, skip_blank_lines=False, skipinitialspace=True,
    )  # fmt: skip
    return [[cell.strip(" \t\xa0") for cell in record] for record in frame.to_numpy().tolist()]


def _parse_header(
    line: str, columns: Mapping[str, Column], required: Sequence[Sequence[str]]
) -> tuple[str, list[str]] | None:
    """Return the separator and cells of a line, if it names the required columns."""
    for separator in _SEPARATORS:
        text = line.lstrip("# ")
        if not re.search(separator.replace("|", r"\|"), text) or len(text) > 50 * MAX_COLUMNS:
            continue
        if separator == _WHITESPACE:  # a unit stays with its name
            text = _BRACKETED.sub(lambda unit: unit[1].replace(" ", "\xa0"), text.strip())
        try:
            [headings] = _split_cells(text, separator)
        except ValueError:  # a title need not be valid CSV
            continue
        headings = [heading.replace("\xa0", " ") for heading in headings]
        keys = {parse_heading(heading, columns)[0] for heading in headings[:MAX_COLUMNS]}
        if any(keys.issuperset(names) for names in required):
            return separator, headings
    return None


def _find_header(
    lines: list[str], columns: Mapping[str, Column], required: Sequence[Sequence[str]]
) -> tuple[int, str, list[str]]:
    """Return the index, separator and cells of the first line that names the required columns.

    A commented line is the header only if no uncommented header precedes the first row.
    """
    commented: tuple[int, str, list[str]] | None = None
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        header = _parse_header(line, columns, required)
        if line.lstrip().startswith("#"):
            commented = commented or (header and (index, *header))
        elif header:
            return index, *header
        elif commented and re.search(commented[1].replace("|", r"\|"), line.strip()):
            break
    if commented:
        return commented
    choices = ", or ".join(" and ".join(names) for names in required)
    raise ValueError(f"it has no header that names the columns {choices}")


def _strip_comment(line: str, separator: str, column_count: int) -> str:
    """Remove a line that starts with #, or a comment that follows a whole row."""
    if line.lstrip().startswith("#") and not _SPREADSHEET_ERROR.match(line.lstrip()):
        return ""
    row = re.split(r"\s#(?:\s|$)", line, maxsplit=1)[0]
    cell_count = len(row.split(None if separator == _WHITESPACE else separator))
    line = row if cell_count >= column_count and row.count('"') % 2 == 0 else line
    return line.strip() if separator == _WHITESPACE else line


def _find_row_error(cells: list[str], separator: str, column_count: int) -> str:
    if any(cells[column_count:]):
        return "it has more cells than the header has columns"
    if separator == _WHITESPACE and not cells[column_count - 1]:
        return "a cell is empty, and spaces cannot show which: write - in it, or separate by commas"
    return ""


def _read_text_table(table: Table, text: str, required: Sequence[Sequence[str]]) -> None:
    lines = text.split("\n")
    header_index, separator, headings = _find_header(lines, table.columns, required)
    keys, column_count = assign_columns(table, headings), len(headings)
    body = [_strip_comment(line, separator, column_count) for line in lines[header_index + 1 :]]
    first_line_number = header_index + 2
    if comments := [
        str(first_line_number + index)
        for index, (kept, line) in enumerate(zip(body, lines[header_index + 1 :], strict=True))
        if not kept and line.strip()
    ]:
        table.notes.append(f"These lines of {table.label} are comments: {', '.join(comments)}.")
    try:
        # Blank lines replace the title and the header, so that pandas counts the file's own lines.
        padded = "\n".join([""] * (header_index + 1) + body)
        records = _split_cells(padded, separator, column_count + _MAX_SURPLUS_CELLS)
    except pd.errors.ParserError as error:
        if match := re.search(r"inside string starting at row (\d+)", str(error)):
            raise ValueError(f"line {int(match[1]) + 1}: a quote is never closed") from None
        raise
    line_number = 0
    for cells in records:
        line_number += 1
        location = f"line {line_number}"
        for cell in cells:
            line_number += cell.count("\n")
            separators = re.findall(separator.replace("|", r"\|"), cell) if "\n" in cell else []
            if len(separators) >= column_count - 1:
                raise ValueError(f"{location}: a quote is not closed until line {line_number}")
        is_rule = not "".join(cells).strip("-=:+ ")
        if not is_rule and cells[:column_count] != headings:
            error_text = _find_row_error(cells, separator, column_count)
            certain_keys = [key if key == "name" else None for key in keys] if error_text else keys
            table.rows.append(Row(location, select_cells(certain_keys, cells), error_text))
    table.decimal_marks = find_decimal_marks(table.rows)


def _read_frame(table: Table, source: Any, required: Sequence[Sequence[str]]) -> None:
    """Read an astropy table, a DataFrame, a dict of columns, a SkyCoord, or a list of rows."""
    if isinstance(source, list | tuple) and source and isinstance(source[0], SkyCoord):
        source = SkyCoord(source)
    if isinstance(source, SkyCoord):
        source = {"SkyCoord": source.reshape(-1)}
    if isinstance(source, AstropyTable):
        source = {name: source[name] for name in source.colnames}
    if not isinstance(source, Mapping | pd.DataFrame):
        source = pd.DataFrame(
            [dict(row if isinstance(row, Mapping) else enumerate(row)) for row in source],
            dtype=object,
        )
    if isinstance(source, pd.DataFrame):
        source = source.rename(columns=dict(enumerate(table.columns)))
    headings, columns = [], []
    for name in source:
        if isinstance(column := source[name], SkyCoord):
            headings += [f"ra (deg) [{name}]", f"dec (deg) [{name}]"]
            columns += [column.icrs.ra.deg, column.icrs.dec.deg]
        else:
            unit = getattr(column, "unit", None)
            headings.append(f"{name} ({unit})" if unit else str(name))
            columns.append(column)
    keys = assign_columns(table, headings)
    if not any(set(keys).issuperset(names) for names in required):
        raise ValueError(f"it needs the columns {', or '.join(map(' and '.join, required))}")
    frame = pd.DataFrame(
        {
            i: pd.Series(list(c), dtype=object) if pd.api.types.is_list_like(c) else c
            for i, c in enumerate(columns)
        }
    )
    for number, values in enumerate(frame.to_numpy().tolist(), 1):
        cells = ["" if value is None or value is pd.NA else str(value).strip() for value in values]
        table.rows.append(Row(f"row {number}", select_cells(keys, cells)))


def read_table(
    source: Any, name: str, columns: Mapping[str, Column], required: Sequence[Sequence[str]]
) -> Table:
    """Read the `columns` of a file or of a table in memory, for the argument `name`.

    required: sets of columns, of which one must be present. In text, the first line that names
        one is the header, and it decides the separator.
    """
    table = Table(name, columns)
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        table.label = escape_file_name(path)
        if not path.is_file():
            raise FileNotFoundError(f"{name}: there is no file {path}")
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"{path} is past the limit of {MAX_BYTES // 10**6} MB for a table")
        if path.suffix.lower() in _ASTROPY_SUFFIXES:
            with report_read_errors(table.label):
                source = AstropyTable.read(path)
    try:
        if isinstance(source, str | os.PathLike):
            _read_text_table(table, path.read_text(encoding="utf-8-sig"), required)
        else:
            _read_frame(table, source, required)
    except UnicodeDecodeError:
        raise ValueError(f"{table.label} is not UTF-8 text: save it as CSV in UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{table.label}: {error}") from None
    return table
