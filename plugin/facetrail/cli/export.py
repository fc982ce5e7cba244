"""The `export` command."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from facetrail.cli.common_options import FaceIdsOption, MergeByPositionOption, OverwriteOption, PeopleOption
from facetrail.cli.paths import parse_local_path, parse_table_output_path
from facetrail.core.options import PoseFrom
from facetrail.core.output import STDIO_PATH, open_output
from facetrail.tools.export import EXPORT_TARGETS, DerivedOutput

# Typer takes an option's choices from a single enum. mypy supports only enums whose members are literals.
TargetChoice = StrEnum("TargetChoice", [target.name for target in EXPORT_TARGETS])  # type: ignore[misc]


def export_tables(
    input_path: Annotated[
        Path, Argument(metavar="TABLE", readable=False, help="A table, or a run's output directory.")
    ],
    target: Annotated[
        TargetChoice,
        Option("--to", help="The export target: a table format, labels, a summary, or crop commands for ffmpeg."),
    ],
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A file, a directory, or - for standard output. Default: the current directory.",
        ),
    ] = None,
    face_ids: FaceIdsOption = None,
    min_quality: Annotated[float | None, Option(metavar="Q", help="Exclude the faces with a quality below Q.")] = None,
    people_path: PeopleOption = None,
    merge_by_position: MergeByPositionOption = False,
    main_face_only: Annotated[bool, Option("--main", help="Keep only the main face of each shot, as id 0.")] = False,
    smooth: Annotated[bool, Option("--smooth", help="Remove the jitter from each track, without lag.")] = False,
    pose_reference: Annotated[
        PoseFrom | None,
        Option("--pose-from", help="The reference of the head angles. Default: the table's, and axis for openface."),
    ] = None,
    aspect_ratio: Annotated[
        str | None, Option("--aspect", metavar="W:H", help="For sendcmd: use the largest crop with this aspect ratio.")
    ] = None,
    video_directory: Annotated[
        Path | None,
        Option("--videos", metavar="DIR", help="For pts and coco: the directory that the videos were moved to."),
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Convert tables to the --to target. The exit status is 1 if a table is incomplete or an input has no table.

    Example: facetrail export out/ --to blinks -o blinks.csv
    """
    from facetrail.runner.progress import ProgressReporter
    from facetrail.tools.export.run import export
    from facetrail.tools.export.selection import Selection

    is_sendcmd = target.value == DerivedOutput.SENDCMD
    if output is not None:
        validate_output = parse_local_path if is_sendcmd else parse_table_output_path
        validate_output(output)
    reporter = ProgressReporter(quiet=False)
    selection = Selection(
        faces=face_ids or (),
        min_quality=min_quality,
        people=people_path,
        by_place=merge_by_position,
        main=main_face_only,
        smooth=smooth,
        pose_from=pose_reference,
    )
    result = export(
        input_path,
        target,
        output,
        selection,
        aspect=aspect_ratio,
        videos=video_directory,
        overwrite=overwrite,
        on_warning=reporter.log_error,
    )
    if is_sendcmd:
        with open_output(STDIO_PATH, overwrite, is_text=True) as file:
            file.writelines(os.fsencode(f"{command}\n") for command in result.commands)
    elif len(result.paths) == 1:
        reporter.log_written_path(result.paths[0])
    else:
        reporter.log_info(f"Wrote {len(result.paths)} tables to {output}")
    raise typer.Exit(0 if result.is_complete else 1)
