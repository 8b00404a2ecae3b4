"""The rows of a file, whatever its format."""

from typing import Any, Protocol

Row = dict[str, Any]


class Rows(Protocol):
    columns: list[str]

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row | None:
        """Return None for a header that is repeated among the rows. Raise ValueError for a row that is broken."""

    def place(self, index: int) -> str:
        """Say where a person finds the row in the file."""

    def distinct(self, column: str) -> list[Any]:
        """Return each value of a column at least once, with None for rows that lack it."""


class TextRows:
    """These rows are already parsed, and keyed by the number of their line or of their place in a JSON list."""

    def __init__(self, unit: str, numbered: dict[int, Row | None]) -> None:
        self._unit = unit
        self._numbers = list(numbered)
        self._rows = list(numbered.values())
        self.columns = list(dict.fromkeys(column for row in self._rows for column in row or ()))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row | None:
        return self._rows[index]

    def place(self, index: int) -> str:
        return f"{self._unit} {self._numbers[index]}"

    def distinct(self, column: str) -> list[Any]:
        return [row.get(column) for row in self._rows if row is not None]
