"""Times MediaPipe Face Mesh on videos, with a process for each core. It runs in a separate virtual environment."""

import argparse
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path


def count_frames_and_faces(path: Path, max_faces: int) -> tuple[int, int]:
    """Run Face Mesh on the video `path`, for up to `max_faces` per frame. Return the frame count and the face count."""
    import av
    from mediapipe.python.solutions.face_mesh import FaceMesh

    with av.open(str(path)) as container, FaceMesh(max_num_faces=max_faces) as mesh:
        results = (mesh.process(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0))
        face_counts = [len(result.multi_face_landmarks or ()) for result in results]
    return len(face_counts), sum(face_counts)


def main() -> None:
    """Run Face Mesh on the inputs, and print the elapsed seconds, the frame and face rates, and the face count."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+", type=Path, help="Videos, or directories that contain only videos.")
    parser.add_argument("--faces", type=int, default=1, help="The maximum number of faces in a frame.")
    arguments = parser.parse_args()
    video_paths = [
        path for input_path in arguments.inputs for path in (input_path, *input_path.rglob("*")) if path.is_file()
    ]
    video_paths.sort(key=lambda path: -path.stat().st_size)
    start_s = time.perf_counter()
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        counts_per_video = pool.map(partial(count_frames_and_faces, max_faces=arguments.faces), video_paths)
        frame_count, face_count = map(sum, zip(*counts_per_video, strict=True))
    elapsed_s = time.perf_counter() - start_s
    throughput_columns = f"{frame_count / elapsed_s:>11.0f}{face_count / elapsed_s:>11.0f}"
    print(f"{'MediaPipe':<16}{elapsed_s:>9.2f}{throughput_columns}  ({face_count} faces)")


if __name__ == "__main__":
    main()
