"""Times each facetrail entry point on inputs generated from one video, against plain decoding and encoding."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import av

DECODE_COMMAND = "ffmpeg -v error -i {} -an -f null -"
H264_OPTIONS = "-c:v libx264 -preset veryfast -crf 18"  # facetrail's own encoder settings
API_COMMAND = "python -c \"import facetrail; list(facetrail.Tracer(device='cpu').video('a.mp4'))\""
HDR_OPTIONS = "-pix_fmt yuv420p10le -color_trc arib-std-b67 -colorspace bt2020nc -color_primaries bt2020"
# The ffmpeg options for each input. The first is made from the user's video, and the others from the first.
INPUT_OPTIONS = {
    "a.mp4": f"-pix_fmt yuv420p {H264_OPTIONS} -t 20",
    "long.mp4": "-c copy -t 600",
    "4k.mp4": f"-vf scale=3840:2160 {H264_OPTIONS} -t 10",
    "hdr.mp4": f"-vf scale=1920:1080 {HDR_OPTIONS} {H264_OPTIONS} -t 10",
    "images/%d.jpg": "-q:v 3 -frames:v 2000",
}
# For each case: the input whose frames are counted, and the shell command.
CASES = {
    "decoding alone": ("a.mp4", DECODE_COMMAND.format("a.mp4")),
    "decoding and encoding alone": ("a.mp4", f"ffmpeg -v error -i a.mp4 {H264_OPTIONS} copy.mp4"),
    "run": ("a.mp4", "facetrail run a.mp4 -o out"),
    "run --exact": ("a.mp4", "facetrail run a.mp4 -o exact --exact"),
    "run --model accurate": ("a.mp4", "facetrail run a.mp4 -o accurate --model accurate"),
    "a pipe": ("a.mp4", "ffmpeg -v error -i a.mp4 -an -c:v rawvideo -f nut - | facetrail run - -o - --format jsonl"),
    "Python": ("a.mp4", API_COMMAND),
    "render --table": ("a.mp4", "facetrail render a.mp4 --table out/a.mp4.parquet -o rendered.mp4"),
    "render": ("a.mp4", "facetrail render a.mp4 -o rendered_without_table.mp4"),
    "crop --table": ("a.mp4", "facetrail crop a.mp4 --table out -o clips"),
    "crop": ("a.mp4", "facetrail crop a.mp4 -o clips_without_table"),
    "blur": ("a.mp4", "facetrail blur a.mp4 -o blurred.mp4"),
    "one long video": ("long.mp4", "facetrail run long.mp4 -o out"),
    "one long video, decoding alone": ("long.mp4", DECODE_COMMAND.format("long.mp4")),
    "4K": ("4k.mp4", "facetrail run 4k.mp4 -o out"),
    "4K, decoding alone": ("4k.mp4", DECODE_COMMAND.format("4k.mp4")),
    "1080p HDR": ("hdr.mp4", "facetrail run hdr.mp4 -o out"),
    "1080p HDR, decoding alone": ("hdr.mp4", DECODE_COMMAND.format("hdr.mp4")),
    "images": ("images/%d.jpg", "facetrail run images -o out"),
    "images, --sequence": ("images/%d.jpg", "facetrail run images -o out --sequence 30"),
}


def generate_input(directory: str, input_name: str, source_path: str | Path) -> int:
    """Write `input_name`, a key of INPUT_OPTIONS, to `directory` by looping `source_path`. Return its frame count.

    A relative `source_path` is resolved against `directory`. Raise CalledProcessError if ffmpeg fails.
    """
    loop_command = ["ffmpeg", "-v", "error", "-stream_loop", "-1", "-i", source_path]
    subprocess.run([*loop_command, *INPUT_OPTIONS[input_name].split(), input_name], cwd=directory, check=True)
    with av.open(f"{directory}/{input_name}") as container:  # PyAV 19.2 does not expand a pattern in a Path
        return sum(1 for packet in container.demux(video=0) if packet.size)


def main() -> None:
    """Run the selected cases, and print each one's frame count, elapsed time and frames per second.

    The inputs are generated in a temporary directory. If a command fails, exit with its standard error.
    """
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path, help="The video from which the inputs are generated.")
    parser.add_argument("cases", nargs="*", help=f"The cases to run, by default all of: {'; '.join(CASES)}")
    arguments = parser.parse_args()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with TemporaryDirectory() as directory:
        Path(directory, "images").mkdir()
        frame_counts = {"a.mp4": generate_input(directory, "a.mp4", arguments.video.resolve())}
        for case_name in arguments.cases or CASES:
            input_name, command = CASES[case_name]
            if input_name not in frame_counts:
                frame_counts[input_name] = generate_input(directory, input_name, "a.mp4")
            start_s = time.perf_counter()
            completed_process = subprocess.run(
                command, shell=True, cwd=directory, env=environment, capture_output=True, text=True
            )
            elapsed_s = time.perf_counter() - start_s
            if completed_process.returncode:
                sys.exit(f"{case_name}: {completed_process.stderr}")
            frame_count = frame_counts[input_name]
            fps = frame_count / elapsed_s
            print(f"{case_name:<32}{frame_count:>7} frames{elapsed_s:>7.1f} s{fps:>7.0f} frames/s", flush=True)


if __name__ == "__main__":
    main()
