"""The printed and the documented ffmpeg commands do not read standard input, and preserve variable timestamps."""

import re

import av
import numpy as np
import pytest

from facetrail import read_rows
from support.astronaut import render_astronaut
from support.clips import write_clip
from support.commands import read_code_blocks, run_command, run_facetrail, run_shell

TIMES_MS = [40 * frame_index + 15 * (frame_index % 3 == 1) for frame_index in range(12)]


@pytest.fixture
def work_directory(tmp_path):
    """Return a directory with videos/clip.mp4, which has two faces and a variable frame rate."""
    (tmp_path / "videos").mkdir()
    write_clip(
        tmp_path / "videos/clip.mp4", [np.hstack([render_astronaut()[0]] * 2)] * len(TIMES_MS), times_ms=TIMES_MS
    )
    return tmp_path


def test_every_command_that_is_piped_to_a_shell_runs(work_directory):
    run_facetrail("run", "videos", "-o", "out", cwd=work_directory)
    process = run_facetrail(
        "export", "out/clip.mp4.parquet", "--to", "sendcmd", "--face", 0, "--face", 1, cwd=work_directory
    )
    run_command(["bash", "--posix"], input=process.stdout, cwd=work_directory)
    for face_id in (0, 1):
        with av.open(work_directory / f"clip.mp4.face{face_id}.mp4") as video:
            assert [1000 * frame.time for frame in video.decode(video=0)] == pytest.approx(TIMES_MS, abs=0.1)


def test_pipe_recipe_preserves_variable_timestamps(work_directory):
    [recipe] = [code for _, code in read_code_blocks("docs/recipes.md") if "rows.jsonl" in code]
    run_shell(recipe, cwd=work_directory)
    assert 1000 * np.unique(read_rows(work_directory / "rows.jsonl").time_s) == pytest.approx(TIMES_MS, abs=0.1)


def test_every_recipe_sets_nostdin_and_time_base():
    recipes = [code for _, code in read_code_blocks("docs/recipes.md") if re.search(r"\bffmpeg ", code)]
    assert recipes
    for recipe in recipes:
        assert "ffmpeg -nostdin" in recipe
        assert "-enc_time_base" in recipe
