"""Print result rows as Markdown tables, and save them as JSON."""

import json
import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from tabulate import tabulate

from siamfast_core.outputs import atomic_write

type Row = dict[str, object]


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if abs(value) < 10 else f"{value:.1f}"
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_format_cell(item)}" for name, item in value.items())
    return "-" if value is None else str(value)


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Format one column per key, omitting keys whose value is None in every row."""
    keys = dict.fromkeys(key for row in rows for key in row)
    column_names = [key for key in keys if any(row.get(key) is not None for row in rows)]
    cells = [[_format_cell(row.get(name)) for name in column_names] for row in rows]
    return tabulate(cells, column_names, "github", disable_numparse=True)


def count_usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Report:
    """Named tables of rows, and metadata about the environment that produced them."""

    def __init__(self) -> None:
        self.metadata: Row = {
            "siamfast": version("siamfast"),
            "platform": platform.platform(),
            "cores": count_usable_cores(),
        }
        self.tables: dict[str, list[Row]] = {}

    def add_rows(self, rows: Sequence[Row], table: str = "rows") -> None:
        """Append `rows` to `table`, and print them immediately."""
        print(format_table(rows), end="\n\n", flush=True)
        self.tables.setdefault(table, []).extend(rows)


@contextmanager
def open_report(path: Path | None) -> Iterator[Report]:
    """Yield a report, and save it to `path` on exit. An unwritable path is rejected on entry."""
    report = Report()
    if path is None:
        yield report
        return
    with atomic_write(path) as temporary_path:
        yield report
        text = json.dumps({"about": report.metadata, **report.tables}, indent=2)
        temporary_path.write_text(text + "\n", encoding="utf-8")
