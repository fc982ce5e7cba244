"""The `render` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from facetrail.cli.common_options import (
    DeviceOption,
    ModelOption,
    OverwriteOption,
    QuietOption,
    SequenceFpsOption,
    SmoothOption,
    select_single_device,
)
from facetrail.cli.paths import parse_local_path
from facetrail.core.errors import UsageError
from facetrail.core.options import Options
from facetrail.core.plurals import format_count
from facetrail.runner import limit_library_threads

if TYPE_CHECKING:
    from facetrail.engine.tracer import Tracer

# The inference cost relative to `run`, which decides whether a GPU is worth starting. It is below 1 because a GPU does
# not speed up drawing and encoding.
RENDER_COST_FACTOR = 0.5


def render_landmarks(
    input_path: Annotated[
        Path, Argument(metavar="VIDEO", readable=False, help="A video, an image, or - for standard input.")
    ],
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            parser=parse_local_path,
            metavar="FILE",
            help="A .mp4, .mov, .mkv, .webm, .nut, .png or .jpg file, or - for raw NUT on standard output.",
        ),
    ],
    table_path: Annotated[
        Path | None,
        Option("--table", metavar="FILE", help="Draw the landmarks in this table. By default they are computed again."),
    ] = None,
    trust_table: Annotated[
        bool, Option("--trust-table", help="Draw the table even where no face is detected, as in a blurred copy.")
    ] = False,
    device: DeviceOption = "auto",
    model: ModelOption = "default",
    smooth: SmoothOption = False,
    show_frame_index: Annotated[bool, Option("--frame-numbers", help="Show each frame's index.")] = False,
    show_quality: Annotated[bool, Option("--quality", help="Show each face's quality beside its id.")] = False,
    sequence_fps: SequenceFpsOption = None,
    overwrite: OverwriteOption = False,
    quiet: QuietOption = False,
) -> None:
    """Draw landmarks, pose axes and ids on a video, preserving its timestamps and audio. Occluded landmarks are rings.

    Example: facetrail render clip.mp4 --table out/clip.mp4.parquet -o drawn.mp4
    """
    limit_library_threads()
    from facetrail.runner.progress import ProgressReporter
    from facetrail.tables.readers import TableReader
    from facetrail.tools.visualization.overlay import OverlayLabels
    from facetrail.tools.visualization.render import write_overlay_video

    reporter = ProgressReporter(quiet)
    if table_path and (device != "auto" or model != "default"):
        raise UsageError("--table: no inference runs, so it can't be combined with --device or --model")
    landmark_source: TableReader | Tracer
    if table_path:
        landmark_source = TableReader(table_path)
    else:
        from facetrail.engine import tracer

        device = select_single_device(device, input_path, RENDER_COST_FACTOR, reporter.log_error)
        reporter.log_info(f"Device: {device}")
        landmark_source = tracer.Tracer(model, device)
    options = Options(smooth=smooth, sequence_fps=sequence_fps)
    labels = OverlayLabels(show_frame_index, show_quality)
    with reporter.progress_bar:
        frame_count, corruption_messages = write_overlay_video(
            input_path,
            output,
            overwrite,
            landmark_source,
            options,
            reporter.show_fraction,
            trust_table,
            labels,
            reporter.log_error,
        )
    if corruption_messages:
        reporter.log_error(f"{input_path}: damaged ({'; '.join(corruption_messages)})")
    reporter.log_info(f"Rendered {format_count(frame_count, 'frame')}")
    if corruption_messages:
        raise typer.Exit(1)
