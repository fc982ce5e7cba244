"""The tables that an export reads, and the warnings about those that are incomplete, unreadable or missing."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from facetrail.core.errors import FacetrailError, UsageError
from facetrail.tables.readers import DerivedOutputError, TableReader
from facetrail.tools.export.run_directory import list_run_contents


class SourceTables:
    """The one table at `path`, or all tables below it if it is a directory. `on_warning` gets each warning."""

    def __init__(self, path: Path, on_warning: Callable[[str], None]) -> None:
        """List the tables, and report unreadable paths and missing results.

        Raises UsageError if `path` is a directory that has no tables and causes no warning.
        """
        self.path = path
        self.is_directory = path.is_dir()
        self.table_paths = [path]
        self.has_warnings = False
        self._on_warning = on_warning
        if self.is_directory:
            run_contents = list_run_contents(path)
            self.table_paths = run_contents.tables
            for unreadable_path, reason in run_contents.unreadable_paths:
                self.report_warning(f"{unreadable_path}: {reason}")
            for video_name, reason in run_contents.missing_inputs:
                self.report_warning(f"{path}: the run has no result for {video_name} ({reason})")
        if not self.table_paths and not self.has_warnings:
            raise UsageError(f"{path}: no tables in this directory")

    def map_tables[Result](self, process_table: Callable[[TableReader], Result]) -> list[Result]:
        """Return the result of `process_table` for each table. Errors are handled as in `flat_map_tables`."""
        return list(self.flat_map_tables(lambda table: [process_table(table)]))

    def flat_map_tables[Result](self, process_table: Callable[[TableReader], Iterable[Result]]) -> Iterator[Result]:
        """Open each table, and yield the items that `process_table` gives for it. An incomplete table is reported.

        For a single table, a FacetrailError propagates. In a directory, it is reported as a warning and the next table
        is processed, and summaries and labels are skipped without a warning.
        """
        for path in self.table_paths:
            try:
                table = TableReader(path)
                yield from process_table(table)
                if table.damage_warning:
                    self.report_warning(table.damage_warning)
            except FacetrailError as error:
                if not self.is_directory:
                    raise
                if not isinstance(error, DerivedOutputError):
                    self.report_warning(str(error))

    def report_warning(self, message: str) -> None:
        """Pass `message` to `on_warning`, and record that the export is incomplete."""
        self.has_warnings = True
        self._on_warning(message)
