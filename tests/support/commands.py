"""Runs facetrail, ffmpeg and shell scripts in subprocesses, as a user does."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
DEMO_VIDEO = REPOSITORY_ROOT / "demo/astronaut.mp4"
FACETRAIL_COMMAND = [sys.executable, "-m", "facetrail"]
# An environment whose PATH has the `facetrail` script and the interpreter under test.
FACETRAIL_ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
COMMAND_TIMEOUT_S = 300


def run_command(command, expected_status=0, **subprocess_options):
    """Run `command`, assert its `expected_status` and that it prints no traceback, and return the process."""
    arguments = list(map(str, command))
    process = subprocess.run(arguments, capture_output=True, timeout=COMMAND_TIMEOUT_S, **subprocess_options)
    assert process.returncode == expected_status, process.stderr.decode()
    assert b"Traceback" not in process.stderr, process.stderr.decode()
    return process


def run_facetrail(*arguments, **options):
    """Run facetrail with `arguments`, and return the CompletedProcess. `options` are those of `run_command`."""
    return run_command([*FACETRAIL_COMMAND, *arguments], **options)


def run_ffmpeg(*arguments, **options):
    """Run ffmpeg with `arguments`, and return its standard output. `options` are those of `run_command`."""
    return run_command(["ffmpeg", "-v", "error", *arguments], **options).stdout


def run_shell(script, **options):
    """Run `script` in bash, which stops at the first failure, and return the CompletedProcess."""
    options.setdefault("env", FACETRAIL_ENVIRONMENT)
    return run_command(["bash", "-e", "-o", "pipefail", "-c", script], **options)


def prepend_python_path(directory):
    """Return a copy of the environment with `directory` at the start of PYTHONPATH."""
    entries = filter(None, [str(directory), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(entries)}


def parse_json_lines(text):
    """Return the parsed value of each line of `text`."""
    return [json.loads(line) for line in text.splitlines()]


def read_code_blocks(page):
    """Return (language, code) for each sh or python block of `page`, a Markdown path relative to the repository."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", (REPOSITORY_ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
