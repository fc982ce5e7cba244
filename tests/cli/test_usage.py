"""Help texts, usage errors, and the imports of the main process."""

import re
import sys

import pytest
import typer
from typer.testing import CliRunner

from facetrail.cli.app import build_app
from support.commands import DEMO_VIDEO, run_command, run_facetrail

COMMAND_NAMES = ["bench", "blur", "crop", "doctor", "eval", "export", "render", "report", "run", "train"]


def test_every_help_text_has_an_example_that_parses():
    group = typer.main.get_command(build_app())
    assert sorted(group.commands) == COMMAND_NAMES
    for command_name, command in group.commands.items():
        help_text = CliRunner().invoke(build_app(), [command_name, "--help"]).output
        [example_arguments] = re.findall(rf"Example: facetrail {command_name}(.*)", help_text)
        assert command.make_context(command_name, example_arguments.split()).args == []


def test_main_process_imports_no_slow_library(tmp_path):
    imports = "import sys, facetrail.cli.app, facetrail.runner.run, facetrail.core.devices, facetrail.runner.input_list"
    script = f"{imports}; facetrail.cli.app.build_app(); print(*sys.modules)"
    module_names = run_command([sys.executable, "-c", script], cwd=tmp_path).stdout.decode().split()
    assert "typer" in module_names
    assert not {"av", "numba", "onnxruntime", "pyarrow", "torch"} & set(module_names)


def test_usage_error_is_one_line(tmp_path):
    process = run_facetrail("run", "a.mp4", "-o", "out", "--device", "tpu", cwd=tmp_path, expected_status=2)
    assert process.stderr == b"--device tpu: use auto, cpu, cuda or cuda:N\n"
    assert not (tmp_path / "out").exists()


def test_min_face_that_would_exhaust_memory_is_rejected(tmp_path):
    process = run_facetrail("run", "a.mp4", "-o", "out", "--min-face", 1, cwd=tmp_path, expected_status=2)
    assert process.stderr == b"--min-face 1: give a number, 12 or more\n"


def test_files_from_is_repeatable_and_boxes_is_not(finished_run_directory, tmp_path):
    for list_name, video in (("a", "clip.mp4"), ("b", "more/faceless.mkv")):
        (tmp_path / list_name).write_text(str(finished_run_directory / "videos" / video))
    assert b"2 done" in run_facetrail("run", "--files-from", "a", "--files-from", "b", "-o", "out", cwd=tmp_path).stderr
    process = run_facetrail(
        "run", DEMO_VIDEO, "--boxes", "a", "--boxes", "b", "-o", "out", cwd=tmp_path, expected_status=2
    )
    assert b"--boxes: give one file" in process.stderr


@pytest.mark.parametrize("command", [("train", "--data", "."), ("eval", "labels.json")], ids=["train", "eval"])
def test_training_without_torch_names_the_extra_to_install(tmp_path, command):
    script = "import sys, facetrail.cli; sys.modules['torch'] = None; facetrail.cli.main()"
    process = run_command([sys.executable, "-c", script, *command, "-o", "new"], cwd=tmp_path, expected_status=2)
    assert process.stderr.decode() == f"{command[0]} needs torch: install facetrail[train]\n"
