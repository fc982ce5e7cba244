"""The `doctor` command on working and broken installations."""

import os

from facetrail.tools import doctor
from support.commands import prepend_python_path, run_facetrail


def run_doctor(environment, expected_status):
    """Run `facetrail doctor`, and return [status, message] by component."""
    output = run_facetrail("doctor", env=environment, expected_status=expected_status).stdout.decode()
    return {line[:18].strip(): line[18:].split(maxsplit=1) for line in output.splitlines()}


def test_complete_installation_processes_the_sample_clip():
    results_by_component = run_doctor(os.environ | {"CUDA_VISIBLE_DEVICES": ""}, expected_status=0)
    assert {results_by_component[component][0] for component in ("FFmpeg", "torch", "models", "run on cpu")} == {"ok"}
    assert results_by_component["run on cpu"][1].startswith("found the eyes in all 8 frames")


def test_library_that_imports_but_cannot_open_a_video_fails_the_sample_run(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import av; av.open = lambda file, mode: None")
    results_by_component = run_doctor(prepend_python_path(tmp_path), expected_status=1)
    assert results_by_component["FFmpeg"][0] == "ok"
    assert results_by_component["run on cpu"][0] == "FAILED"
    assert "unexpected keyword argument" in results_by_component["run on cpu"][1]


def test_broken_library_is_reported_with_its_reinstall_command(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise OSError('libonnx.so: cannot open')")
    results_by_component = run_doctor(prepend_python_path(tmp_path), expected_status=1)
    assert results_by_component["onnxruntime"] == [
        "FAILED",
        "libonnx.so: cannot open; pip install --force-reinstall onnxruntime",
    ]
    assert results_by_component["run on cpu"][0] == "FAILED"


def test_unusable_gpu_is_reported_with_the_extra_to_install(monkeypatch):
    monkeypatch.setattr(doctor, "get_gpu_count", lambda: 1)
    monkeypatch.setattr(doctor, "get_gpu_unavailable_reason", lambda gpu_index: "install facetrail[cuda12]")
    [gpu_result] = (check_result for check_result in doctor.run_checks() if check_result.component == "GPU")
    assert gpu_result.status == "FAILED"
    assert gpu_result.message == "install facetrail[cuda12]; runs use the CPU"
