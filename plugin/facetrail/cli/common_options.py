"""Options that several commands have in common."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Option

NvdecOption = Annotated[
    bool, Option(help="Decode on the GPU. It is faster for large frames, but misses corruption within a frame.")
]
ExactOption = Annotated[
    bool, Option("--exact", help="Run the detector and the landmark network on every frame. This is slower.")
]
SmoothOption = Annotated[bool, Option("--smooth", help="Remove jitter from each track, without adding lag.")]
SequenceFpsOption = Annotated[
    float | None,
    Option(
        "--sequence",
        metavar="FPS",
        help="Read each directory of images as one video at this frame rate, in natural sort order.",
    ),
]
DeviceOption = Annotated[str, Option(help="The compute device: auto, cpu, cuda or cuda:N.")]
ModelOption = Annotated[str, Option(help="The name of a bundled model, or an output directory of `train`.")]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace existing output files.")]
QuietOption = Annotated[bool, Option("--quiet", help="Print only warnings and errors.")]
FaceIdsOption = Annotated[list[int] | None, Option("--face", metavar="N", help="Select only this face id. Repeatable.")]
PeopleOption = Annotated[
    Path | None,
    Option(
        "--people",
        metavar="FILE",
        help="A CSV file with the columns face_id, person and video, which merges and names ids.",
    ),
]
# --by-place merges consecutive tracks whose boxes have a similar position and size.
MergeByPositionOption = Annotated[
    bool, Option("--by-place", help="Merge tracks that occupy one position at different times, as in a video call.")
]


def select_single_device(
    requested_device: str, input_path: Path, cost_factor: float, on_warning: Callable[[str], None]
) -> str:
    """Return the single device for a command that runs inference on a file or directory in its own process.

    `cost_factor` is as in `select_device_for_workload`. `on_warning` is called if an installed GPU can't be used.
    """
    from facetrail.core.devices import choose_devices, select_device_for_workload

    file_paths = input_path.rglob("*") if input_path.is_dir() else [input_path]
    input_bytes = sum(path.stat().st_size for path in file_paths if path.is_file())
    devices, device_warning = choose_devices(select_device_for_workload(requested_device, input_bytes, cost_factor))
    if device_warning:
        on_warning(device_warning)
    return devices[0]
