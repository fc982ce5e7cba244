"""The bench command."""

import subprocess
import sys

from facetrail.tools.bench import STEP_NAMES
from support.astronaut import render_astronaut
from support.clips import write_clip


def test_bench_counts_the_frames_and_faces_and_has_a_line_for_every_step(tmp_path):
    write_clip(tmp_path / "a.mp4", [render_astronaut()[0]] * 12)
    command = [sys.executable, "-m", "facetrail", "bench", "--device", "cpu", tmp_path]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "cores of" in lines[0]
    assert lines[1] == "12 frames, 12 faces, decoded by CPU"
    step_lines = lines[6 : 6 + len(STEP_NAMES)]
    assert [line.split()[0] for line in step_lines if not line.endswith("-")] == list(STEP_NAMES)
    assert "device round trips" in lines[-5]
    assert "host time per frame" in lines[-4]
    assert "follower: mean batch size" in lines[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"]
