"""The `crop` command."""

import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from facetrail.cli.common_options import (
    DeviceOption,
    FaceIdsOption,
    MergeByPositionOption,
    ModelOption,
    OverwriteOption,
    PeopleOption,
    QuietOption,
    SequenceFpsOption,
    select_single_device,
)
from facetrail.cli.paths import parse_local_path
from facetrail.core.errors import DamageWarning
from facetrail.core.plurals import format_count
from facetrail.runner import limit_library_threads
from facetrail.tools.clips import CropTarget

CROP_COST_FACTOR = 1  # the inference cost relative to `run`, which decides whether a GPU is worth starting


def crop_tracks(
    input_path: Annotated[Path, Argument(metavar="VIDEO", readable=False, help="A video, or a directory of videos.")],
    output_directory: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            parser=parse_local_path,
            metavar="DIR",
            help="Clips are written to DIR/<video>/face<id>.mp4.",
        ),
    ],
    table_path: Annotated[
        Path | None,
        Option(
            "--table",
            metavar="PATH",
            help="Reuse the landmarks in this table or run directory. By default they are computed again.",
        ),
    ] = None,
    crop_target: Annotated[CropTarget, Option("--part", help="The part of the face to crop.")] = CropTarget.FACE,
    clip_size_px: Annotated[
        int | None,
        Option("--size", metavar="PX", help="The width and height of a clip. Default: 256, or 96 for the mouth."),
    ] = None,
    fps: Annotated[
        float | None, Option(help="Resample to this constant frame rate. Default: the video's timestamps.")
    ] = None,
    min_duration_s: Annotated[float, Option("--min-seconds", help="Exclude clips that are shorter than this.")] = 0,
    min_face_size_px: Annotated[
        float, Option("--min-size", metavar="PX", help="Exclude tracks whose median face size is below this.")
    ] = 0,
    max_head_angle_deg: Annotated[
        float,
        Option(
            "--max-turn",
            metavar="DEG",
            help="Exclude tracks whose head angle from the lens exceeds this at the 95th percentile.",
        ),
    ] = 180,
    min_quality: Annotated[float, Option(metavar="Q", help="Exclude tracks whose mean quality is below this.")] = 0,
    face_ids: FaceIdsOption = None,
    people_path: PeopleOption = None,
    merge_by_position: MergeByPositionOption = False,
    sequence_fps: SequenceFpsOption = None,
    device: DeviceOption = "auto",
    model: ModelOption = "default",
    overwrite: OverwriteOption = False,
    quiet: QuietOption = False,
) -> None:
    """Write an upright, stabilized clip of each track, with its audio, landmarks and clip-to-frame transforms.

    Example: facetrail crop videos/ -o mouths/ --part mouth --fps 25
    """
    limit_library_threads()
    from facetrail.runner.progress import ProgressReporter
    from facetrail.tools.clips.crop import Crop, crop
    from facetrail.tools.export.selection import Selection

    warnings.simplefilter("ignore", DamageWarning)  # the reporter prints corruption already
    reporter = ProgressReporter(quiet)
    crop_options = Crop(
        part=crop_target,
        size_px=clip_size_px,
        fps=fps,
        min_seconds=min_duration_s,
        min_size_px=min_face_size_px,
        max_turn_deg=max_head_angle_deg,
        min_quality=min_quality,
    )
    selection = Selection(faces=face_ids or (), people=people_path, by_place=merge_by_position)
    result = crop(
        input_path,
        output_directory,
        crop_options,
        selection,
        table=table_path,
        model=model,
        device="cpu" if table_path else select_single_device(device, input_path, CROP_COST_FACTOR, reporter.log_error),
        sequence_fps=sequence_fps,
        overwrite=overwrite,
        on_warning=reporter.log_error,
    )
    reporter.log_info(
        f"Wrote {format_count(len(result.clips), 'clip')} to {output_directory}; "
        f"the filters excluded {format_count(result.left_out, 'track')}"
    )
    if not result.is_complete:
        raise typer.Exit(1)
