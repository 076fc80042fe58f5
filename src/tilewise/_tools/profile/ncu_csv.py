"""Reads the tables of `ncu --csv`, also after a spreadsheet or an editor has saved them. Faults raise ValueError."""

import csv
import io
import re
import reprlib
from typing import NamedTuple

_SEPARATORS = ",;\t"
_NUMBER = re.compile(r"-?(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?([eE][-+]?\d+)?")
# Where fields are not parted by commas, either mark may be the decimal one.
_AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_SCALED_UNIT = re.compile(r"([um]?s|[um]?second|[kmgt]i?byte)(/.*)?", re.IGNORECASE)
_LARGEST = 1e20


class Row(NamedTuple):
    """`cells` and `units` are by column name, in lower case."""

    line: int
    cells: dict[str, str]
    units: dict[str, str]
    separator: str

    @property
    def id(self) -> int:
        number = self.number("id")
        if number is None or not number.is_integer():
            raise ValueError(f"line {self.line} has the ID {reprlib.repr(self.cells['id'])}")
        return int(number)

    def number(self, column: str) -> float | None:
        """None if the column is missing, or holds a word such as n/a."""
        cell = self.cells.get(column, "")
        if not re.search(r"\d", cell):
            return None
        where = f"line {self.line} has {reprlib.repr(cell)} for {column}"
        if _SCALED_UNIT.fullmatch(unit := self.units.get(column, "")):
            raise ValueError(f"{where}, in {unit} and not in base units")
        if self.separator != "," and _AMBIGUOUS.fullmatch(cell):
            raise ValueError(f"{where}, whose mark may part thousands or decimals")
        if not _NUMBER.fullmatch(cell) or abs(number := float(cell.replace(",", ""))) > _LARGEST:
            raise ValueError(f"{where}, which is not a number like 1234.5, up to {_LARGEST:g}")
        return number


def rows(page: str, needed: tuple[str, ...] = (), *, ragged: bool = False) -> list[Row]:
    """The rows that have an ID. Only on a `ragged` page may they end before the header does."""
    # The profiler's own messages become empty lines, so that the others keep their numbers.
    lines = ["\n" if line.startswith("==") else line for line in io.StringIO(page, newline=None)]
    start, separator, header = _header(lines)
    if missing := [column for column in needed if column not in header]:
        raise ValueError(f"it has no column {missing[0]!r}")
    ended = ragged or lines[-1].endswith(("\n", '"'))
    if not ended or sum(line.count('"') for line in lines[start:]) % 2:
        raise ValueError(f"line {len(lines)} has no end, so the file may be cut short")
    found: list[Row] = []
    units: dict[str, str] = {}
    table = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
    for fields in table:
        line, cells = start + 1 + table.line_num, dict(zip(header, map(str.strip, fields), strict=False))
        if not cells.get("id"):
            if any(cells.values()) and not found and not units:
                units = cells
            elif any(cells.values()):
                raise ValueError(f"line {line} has no ID")
        # A word on a line of its own is a message or a note.
        elif len(fields) > 1 or cells["id"].isdecimal():
            if not ragged and (len(fields) < len(header) or any(map(str.strip, fields[len(header) :]))):
                raise ValueError(f"line {line} has {len(fields)} fields for {len(header)} columns")
            found.append(Row(line, cells, units, separator))
    return found


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Its line, its separator and its names."""
    for number, line in enumerate(lines):
        for separator in _SEPARATORS if "kernel name" in line.lower() else "":
            fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [field.strip().lower() for field in fields]
            while names and not names[-1]:
                names.pop()
            if "id" in names and "kernel name" in names:
                return number, separator, names
    raise ValueError("it has no header with the columns ID and Kernel Name, in UTF-8")
