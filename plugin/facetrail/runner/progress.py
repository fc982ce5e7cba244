"""The progress bar and the messages that a command shows on standard error."""

from collections.abc import Mapping
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from facetrail.core.filenames import escape_control_characters
from facetrail.core.output import STDIO_PATH
from facetrail.runner.jobs import Job
from facetrail.runner.outcome import JobProgress


class ProgressReporter:
    """Shows messages, and on a terminal a progress bar. With `quiet`, it shows only errors.

    The bar weights inputs by their file sizes, because only a worker may open an input to count its frames.
    """

    def __init__(self, quiet: bool) -> None:
        self._is_quiet = quiet
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.progress_bar = Progress(
            BarColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            "left",
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=quiet or not self._console.is_terminal,
        )
        self._task_id = self.progress_bar.add_task("", total=None)
        self._input_sizes_bytes: Mapping[Job, int] = {}
        self._progress_by_job: dict[Job, JobProgress] = {}
        self._total_bytes = 0
        self._finished_input_count = 0
        self._frame_count = 0

    def log_error(self, message: str) -> None:
        """Print an error or a warning, even in quiet mode."""
        self._console.print(escape_control_characters(message))

    def log_info(self, message: str | None) -> None:
        """Print `message`, unless it is empty or the reporter is quiet."""
        if message and not self._is_quiet:
            self.log_error(message)

    def log_written_path(self, path: Path) -> None:
        """Print that `path` was written, unless it is standard output or the reporter is quiet."""
        if path != STDIO_PATH:
            self.log_info(f"Wrote {path}")

    def show_fraction(self, fraction: float) -> None:
        """Set the bar to `fraction`, from 0 to 1. This is for commands that have no jobs."""
        self.progress_bar.update(self._task_id, completed=fraction, total=1)

    def set_input_sizes(self, input_sizes_bytes: Mapping[Job, int]) -> None:
        """Declare all jobs of the run, each with the size of its input, which is its weight in the bar."""
        self._input_sizes_bytes = input_sizes_bytes
        self._total_bytes = sum(input_sizes_bytes.values())

    def update_job(self, job: Job, progress: JobProgress) -> None:
        """Advance the bar and the frame count by the difference between `progress` and the job's previous one."""
        previous_progress = self._progress_by_job.get(job, JobProgress(frame_count=0, fraction=0.0))
        self._progress_by_job[job] = progress
        self._frame_count += progress.frame_count - previous_progress.frame_count
        self._advance_bar((progress.fraction - previous_progress.fraction) * self._input_sizes_bytes[job])

    def finish_job(self, job: Job, frame_count: int) -> None:
        """Count `job` as finished, with a final `frame_count`."""
        self._finished_input_count += 1
        self.update_job(job, JobProgress(frame_count, fraction=1.0))
        del self._progress_by_job[job]

    def skip_job(self, job: Job) -> None:
        """Count `job` as finished and remove its size from the total, so that it does not inflate the speed."""
        self._finished_input_count += 1
        self._total_bytes -= self._input_sizes_bytes[job]
        self._advance_bar(0)

    def _advance_bar(self, increment_bytes: float) -> None:
        """Advance the bar by `increment_bytes`, and refresh its total and its description."""
        frames_per_s = self._frame_count / max(self.progress_bar.tasks[0].elapsed or 0, 1e-3)
        description = (
            f"{self._finished_input_count}/{len(self._input_sizes_bytes)} inputs, "
            f"{self._frame_count} frames, {frames_per_s:.0f} frames/s"
        )
        self.progress_bar.update(
            self._task_id, advance=increment_bytes, total=self._total_bytes, description=description
        )
