"""Builds the report of a run: one self-contained HTML page that makes no network requests."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import Any

from facetrail.core.devices import get_usable_core_count
from facetrail.core.errors import InputError, UsageError
from facetrail.core.filenames import decode_filename
from facetrail.tables.readers import TableReader
from facetrail.tools.export.run_directory import list_run_contents
from facetrail.tools.visualization.summary import summarize_video

# The JSON object of one input: `video`, `status` and `reason` and, unless it failed, the keys of `summarize_video`.
type ReportEntry = dict[str, Any]


def _build_failed_entry(path: Path, run_directory: Path, reason: str, is_unreadable: bool) -> ReportEntry:
    """Return the entry of a file that could not be summarized. `is_unreadable` marks an operating system error."""
    name = decode_filename(path.relative_to(run_directory).as_posix())
    return {"video": name, "status": "failed", "reason": decode_filename(reason), "is_unreadable": is_unreadable}


def _build_table_entry(path: Path, run_directory: Path, video_directory: Path | None) -> ReportEntry:
    """Return the entry of the table at `path`, whose status is "failed" if the table can't be read."""
    try:
        table = TableReader(path)
        video_path = None if video_directory is None else video_directory / table.video
        summary = summarize_video(table, video_path)
    except InputError as error:
        # pyarrow reports a corrupt file as an OSError too, but with no errno.
        is_unreadable = isinstance(error.__cause__, OSError) and error.__cause__.errno is not None
        return _build_failed_entry(path, run_directory, str(error), is_unreadable)
    corruption_message = table.metadata.damage
    return {
        "video": table.video,
        "status": "damaged" if corruption_message else "done",
        "reason": corruption_message,
    } | summary


def collect_report_entries(
    run_directory: Path, video_directory: Path | None, on_progress: Callable[[float], None]
) -> list[ReportEntry]:
    """Return an entry for each table, failed input and unreadable path in `run_directory`, sorted by name.

    `video_directory` replaces the recorded location of the videos. `on_progress` is called with the completed fraction.
    Raises UsageError if there is no entry.
    """
    contents = list_run_contents(run_directory)
    table_paths = contents.tables
    entries: list[ReportEntry] = [
        {"video": video, "status": "failed", "reason": reason} for video, reason in contents.missing_inputs
    ]
    for path, reason in contents.unreadable_paths:
        entries.append(_build_failed_entry(path, run_directory, f"{path}: {reason}", is_unreadable=True))
    with ThreadPoolExecutor(get_usable_core_count()) as executor:
        table_entries = executor.map(lambda path: _build_table_entry(path, run_directory, video_directory), table_paths)
        for completed_count, entry in enumerate(table_entries, 1):
            # A readable file that is not a table, and that no run has logged, is unrelated and is skipped.
            if entry["status"] != "failed" or entry["is_unreadable"] or entry["video"] in contents.logged_table_names:
                entries.append(entry)
            on_progress(completed_count / len(table_paths))
    if not entries:
        raise UsageError(f"{run_directory}: no run has written to this directory")
    return sorted(entries, key=lambda entry: entry["video"])


def build_report_html(title: str, entries: list[ReportEntry]) -> bytes:
    """Return the page in UTF-8, with its style sheet, its script and `entries` inlined."""
    # File names enter the page only as JSON in which "<" is escaped, so that they can't inject markup.
    report_json = json.dumps({"title": title, "videos": entries}, separators=(",", ":")).replace("<", "\\u003c")
    html, style, script = (
        files(__package__).joinpath(f"report.{extension}").read_text("utf-8") for extension in ("html", "css", "js")
    )
    return (
        html.replace("/* style */", style).replace("/* script */", script).replace("/* data */", report_json).encode()
    )
