"""The `report` command."""

import stat
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from facetrail.cli.paths import parse_local_path
from facetrail.core.errors import InputError, UsageError
from facetrail.core.output import open_output
from facetrail.runner import limit_library_threads


def _require_directory(run_directory: Path) -> None:
    """Raise InputError if access to `run_directory` is denied, and UsageError if it is not a directory."""
    try:
        is_directory = stat.S_ISDIR(run_directory.stat().st_mode)
    except PermissionError as error:
        raise InputError(f"{run_directory}: {error.strerror}") from error
    except OSError:
        is_directory = False
    if not is_directory:
        raise UsageError(f"{run_directory}: not a directory; give the output directory of `run`")


def write_report(
    run_directory: Annotated[Path, Argument(metavar="OUT", readable=False, help="The output directory of `run`.")],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            parser=parse_local_path,
            metavar="FILE",
            help="The HTML file, or - for standard output. Default: OUT/_facetrail/report.html.",
        ),
    ] = None,
    video_directory: Annotated[
        Path | None,
        Option("--videos", metavar="DIR", help="The directory of the videos, if they were moved after the run."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the -o file if it exists.")] = False,
) -> None:
    """Write an HTML report of a run: the failed inputs, and each video's tracks with thumbnails and pose curves.

    Example: facetrail report out/
    """
    limit_library_threads()
    from facetrail.core.filenames import decode_filename
    from facetrail.runner.progress import ProgressReporter
    from facetrail.tables.discovery import find_tables
    from facetrail.tables.manifest import STATE_DIRECTORY
    from facetrail.tools.export.run_directory import DatasetGuard
    from facetrail.tools.visualization.report import build_report_html, collect_report_entries

    _require_directory(run_directory)
    reporter = ProgressReporter(quiet=False)
    if output is None:
        # An HTML file beside the tables would prevent pandas from reading the directory as a dataset.
        output = run_directory / STATE_DIRECTORY / "report.html"
        overwrite = True
    else:
        DatasetGuard(run_directory, find_tables(run_directory)).check_output(output)
    with open_output(output, overwrite, is_text=True) as file, reporter.progress_bar:
        entries = collect_report_entries(run_directory, video_directory, reporter.show_fraction)
        file.write(build_report_html(decode_filename(run_directory.resolve().name), entries))
    unreadable_entries = [entry for entry in entries if entry.get("is_unreadable")]
    for entry in unreadable_entries:
        reporter.log_error(entry["reason"])
    reporter.log_written_path(output)
    if unreadable_entries:
        raise Exit(1)
