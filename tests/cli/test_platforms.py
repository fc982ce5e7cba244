"""Simulated platforms: file systems without locks, and Windows."""

import sys
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest

from facetrail.runner.jobs import plan_jobs
from support.commands import DEMO_VIDEO, prepend_python_path, run_command, run_facetrail

# Prints the name of the first library that device selection loads on Windows.
WINDOWS_DRIVER_SCRIPT = """
import ctypes, sys, loky, facetrail.core.errors
sys.platform = "win32"
from facetrail.core import devices
ctypes.CDLL = lambda name: sys.exit(print(name))
devices.choose_devices("auto")
"""


@pytest.mark.parametrize("errno_name", ["ENOLCK", "ENOSYS"])
def test_single_run_succeeds_with_a_warning_without_file_locks(tmp_path, errno_name):
    (tmp_path / "sitecustomize.py").write_text(
        f"import errno, fcntl\ndef flock(*_): raise OSError(errno.{errno_name}, 'none')\nfcntl.flock = flock\n"
    )
    environment = prepend_python_path(tmp_path)
    stderr = run_facetrail("run", DEMO_VIDEO, "-o", "out", cwd=tmp_path, env=environment).stderr
    assert b"no locks" in stderr
    assert b"1 done" in stderr
    [manifest_path] = tmp_path.glob("out/_facetrail/*.record")
    manifest_path.with_suffix(".lock").write_text("1")  # as a killed run would leave it
    assert (
        b"1 done" in run_facetrail("run", DEMO_VIDEO, "-o", "out", "--overwrite", cwd=tmp_path, env=environment).stderr
    )


def test_video_names_use_forward_slashes_on_windows():
    inputs = SimpleNamespace(named_paths=[(Path("in"), PureWindowsPath(r"day 1\a.mp4"))])
    assert plan_jobs(inputs, Path("out"), None)[0].video_name == "day 1/a.mp4"


def test_cuda_driver_is_loaded_by_its_windows_name():
    assert run_command([sys.executable, "-c", WINDOWS_DRIVER_SCRIPT]).stdout == b"nvcuda.dll\n"
