"""The log of every input's latest outcome. It is JSON Lines, because CSV would have to escape formula-like names."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from facetrail.core.atomic import write_atomic
from facetrail.core.filenames import decode_filename
from facetrail.runner.jobs import Job
from facetrail.runner.locks import make_lock
from facetrail.runner.narrowing import RefusedRerun
from facetrail.tables.manifest import STATE_DIRECTORY, JobResult

# Limits how often the log is rewritten during a run.
MIN_SAVE_INTERVAL_S = 10
# Limits the fraction of a run's time that rewriting the log takes, however long the log gets.
MAX_SAVE_TIME_FRACTION = 0.02

type LogRow = dict[str, Any]


class OutcomeLog:
    """The file outcomes.ndjson of `output_directory`, which concurrent runs may share."""

    def __init__(self, output_directory: Path) -> None:
        self.path = output_directory / STATE_DIRECTORY / "outcomes.ndjson"
        self._output_directory = output_directory
        self._unsaved_rows: dict[str, LogRow] = {}  # by table name
        self._next_save_time_s = time.monotonic() + MIN_SAVE_INTERVAL_S

    @property
    def is_save_due(self) -> bool:
        return time.monotonic() >= self._next_save_time_s

    def add_outcome(self, job: Job, outcome: JobResult) -> None:
        """Buffer a row for the `outcome` of `job`, which the next `save_rows` writes."""
        if isinstance(outcome, RefusedRerun):  # otherwise `export` and `report` would list its valid table as missing
            outcome = outcome.table_outcome
        table_name = decode_filename(job.table_path.relative_to(job.output_directory).as_posix())
        self._unsaved_rows[table_name] = {
            "video": job.video_name,
            "status": outcome.status,
            "frames": None if outcome.failure else outcome.frames,
            "faces": outcome.faces,
            "reason": decode_filename(outcome.failure or outcome.damage or "") or None,
            "source": decode_filename(os.path.realpath(job.source)),
            "table": table_name,
        }

    def save_rows(self) -> None:
        """Merge the buffered rows into the file, under its lock, and schedule the next save."""
        if not self._unsaved_rows:
            return
        start_time_s = time.monotonic()
        try:
            with make_lock(self.path):
                rows_by_table = self.load_rows()
                for table_name, new_row in self._unsaved_rows.items():
                    retained_rows = [row for row in rows_by_table[table_name] if not _is_superseded(row, new_row)]
                    rows_by_table[table_name] = [*retained_rows, new_row]
                lines = (
                    f"{json.dumps(row)}\n" for table_name in sorted(rows_by_table) for row in rows_by_table[table_name]
                )
                write_atomic(self.path, "".join(lines))
            self._unsaved_rows = {}
        finally:
            duration_s = time.monotonic() - start_time_s
            self._next_save_time_s = time.monotonic() + max(MIN_SAVE_INTERVAL_S, duration_s / MAX_SAVE_TIME_FRACTION)

    def load_rows(self) -> defaultdict[str, list[LogRow]]:
        """Return the rows of the file by table name. A missing file has none, and malformed lines are skipped."""
        rows_by_table = defaultdict(list)
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                with suppress(ValueError, KeyError, TypeError):  # a malformed line must not abort the run
                    row = json.loads(line)
                    rows_by_table[row["table"]].append(row)
        return rows_by_table

    def find_missing_inputs(self, table_paths: Iterable[Path]) -> list[tuple[str, str]]:
        """Return the video name and the reason for each logged input that failed or whose table no longer exists.

        `table_paths` has one table, in any format, for each video in the output directory.
        """
        existing_stems = {
            decode_filename(path.relative_to(self._output_directory).with_suffix("").as_posix()) for path in table_paths
        }
        missing_inputs = []
        for table_name, rows in self.load_rows().items():
            for row in rows:
                if row.get("status") == "failed":
                    missing_inputs.append((str(row.get("video")), str(row.get("reason"))))
                elif Path(table_name).with_suffix("").as_posix() not in existing_stems:
                    missing_inputs.append((str(row.get("video")), f"its table, {table_name}, no longer exists"))
        return list(dict.fromkeys(missing_inputs))  # a video that was run in several formats has a row for each


def _is_superseded(old_row: LogRow, new_row: LogRow) -> bool:
    """Return whether `new_row` replaces `old_row`, which has the same table name.

    A row of the same source is always replaced. Of another source, a failed row is replaced only if that source no
    longer exists, and any other row only if `new_row` is not a failure.
    """
    if old_row.get("source") == new_row["source"]:
        return True
    if old_row.get("status") == "failed":
        return not os.path.lexists(old_row.get("source", ""))  # the source has been moved
    return new_row["status"] != "failed"
