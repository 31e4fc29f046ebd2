"""Read numeric tables with any common delimiter, decimal separator and header."""

import csv
import re
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from siamfast_core.errors import InvalidInput

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,3})?")
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


class Table(NamedTuple):
    header: list[str]
    """The last non-numeric line before the rows, if there is one."""
    rows: list[list[Decimal]]
    """All of one length. Decimals, because a float would round a 64-bit id."""
    line_numbers: list[int]


def _split_cells(line: str) -> list[str]:
    delimiter = next((character for character in ";\t|," if character in line), " ")
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _read_lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text: save it as UTF-8") from None
    return text.splitlines()


def _reject_thousands_separators(
    path: Path, lines: list[str], rows_by_line: dict[int, list[str]]
) -> None:
    """Reject 1,519, or 1.519 among semicolons, unless another value shows a decimal separator."""
    for separator in (
        ",." if any(";" in lines[line_number - 1] for line_number in rows_by_line) else ","
    ):
        matching_cells = [
            (line_number, cell)
            for line_number, cells in rows_by_line.items()
            for cell in cells
            if separator in cell
        ]
        if matching_cells and all(_AMBIGUOUS_NUMBER.fullmatch(cell) for _, cell in matching_cells):
            line_number, cell = matching_cells[0]
            raise InvalidInput(
                f"{path}, line {line_number}: {cell!r} may have a thousands separator: "
                "save the file without those, as comma-separated values with decimal points"
            )


def read_table(path: Path, columns: str) -> Table:
    """Read a file whose rows start with `columns`, a comma-separated list of names."""
    min_column_count = columns.count(",") + 1
    header: list[str] = []
    rows: list[list[str]] = []
    line_numbers: list[int] = []
    lines = _read_lines(path)
    for line_number, line in enumerate(lines, 1):
        location = f"{path}, line {line_number}"
        try:
            cells = _split_cells(line.strip(" "))
        except csv.Error as error:
            raise InvalidInput(f"{location}: {error}") from None
        if not cells or (rows and (cells == header or cells[0].startswith("#"))):
            continue
        non_numeric_cells = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
        if not rows and 2 * len(non_numeric_cells) >= len(cells) and cells[0] in non_numeric_cells:
            header = cells
            continue
        if non_numeric_cells:
            raise InvalidInput(f"{location}: {non_numeric_cells[0][:40]!r} is not a number")
        if len(cells) < min_column_count:
            raise InvalidInput(f"{location}: expected {columns}, got {len(cells)} values")
        if rows and len(cells) != len(rows[0]):
            raise InvalidInput(
                f"{location}: {len(cells)} values, but line {line_numbers[0]} has {len(rows[0])}"
            )
        rows.append(cells)
        line_numbers.append(line_number)
    if not rows and header and len(header) < min_column_count:
        raise InvalidInput(f"{path} holds no rows of {columns}")
    _reject_thousands_separators(path, lines, dict(zip(line_numbers, rows, strict=True)))
    values = [[Decimal(cell.replace(",", ".")) for cell in cells] for cells in rows]
    return Table(header, values, line_numbers)
