"""No command enables a library's telemetry, or starts a Ray head node, which would report its usage."""

import sys

import pytest

from support.commands import DEMO_VIDEO, FACETRAIL_COMMAND, prepend_python_path, run_command, run_facetrail

# A sitecustomize module that logs the telemetry variables whenever a process imports ONNX Runtime.
AUDIT_HOOK_SOURCE = """
import os, sys

def log_telemetry_settings(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        with open(os.environ["AUDIT_LOG_PATH"], "a") as file:
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), os.environ.get("RAY_USAGE_STATS_ENABLED"), file=file)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # so that a failing test sends nothing either

sys.addaudithook(log_telemetry_settings)
"""


@pytest.mark.parametrize(
    "command",
    [
        [*FACETRAIL_COMMAND, "run", DEMO_VIDEO, "-o", "out"],
        [*FACETRAIL_COMMAND, "doctor"],
        [sys.executable, "-c", "import facetrail; facetrail.Tracer(device='cpu')"],
        [sys.executable, "-c", "import facetrail_train.export.bundle"],
    ],
    ids=["run", "doctor", "api", "train"],
)
def test_telemetry_is_disabled_before_onnx_runtime_is_imported(tmp_path, command):
    (tmp_path / "sitecustomize.py").write_text(AUDIT_HOOK_SOURCE)
    log_path = tmp_path / "audit.log"
    environment = prepend_python_path(tmp_path) | {"AUDIT_LOG_PATH": str(log_path), "CUDA_VISIBLE_DEVICES": ""}
    environment = {
        variable: value for variable, value in environment.items() if not variable.startswith(("ORT_", "RAY_"))
    }
    run_command(command, cwd=tmp_path, env=environment)
    assert set(log_path.read_text().splitlines()) == {"1 0"}


def test_ray_head_node_is_never_started(tmp_path):
    stderr = run_facetrail("run", DEMO_VIDEO, "-o", "out", "--ray", "local", cwd=tmp_path, expected_status=2).stderr
    assert b"give a running cluster's address" in stderr
