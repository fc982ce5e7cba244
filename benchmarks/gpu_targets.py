"""Times runs on generated directories of videos, on a device and on the CPU, against the targets for an H100."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import av
import cv2
import numpy as np
import pyarrow.parquet as pq

from facetrail import NO_FACE, Rows, read_rows
from facetrail.core.devices import get_usable_core_count


class ThroughputCase(NamedTuple):
    """The videos and options of one timed run."""

    size_px: tuple[int, int]  # width and height
    bit_rate: int  # bits per second
    frames_per_file: int
    cli_options: list[str]  # appended to `facetrail run`
    target_fps: int  # for an H100 with TARGET_CORE_COUNT cores


DEMO_PATH = Path(__file__).parents[1] / "demo/astronaut.mp4"
FRAME_RATE_HZ = 30
CASES = {
    "1080p, --nvdec": ThroughputCase(
        size_px=(1920, 1080), bit_rate=5_000_000, frames_per_file=1800, cli_options=["--nvdec"], target_fps=3500
    ),
    "1080p": ThroughputCase(
        size_px=(1920, 1080), bit_rate=5_000_000, frames_per_file=1800, cli_options=[], target_fps=1800
    ),
    "360p": ThroughputCase(size_px=(640, 360), bit_rate=600_000, frames_per_file=3600, cli_options=[], target_fps=6000),
}
TARGET_CORE_COUNT = 16
FILES_PER_CORE = 4
CPU_FILE_DIVISOR = 4  # divides --files for the CPU's runs, which would otherwise dominate the elapsed time
OUTER_EYE_CORNER_INDICES = 36, 45  # landmark indices in the scheme ibug68: right, then left


def make_two_face_image(rgb_image: np.ndarray, size_px: tuple[int, int]) -> np.ndarray:
    """Return `rgb_image` [H, W, 3] beside its horizontal flip, resized and padded to `size_px` (width, height)."""
    width, height = size_px
    image = cv2.resize(np.hstack([rgb_image, rgb_image[:, ::-1]]), (width, height * 2 // 3))
    return cv2.copyMakeBorder(image, 0, height - len(image), 0, 0, cv2.BORDER_REPLICATE)


def write_clip(path: Path, size_px: tuple[int, int], bit_rate: int, min_frame_count: int) -> None:
    """Write an H.264 video of two faces to `path`, with `size_px` (width, height) and `bit_rate` in bits per second.

    One cycle is the demo clip forward and then backward. It is encoded once, and its packets are repeated until the
    video has at least `min_frame_count` frames.
    """
    with av.open(DEMO_PATH) as source:
        images = [make_two_face_image(frame.to_ndarray(format="rgb24"), size_px) for frame in source.decode(video=0)]
    images = (images + images[::-1])[:min_frame_count]
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE_HZ, options={"preset": "veryfast"}, bit_rate=bit_rate)
        stream.width, stream.height = size_px
        packets = [packet for image in images for packet in stream.encode(av.VideoFrame.from_ndarray(image))]
        packets += stream.encode()
        for frame_offset in range(0, min_frame_count, len(images)):
            for packet in packets:
                packet_copy = av.Packet(bytes(packet))
                packet_copy.pts = packet.pts + frame_offset
                packet_copy.dts = packet.dts + frame_offset
                packet_copy.time_base = packet.time_base
                packet_copy.stream = stream
                packet_copy.is_keyframe = packet.is_keyframe
                container.mux(packet_copy)


def measure_throughput(clip_path: Path, file_count: int, *cli_options: str) -> tuple[float, Rows]:
    """Time `facetrail run` with `cli_options` on `file_count` hard links to `clip_path`, in a temporary directory.

    Return the total frames per second, including start-up, and the rows of the first file's table. Raise
    CalledProcessError if the command fails.
    """
    with TemporaryDirectory(dir=clip_path.parent) as directory:
        for file_index in range(file_count):
            os.link(clip_path, Path(directory, f"{file_index}.mp4"))
        command = [sys.executable, "-m", "facetrail", "run", directory, "-o", f"{directory}/out", *cli_options]
        start_s = time.perf_counter()
        subprocess.run(command, check=True)
        elapsed_s = time.perf_counter() - start_s
        table = pq.read_table(f"{directory}/out/0.mp4.parquet")
    return file_count * len(table["frame"].unique()) / elapsed_s, read_rows(table)


def describe_agreement(device_rows: Rows, cpu_rows: Rows) -> str:
    """Return report text that states whether `device_rows` and `cpu_rows` have equal `face_id` columns.

    If so, it includes the mean distance between their landmarks, as a percentage of the interocular distance (between
    the outer eye corners) in `cpu_rows`.
    """
    if not np.array_equal(device_rows.face_id, cpu_rows.face_id):
        return "face_id MISMATCH with the CPU's table"
    is_face = cpu_rows.face_id != NO_FACE
    cpu_points_px = cpu_rows.points_px[is_face]
    distances_px = np.linalg.norm(device_rows.points_px[is_face] - cpu_points_px, axis=2).mean(1)
    right_corner_index, left_corner_index = OUTER_EYE_CORNER_INDICES
    interocular_distances_px = np.linalg.norm(
        cpu_points_px[:, right_corner_index] - cpu_points_px[:, left_corner_index], axis=1
    )
    mean_error_percent = 100 * (distances_px / interocular_distances_px).mean()
    return f"face_id matches, mean landmark distance {mean_error_percent:.2f}% of the interocular distance"


def main() -> None:
    """For each of CASES, print the frames per second on `--device` and on the CPU, and their tables' agreement."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="The device to compare with the CPU.")
    default_file_count = FILES_PER_CORE * min(TARGET_CORE_COUNT, get_usable_core_count())
    parser.add_argument("--files", type=int, default=default_file_count, help="The number of videos in a run.")
    parser.add_argument("--frames", type=int, help="The number of frames in each video.")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        cpu_results = {}
        for case_name, case in CASES.items():
            clip_path = Path(directory, f"{case.size_px[1]}.mp4")
            if not clip_path.exists():
                write_clip(clip_path, case.size_px, case.bit_rate, arguments.frames or case.frames_per_file)
                cpu_file_count = max(1, arguments.files // CPU_FILE_DIVISOR)
                cpu_results[clip_path] = measure_throughput(clip_path, cpu_file_count, "--device", "cpu")
            device_fps, device_rows = measure_throughput(
                clip_path, arguments.files, "--device", arguments.device, *case.cli_options
            )
            cpu_fps, cpu_rows = cpu_results[clip_path]
            target_status = f"target: {case.target_fps}, {'met' if device_fps >= case.target_fps else 'MISSED'}"
            agreement = describe_agreement(device_rows, cpu_rows)
            print(f"{case_name}: {device_fps:.0f} frames/s ({target_status}); CPU {cpu_fps:.0f}; {agreement}")


if __name__ == "__main__":
    main()
