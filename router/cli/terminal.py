"""Prints tables. Cells hold untrusted text, so control characters are escaped."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import click

from datastore.text import escape_unprintable


class TableRow(NamedTuple):
    cells: Sequence[object]
    color: str | None = None
    note: str = ""
    """Printed after the cells. It does not affect column widths."""


def print_table(headings: Sequence[str], rows: Iterable[TableRow]) -> None:
    """Print `rows` aligned as kubectl does: one line per row, regardless of terminal width."""
    lines = [
        ([escape_unprintable("-" if cell in (None, "") else str(cell)) for cell in row.cells], row)
        for row in (TableRow(headings), *rows)
    ]
    widths = [
        max(len(cells[column]) for cells, _ in lines if column < len(cells))
        for column in range(len(headings))
    ]
    for index, (cells, row) in enumerate(lines):
        padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=False)]
        text = "  ".join([*padded, escape_unprintable(row.note)]).rstrip()
        click.secho(text, fg=row.color, bold=index == 0 or None)
