"""A second run skips the tables that are up to date, recomputes the others, and keeps unrelated files."""

import json
import os
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from facetrail.core.options import Options, PoseFrom
from facetrail.core.types import BOX_DTYPE
from support.copy_jobs import (
    SETTINGS,
    SteppedRun,
    fail_to_load_context,
    load_copy_context,
    read_table_texts,
    run_copy_jobs,
    write_text_file,
)

pytestmark = pytest.mark.usefixtures("empty_working_directory")


def run_and_count_jobs(**run_arguments):
    """Run the input a.mp4, and return the number of executed jobs: 0 if its table was up to date, and otherwise 1."""
    return len(SteppedRun("a.mp4", **run_arguments).execute_all_jobs())


def test_moved_inputs_are_skipped_and_changed_inputs_or_settings_are_recomputed(capsys):
    write_text_file("in/a.mp4")
    write_text_file("in/b.mp4")
    assert run_copy_jobs("in", max_concurrency=2)
    Path("in").rename("moved")
    assert run_copy_jobs("moved", context_loader=fail_to_load_context)
    write_text_file("moved/a.mp4", "longer video")
    assert run_copy_jobs("moved")
    assert "1 done, 1 skipped, 0 damaged, 0 failed: 1 frames, 2 faces" in capsys.readouterr().err
    assert read_table_texts() == {"a": "longer video", "b": "video"}
    untracked_settings = replace(SETTINGS, options=Options(track=False))
    other_model_settings = replace(untracked_settings, model=replace(SETTINGS.model, hash="4"))
    for settings in (untracked_settings, other_model_settings):
        assert run_copy_jobs("moved", settings=settings)
        assert "2 done" in capsys.readouterr().err


def test_unrelated_files_are_replaced_only_with_overwrite(capsys):
    write_text_file("siteA/zoom.mp4", "A")
    write_text_file("siteB/zoom.mp4", "B")
    write_text_file("out/zoom.mp4.parquet", "unrelated")
    assert not run_copy_jobs("siteA")
    assert read_table_texts() == {"zoom": "unrelated"}
    assert run_copy_jobs("siteA", overwrite=True)
    assert not run_copy_jobs("siteB")
    assert "is the table of" in capsys.readouterr().err
    assert read_table_texts() == {"zoom": "A"}
    write_text_file("out/zoom.mp4.parquet", "edited")
    assert not run_copy_jobs("siteA")
    assert read_table_texts() == {"zoom": "edited"}


def test_a_damaged_input_keeps_its_table_and_is_reported_again(capsys):
    write_text_file("a.mp4", "damaged")
    for context_loader in (load_copy_context, fail_to_load_context):
        assert not run_copy_jobs("a.mp4", context_loader=context_loader)
        assert "a.mp4: damaged (cut short)" in capsys.readouterr().err
    assert read_table_texts() == {"a": "damaged"}


@pytest.mark.parametrize("rename_count", [0, 1])
def test_a_kill_while_a_table_is_replaced_leaves_the_old_one_and_resumes(rename_count):
    remaining_rename_count = rename_count

    def rename_or_exit(path, target):
        nonlocal remaining_rename_count
        if not remaining_rename_count:
            raise SystemExit
        remaining_rename_count -= 1
        os.replace(path, target)

    write_text_file("a.mp4", "old")
    SteppedRun("a.mp4").execute_all_jobs()
    write_text_file("a.mp4", "newer")
    with (
        closing(SteppedRun("a.mp4")) as killed_run,
        mock.patch.object(Path, "replace", rename_or_exit),
        pytest.raises(SystemExit),
    ):
        killed_run.execute_all_jobs()
    assert read_table_texts() == {"a": "old"}
    SteppedRun("a.mp4").execute_all_jobs()
    assert read_table_texts() == {"a": "newer"}


def test_a_change_of_any_option_or_of_the_boxes_invalidates_a_table():
    write_text_file("a.mp4")
    changed_options = {
        "track": False,
        "min_face_px": 50,
        "smooth": True,
        "max_faces": 1,
        "start_s": 1,
        "end_s": 2,
        "every": 2,
        "focal_px": 900,
        "pose_from": PoseFrom.AXIS,
        "exact": True,
        "sequence_fps": 25,
    }
    assert changed_options.keys() == {field.name for field in fields(Options)}
    option_variants = [
        {"settings": replace(SETTINGS, options=Options(**{option_name: value}))}
        for option_name, value in changed_options.items()
    ]
    box_variants = [
        {"boxes": np.array([(frame_index, 0, (left_px, 0, 9, 9)) for frame_index in (0, 1)], BOX_DTYPE)}
        for left_px in (1, 2)
    ]
    for overrides in option_variants + box_variants:
        Path("out/a.mp4.parquet").unlink(missing_ok=True)
        assert [run_and_count_jobs(**overrides), run_and_count_jobs(**overrides), run_and_count_jobs()] == [1, 0, 1]
    Path("out/a.mp4.parquet").unlink()
    assert [run_and_count_jobs(**overrides) for overrides in box_variants] == [1, 1]


def test_a_change_of_the_decoder_invalidates_a_table():
    write_text_file("a.mp4")
    gpu_settings = replace(SETTINGS, device="cuda:0")
    successive_settings = replace(gpu_settings, nvdec=True), gpu_settings, SETTINGS, replace(SETTINGS, nvdec=True)
    assert [run_and_count_jobs(settings=settings) for settings in successive_settings] == [1, 1, 0, 0]


def test_a_manifest_from_before_the_first_release_is_refused(capsys):
    write_text_file("a.mp4")
    SteppedRun("a.mp4").execute_all_jobs()
    [manifest_path] = Path("out/_facetrail").glob("*.record")
    old_manifest = json.loads(manifest_path.read_text()) | {"outcome": {"frames": 1, "damage": None}}
    manifest_path.write_text(json.dumps(old_manifest))
    assert not run_copy_jobs("a.mp4", context_loader=fail_to_load_context)
    assert "has a record too old to read; use another -o, or --overwrite" in capsys.readouterr().err
