"""A run's output directory: what it contains, what it lacks, and which files may be written into it."""

import os
from pathlib import Path
from typing import NamedTuple

from facetrail.core.errors import UsageError
from facetrail.core.filenames import build_table_path, decode_filename
from facetrail.core.output import STDIO_PATH
from facetrail.runner.outcome_log import OutcomeLog
from facetrail.tables import Format
from facetrail.tables.discovery import find_tables, is_hidden, iter_visible_files


class RunContents(NamedTuple):
    """The tables in an output directory, and the results that are missing from it."""

    tables: list[Path]
    logged_table_names: set[str]  # the names, below the directory, of the tables in the outcome log
    missing_inputs: list[tuple[str, str]]  # each input that failed or lost its table, and the reason
    unreadable_paths: list[tuple[Path, str]]  # each directory or outcome log that can't be read, and the reason


def list_run_contents(directory: Path) -> RunContents:
    """Return the tables below `directory`, and the missing results according to its outcome log.

    An OSError is not raised, but listed in `unreadable_paths`.
    """
    errors: list[OSError] = []
    table_paths = find_tables(directory, errors.append)
    outcome_log = OutcomeLog(directory)
    logged_tables: set[str] = set()
    missing_inputs = []
    try:
        logged_tables = set(outcome_log.load_rows())
        # A table in a directory that can't be listed is not missing.
        unlisted_directories = {Path(error.filename) for error in errors}
        logged_paths = (directory / table_name for table_name in logged_tables)
        unlisted_tables = [path for path in logged_paths if not unlisted_directories.isdisjoint(path.parents)]
        missing_inputs = outcome_log.find_missing_inputs([*table_paths, *unlisted_tables])
    except OSError as error:
        errors.append(error)
    unreadable_paths = [(Path(error.filename or outcome_log.path), error.strerror or str(error)) for error in errors]
    return RunContents(table_paths, logged_tables, missing_inputs, unreadable_paths)


class _Dataset(NamedTuple):
    """The tables below one directory, which other programs read together."""

    extensions: set[str]
    table_directories: set[Path]
    has_only_tables: bool  # whether every visible file has the extension of a table


class DatasetGuard:
    """Prevents an export from writing a file that pandas, Polars or DuckDB would read as one of a run's tables.

    A data set is a directory that `run` was given as its output, or `source_directory`, with its `table_paths`.
    """

    def __init__(self, source_directory: Path | None = None, table_paths: list[Path] | None = None) -> None:
        self._source_directory = None
        self._datasets: dict[Path, _Dataset | None] = {}
        if source_directory and table_paths:
            directory = Path(os.path.realpath(source_directory))
            self._source_directory = directory
            self._datasets[directory] = _describe_dataset(
                directory, [directory / path.relative_to(source_directory) for path in table_paths]
            )

    def choose_safe_name(self, path: Path) -> Path:
        """Return the generated `path`, with a _ before its name if it would be read as a data set's table.

        Raises UsageError if the prefixed path would be read as a table too.
        """
        if self._find_conflicting_dataset(path):
            hidden_path = path.with_name(f"_{path.name}")
            if not self._find_conflicting_dataset(hidden_path):
                return hidden_path
        self.check_output(path)
        return path

    def check_output(self, path: Path) -> None:
        """Raise UsageError if a file at `path` would be read as a table of a data set."""
        dataset_directory = self._find_conflicting_dataset(path)
        if dataset_directory is None:
            return
        hint = "give an -o outside that directory"
        if not self._find_conflicting_dataset(path.with_name(f"_{path.name}")):
            hint += ", or one whose name starts with _"
        raise UsageError(
            f"{path}: would be read as one of the run's tables in {decode_filename(dataset_directory)}; {hint}"
        )

    def _find_conflicting_dataset(self, path: Path) -> Path | None:
        """Return the directory of the data set whose readers would read a file at `path`, or None."""
        if path == STDIO_PATH:
            return None
        path = Path(os.path.realpath(path.parent), path.name)
        for directory in path.parents:
            if directory not in self._datasets:
                self._datasets[directory] = _describe_dataset(directory, _list_logged_tables(directory))
            dataset = self._datasets[directory]
            if dataset is None:
                continue
            is_visible = not any(map(is_hidden, path.relative_to(directory).parts))
            # pandas reads every visible file. It fails already where there are other files, such as the videos.
            if is_visible and dataset.has_only_tables:
                return directory
            # A pattern such as **/*.parquet matches hidden names too. A directory with other files may be a home or
            # a project, whose subdirectories are no part of the run.
            is_part_of_run = (
                dataset.has_only_tables
                or directory == self._source_directory
                or path.parent in dataset.table_directories
            )
            extension = path.suffix.lower()
            if (
                is_part_of_run
                and extension in dataset.extensions
                and (is_visible or extension == Format.PARQUET.extension)
            ):
                return directory
        return None


def _list_logged_tables(directory: Path) -> list[Path]:
    """Return the existing tables in the outcome log of `directory` whose path is derived from their video's name.

    A table with an explicit path, `-o NAME.parquet`, is excluded. The list is empty if the log is unreadable.
    """
    try:
        rows_by_table = OutcomeLog(directory).load_rows()
    except OSError:  # a distant ancestor may belong to another user
        return []
    return [
        directory / table_name
        for table_name, log_rows in rows_by_table.items()
        if any(
            Path(table_name) == build_table_path(Path(str(row.get("video"))), Path(table_name).suffix)
            for row in log_rows
        )
        and os.path.exists(directory / table_name)
    ]


def _describe_dataset(directory: Path, table_paths: list[Path]) -> _Dataset | None:
    """Return the data set that `table_paths` form below `directory`, or None if there are no tables."""
    if not table_paths:
        return None
    extensions = {path.suffix for path in table_paths}
    has_only_tables = all(path.suffix in extensions for path in iter_visible_files(directory))
    return _Dataset(extensions, {path.parent for path in table_paths}, has_only_tables)
