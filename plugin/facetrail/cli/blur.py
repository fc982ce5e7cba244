"""The `blur` command."""

import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from facetrail.cli.common_options import (
    DeviceOption,
    ModelOption,
    OverwriteOption,
    QuietOption,
    SequenceFpsOption,
    select_single_device,
)
from facetrail.cli.paths import parse_local_path
from facetrail.core.errors import DamageWarning
from facetrail.core.plurals import format_count
from facetrail.runner import limit_library_threads
from facetrail.tools.clips import MaskStyle

BLUR_COST_FACTOR = 10  # the inference cost relative to `run`, which decides whether a GPU is worth starting


def mask_faces(
    input_path: Annotated[
        Path, Argument(metavar="VIDEO", readable=False, help="A video, an image or a directory of them.")
    ],
    output: Annotated[
        str,
        Option(
            "--output", "-o", metavar="PATH", help="A video or image file, in a format of `render`, or a directory."
        ),
    ],
    unmasked_face_ids: Annotated[
        list[int] | None, Option("--keep", metavar="ID", help="Leave the face with this face_id unmasked. Repeatable.")
    ] = None,
    table_path: Annotated[
        Path | None,
        Option(
            "--table",
            metavar="PATH",
            help="The table whose face ids --keep refers to. Default: the ids that `run` assigns.",
        ),
    ] = None,
    mask_style: Annotated[
        MaskStyle, Option("--style", help="Replace each head with a few mean colors, or with uniform gray.")
    ] = MaskStyle.BLUR,
    min_face_px: Annotated[
        float, Option("--min-face", metavar="PX", help="The smallest face size to detect. A larger value is faster.")
    ] = 16,
    sequence_fps: SequenceFpsOption = None,
    device: DeviceOption = "auto",
    model: ModelOption = "default",
    overwrite: OverwriteOption = False,
    quiet: QuietOption = False,
) -> None:
    """Mask every face in every frame, keeping the timestamps and audio. Watch the result before you share it.

    Example: facetrail blur interview.mp4 -o masked.mp4 --keep 0
    """
    limit_library_threads()
    from facetrail.runner.progress import ProgressReporter
    from facetrail.tools.clips.blur import blur

    warnings.simplefilter("ignore", DamageWarning)  # the reporter prints corruption already
    reporter = ProgressReporter(quiet)
    parse_local_path(output)  # only validates: a Path would lose the trailing slash that marks a directory
    with reporter.progress_bar:
        result = blur(
            input_path,
            output,
            keep=unmasked_face_ids or (),
            table=table_path,
            style=mask_style,
            min_face_px=min_face_px,
            model=model,
            device=select_single_device(device, input_path, BLUR_COST_FACTOR, reporter.log_error),
            sequence_fps=sequence_fps,
            overwrite=overwrite,
            on_warning=reporter.log_error,
            on_progress=reporter.show_fraction,
        )
    if result.paths:
        reporter.log_info(
            f"Covered {format_count(result.faces, 'face')} in {format_count(result.frames, 'frame')} "
            f"of {format_count(len(result.paths), 'file')}"
        )
        reporter.log_info(
            "A face can be missed, and voices, clothing and locations also identify people: "
            "review the output before you share it"
        )
    raise typer.Exit(0 if result.is_complete else 1)
