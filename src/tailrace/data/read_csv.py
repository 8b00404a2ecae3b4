"""Read a table whose cells are separated by commas, semicolons or tabs."""

import csv
import json
import re
from collections.abc import Iterator

from tailrace.data.rows import Row, TextRows

_DECIMAL_COMMA = re.compile(r"\s*[-+−]?[\d.]+,\d+([eE][-+]?\d+|\s?%)?\s*")  # noqa: RUF001 (a true minus sign)
_THOUSANDS = re.compile(r"\s*-?[1-9]\d{0,2},\d{3}\s*")


def read_csv(source: Iterator[str], usual_separator: str, answer_key: str) -> TextRows:
    """The header decides the separator. `usual_separator` is that of the suffix, and breaks a tie."""
    lines = list(source)
    declared = re.fullmatch(r"sep=(.)\n", lines[0]) if lines else None  # Excel's way to name the separator
    if declared:
        lines[0] = "\n"
    first = next((line.lstrip() for line in lines if line.strip()), "")
    separator = declared[1] if declared else max(usual_separator + ",;\t", key=first.count)
    # All at once, so that the reader lets go of its buffer: four bytes for each character of the longest cell.
    records = iter(list(_records(lines, separator, padded=f"{separator} " in first)))
    del lines
    _, header = next(records, (0, []))
    header = [name.strip() for name in header]
    columns = [name for name in header if name]  # an unnamed column is an index or a trailing separator
    if repeated := [name for name in columns if columns.count(name) > 1]:
        raise ValueError(f"the header names the column {repeated[0]!r} more than once")

    numbered: dict[int, Row | None] = {}
    for line, cells in records:
        try:
            if _repeats(header, cells):
                numbered[line] = None  # It keeps its number, since checkpoints know rows by their numbers.
            else:
                numbered[line] = _row(header, cells, separator, answer_key)
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None

    for name in columns:
        filled = [row for row in numbered.values() if row and name in row]
        if all(_is_number(row[name]) for row in filled):
            for row in filled:
                row[name] = json.loads(row[name])
    rows = TextRows("line", numbered)
    rows.columns = columns  # including those that are empty in every row
    return rows


def _records(lines: list[str], separator: str, *, padded: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the records that are not blank, each with the line on which it starts."""
    csv.field_size_limit(2**31 - 1)  # the default is shorter than a long prompt
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)
    line = 1
    try:
        for cells in reader:
            if separator == "\t" and _could_be_rows(lines[line - 1 : reader.line_num], len(cells)):
                raise ValueError(
                    f"line {line}: a quote opens here and closes on line {reader.line_num}, but each of these lines "
                    "is also a whole row. If they are rows, put each cell that has a quote in quotes, and double its "
                    "own. If they are one row, save the file as CSV or JSONL"
                )
            if any(cell and not cell.isspace() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: unbalanced quotes ({error}); double a quote inside a cell") from error


def _could_be_rows(lines: list[str], width: int) -> bool:
    """Say whether the lines of one record are as likely rows of a TSV that quotes nothing, as many do."""
    if len(lines) == 1 or width == 1 or lines[-1].startswith("\t"):  # the last is code that is indented with tabs
        return False
    return all(line.count("\t") == width - 1 for line in lines if line.strip())


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Say whether a record is the header of another file, which was joined to this one."""
    if sum(len(cell.strip()) for cell in cells) != sum(map(len, header)):  # which settles nearly all, and quickly
        return False
    found = {place: cell.strip().casefold() for place, cell in enumerate(cells) if cell.strip()}
    names = {place: name.casefold() for place, name in enumerate(header) if name}
    if found != names and sorted(found.values()) == sorted(names.values()):
        raise ValueError("the header is repeated with its columns in another order; list the joined files separately")
    return found == names


def _row(header: list[str], cells: list[str], separator: str, answer_key: str) -> Row:
    if len(cells) < len(header) or any(cells[len(header) :]):
        raise ValueError(
            f"{len(cells)} cells, but the header {header!r:.200} has {len(header)}; the header must "
            "come first, and a cell that holds a separator or a line break must be in double quotes"
        )
    row = {name: cell for name, cell in zip(header, cells, strict=False) if name and cell}
    # A spreadsheet that writes 2.5 as 2,5 separates with semicolons or tabs. Others use tabs too, and write 1,000.
    for name, cell in row.items():
        is_answer = name.casefold() == answer_key.casefold()
        suspect = separator == ";" or (separator == "\t" and is_answer and not _THOUSANDS.fullmatch(cell))
        if suspect and _DECIMAL_COMMA.fullmatch(cell):
            raise ValueError(
                f"{cell!r:.60} may have a decimal comma; "
                "write numbers with a decimal point, or separate the columns with commas"
            )
    return row


def _is_number(cell: str) -> bool:
    """Say whether reading the cell as a number loses nothing: true of 18 and 2.5, false of 007 and 1.10."""
    return bool(re.fullmatch(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?", cell)) and str(json.loads(cell)) == cell
