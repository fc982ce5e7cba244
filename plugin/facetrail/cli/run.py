"""The `run` command."""

import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from facetrail.cli.common_options import (
    DeviceOption,
    ExactOption,
    ModelOption,
    NvdecOption,
    QuietOption,
    SequenceFpsOption,
    SmoothOption,
)
from facetrail.cli.paths import parse_table_output_path
from facetrail.core.errors import UsageError
from facetrail.core.options import Options, PoseFrom
from facetrail.core.output import STDIO_PATH
from facetrail.core.plurals import format_count
from facetrail.runner import STALL_TIMEOUT_S, limit_library_threads
from facetrail.tables import Format

if TYPE_CHECKING:
    from facetrail.runner.cluster import Cluster
    from facetrail.runner.jobs import Job

# [[hours:]minutes:]seconds. After a colon, the seconds must be below 60.
TIME_PATTERN = r"(([0-9]+:){1,2}(?=[0-5]?[0-9](\.|$)))?([0-9]+\.?[0-9]*|\.[0-9]+)"
# The inference cost relative to the default options, which decides whether a GPU is worth starting.
FLIP_MODEL_COST_FACTOR = 10  # of a model that also processes each crop flipped, as `accurate` does
EVERY_FRAME_COST_FACTOR = 3  # of --exact and --no-track


def parse_time_s(flag_name: str, text: str | None) -> float | None:
    """Return the seconds of `text` in ffmpeg's format [[hours:]minutes:]seconds, or None if `text` is None.

    Raises UsageError, which names `flag_name`, if `text` has another format.
    """
    if text is None:
        return None
    if not re.fullmatch(TIME_PATTERN, text.strip()):
        raise UsageError(f"{flag_name} {text}: give seconds, such as 90.5, or a time, such as 1:30.5")
    components = reversed(text.split(":"))
    return round(sum(float(component) * 60**exponent for exponent, component in enumerate(components)), 6)


def _get_cost_factor(is_flip_model: bool, options: Options) -> float:
    """Return the estimated inference cost, relative to the default model and options."""
    if is_flip_model:
        return FLIP_MODEL_COST_FACTOR
    if options.exact or not options.track:
        return EVERY_FRAME_COST_FACTOR
    return 1


def _attach_boxes(jobs: list[Job], box_paths: list[Path]) -> tuple[list[Job], list[str]]:
    """Return copies of `jobs` with their detections from the box file, and the warnings about that file.

    Raises UsageError if `box_paths` has more than one path, or if the file is invalid.
    """
    from facetrail.detect.box_file import read_boxes

    if len(box_paths) > 1:
        raise UsageError(
            f"--boxes: give one file, not {len(box_paths)}; its `video` column can assign boxes to multiple inputs"
        )
    boxes_by_job, box_warnings = read_boxes(box_paths[0], [job.video_name for job in jobs])
    return [replace(job, boxes=boxes) for job, boxes in zip(jobs, boxes_by_job, strict=True)], box_warnings


def _describe_cluster(cluster: Cluster) -> str:
    """Return text such as "2 Ray actors, with 8 cores and 1 GPU"."""
    core_count = sum(slot.core_count for slot in cluster.actor_slots)
    gpu_count = sum(slot.gpu_count for slot in cluster.actor_slots)
    return (
        f"{format_count(len(cluster.actor_slots), 'Ray actor')}, "
        f"with {format_count(core_count, 'core')} and {format_count(gpu_count, 'GPU')}"
    )


def process_inputs(
    inputs: Annotated[
        list[Path] | None,
        Argument(metavar="INPUT...", readable=False, help="Videos, images, directories, or - for standard input."),
    ] = None,
    *,
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            parser=parse_table_output_path,
            metavar="PATH",
            help="A directory. For one input, also a .parquet, .json, .jsonl, .npz or .csv file, or -.",
        ),
    ],
    input_list_paths: Annotated[
        list[Path] | None,
        Option("--files-from", metavar="LIST", help="A text file with one input per line; - is standard input."),
    ] = None,
    root_directory: Annotated[
        Path | None,
        Option("--root", metavar="DIR", help="Name each table by its input's path relative to this directory."),
    ] = None,
    table_format: Annotated[
        Format | None, Option("--format", help="The table format. Default: from the extension of -o, else parquet.")
    ] = None,
    device: DeviceOption = "auto",
    model: ModelOption = "default",
    no_track: Annotated[bool, Option("--no-track", help="Process every frame independently.")] = False,
    exact: ExactOption = False,
    smooth: SmoothOption = False,
    box_paths: Annotated[
        list[Path] | None, Option("--boxes", metavar="FILE", help="Use the detections in this CSV or Parquet file.")
    ] = None,
    min_face_px: Annotated[
        float, Option("--min-face", metavar="PX", help="The smallest face size to detect. A larger value is faster.")
    ] = Options.min_face_px,
    max_faces: Annotated[
        int | None, Option(metavar="N", help="Keep only the N largest faces. Tracked faces have priority.")
    ] = None,
    start_time: Annotated[
        str | None, Option("--start", metavar="TIME", help="Skip frames before this time, such as 90.5 or 1:30.5.")
    ] = None,
    end_time: Annotated[str | None, Option("--end", metavar="TIME", help="Skip frames at or after this time.")] = None,
    frame_stride: Annotated[
        int, Option("--every", metavar="N", help="Process only frames whose index is a multiple of N.")
    ] = Options.every,
    focal_px: Annotated[
        float | None, Option(help="The camera's focal length. Default: estimated from the frame size, as in OpenFace.")
    ] = None,
    pose_reference: Annotated[
        PoseFrom,
        Option("--pose-from", help="The direction of zero angles: toward the lens, or along the optical axis."),
    ] = Options.pose_from,
    sequence_fps: SequenceFpsOption = None,
    worker_count: Annotated[
        int | None,
        Option(
            "--workers",
            min=1,
            help="The number of inputs or segments processed concurrently. Default: 1 per core, or up to 48 per GPU.",
        ),
    ] = None,
    stall_timeout_s: Annotated[
        float,
        Option("--stall-limit", min=1, metavar="SECONDS", help="Fail an input that makes no progress for this long."),
    ] = STALL_TIMEOUT_S,
    nvdec: NvdecOption = False,
    shard_spec: Annotated[
        str | None, Option("--shard", metavar="I/N", help="Process shard I of N of the inputs, as in a Slurm array.")
    ] = None,
    ray_address: Annotated[
        str | None, Option("--ray", metavar="ADDRESS", help="Distribute the inputs over this Ray cluster.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Process every input again, and replace existing output files.")
    ] = False,
    quiet: QuietOption = False,
) -> None:
    """Write landmarks, visibility and head pose for every frame. Repeat the command to resume.

    Example: facetrail run videos/ -o tables/
    """
    limit_library_threads()
    from facetrail.core.devices import choose_devices, get_usable_core_count, select_device_for_workload
    from facetrail.model.bundle import find_model
    from facetrail.runner.input_list import read_input_list
    from facetrail.runner.inputs import InputFiles
    from facetrail.runner.jobs import RunSettings, plan_jobs, plan_stream, select_shard
    from facetrail.runner.pool import Executor, create_local_pool
    from facetrail.runner.progress import ProgressReporter
    from facetrail.runner.run import get_input_size_bytes, run_jobs

    options = Options(
        track=not no_track,
        min_face_px=min_face_px,
        exact=exact,
        smooth=smooth,
        max_faces=max_faces,
        start_s=parse_time_s("--start", start_time),
        end_s=parse_time_s("--end", end_time),
        every=frame_stride,
        focal_px=focal_px,
        pose_from=pose_reference,
        sequence_fps=sequence_fps,
    )
    input_paths = list(inputs or [])
    for list_path in input_list_paths or []:
        input_paths.extend(read_input_list(list_path))

    is_streaming = output == STDIO_PATH or STDIO_PATH in input_paths
    if is_streaming and (ray_address or shard_spec):
        raise UsageError("-: standard input and output can't be distributed by --ray or --shard")
    input_errors: list[str] = []
    skipped_files_message = None
    if is_streaming:
        jobs = [plan_stream(input_paths, output, table_format, root_directory, are_sequences=bool(sequence_fps))]
    else:
        discovered_inputs = InputFiles(input_paths, root_directory, are_sequences=bool(sequence_fps))
        jobs = plan_jobs(discovered_inputs, output, table_format)
        input_errors = discovered_inputs.errors
        skipped_files_message = discovered_inputs.skipped_files_message
    box_warnings: list[str] = []
    if box_paths:
        jobs, box_warnings = _attach_boxes(jobs, box_paths)
    total_job_count = len(jobs)
    if shard_spec is not None:
        jobs = select_shard(jobs, shard_spec)

    model_bundle = find_model(model)
    if not ray_address and not nvdec:
        input_bytes = sum(get_input_size_bytes(job.source) for job in jobs)
        device = select_device_for_workload(
            device, input_bytes, _get_cost_factor(model_bundle.crop_config.mirrored, options)
        )
    if ray_address:
        devices = [device]  # it is resolved on the cluster
        device_warning = None
    else:
        devices, device_warning = choose_devices(device)
    settings = RunSettings(model_bundle, devices[0], options, nvdec)

    reporter = ProgressReporter(quiet)
    for message in filter(None, [device_warning, *input_errors, *box_warnings]):
        reporter.log_error(message)
    if shard_spec:
        reporter.log_info(f"Shard {shard_spec}: {len(jobs)} of {format_count(total_job_count, 'input')}")
    if is_streaming:
        from facetrail.runner.stream import run_stream

        reporter.log_info(f"Device: {settings.device}")
        raise typer.Exit(run_stream(jobs[0], settings, reporter, overwrite))

    executor: Executor
    if ray_address and jobs:
        if not find_spec("ray"):
            raise UsageError("--ray: Ray is not installed; install facetrail[ray]")
        from facetrail.runner.cluster import Cluster

        executor = Cluster(
            ray_address, settings, model, jobs[0].output_directory, worker_count, stall_timeout_s, reporter.log_error
        )
        reporter.log_info(f"Device: {_describe_cluster(executor)}")
    else:
        executor = create_local_pool(settings, devices, get_usable_core_count(), worker_count, stall_timeout_s)
        reporter.log_info(f"Device: {', '.join(devices)}")
    is_successful = run_jobs(jobs, settings, reporter, executor, overwrite, skipped_files_message)
    if not is_successful or input_errors:
        raise typer.Exit(1)
