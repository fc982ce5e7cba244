"""A run from standard input or to standard output: one input, in this process, without resuming."""

import signal
import time
import warnings

from facetrail.core.errors import DamageWarning
from facetrail.core.output import STDIO_PATH, open_output
from facetrail.engine.tracer import Tracer
from facetrail.runner.inference_job import make_outcome
from facetrail.runner.jobs import Job, RunSettings
from facetrail.runner.progress import ProgressReporter
from facetrail.runner.stats import format_summary_line, report_outcome_errors
from facetrail.tables.writers import WRITERS

# By the shell's convention, a process that a signal ends has this exit status plus the signal's number.
SIGNAL_EXIT_STATUS_BASE = 128


def run_stream(job: Job, settings: RunSettings, reporter: ProgressReporter, overwrite: bool) -> int:
    """Write the table of `job` while its input is read, print the summary, and return the exit status.

    The status is 0, 1 for a corrupt input, or SIGNAL_EXIT_STATUS_BASE plus the signal number. For standard input, it
    installs handlers for SIGINT and SIGTERM that finalize the table.
    """
    start_time_s = time.monotonic()
    received_signal: int | None = None
    warnings.simplefilter("ignore", DamageWarning)  # the outcome reports corruption
    with open_output(job.table_path, overwrite, input_paths=[job.source], is_text=job.table_format.is_text) as file:
        tracer = Tracer(settings.model, settings.device, nvdec=settings.nvdec)
        measurement = tracer.video(job.source, settings.options, name=job.video_name, boxes=job.boxes)

        def handle_signal(signal_number: int, _stack_frame: object) -> None:
            """Finish the table with the frames so far. Exit at once on a second signal, or before decoding began."""
            nonlocal received_signal
            if received_signal is not None or not measurement.stop_decoding():
                raise SystemExit(SIGNAL_EXIT_STATUS_BASE + signal_number)
            received_signal = signal_number

        if job.source == STDIO_PATH:  # a live stream is ended by Ctrl-C, and can't be read again
            signal.signal(signal.SIGINT, handle_signal)
            signal.signal(signal.SIGTERM, handle_signal)
        WRITERS[job.table_format](file, measurement, lambda: measurement.metadata)
    outcome = make_outcome(job, measurement)
    report_outcome_errors(reporter, job, outcome)
    elapsed_s = time.monotonic() - start_time_s
    reporter.log_info(
        format_summary_line(
            {outcome.status: 1}, measurement.frame_count, measurement.face_count, elapsed_s, {outcome.decoder: 1}
        )
    )
    if received_signal is not None:
        return SIGNAL_EXIT_STATUS_BASE + received_signal
    return 0 if outcome.damage is None else 1
