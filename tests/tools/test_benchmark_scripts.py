"""The scripts in benchmarks/ run and print their results."""

import re
import subprocess
import sys

from support.commands import DEMO_VIDEO, REPOSITORY_ROOT


def run_script(relative_path, *arguments):
    """Run the Python script at `relative_path` in the repository, and return the lines of its standard output."""
    command = [sys.executable, REPOSITORY_ROOT / relative_path, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def test_the_gpu_benchmark_reports_each_target():
    lines = run_script("benchmarks/gpu_targets.py", "--device", "cpu", "--files", "1", "--frames", "6")
    assert sum("(target" in line for line in lines) == 3


def test_a_command_is_timed_beside_decoding_and_encoding():
    case_names = ["decoding and encoding alone", "crop"]
    lines = run_script("benchmarks/ways_in.py", DEMO_VIDEO, *case_names)
    assert [line.split("  ")[0] for line in lines if "500 frames" in line] == case_names


def test_training_is_timed_for_each_network():
    [line] = run_script("benchmarks/training_speed.py", "--recipe", "small", "--steps", "6")
    assert int(re.match(r"network: (\d+) samples/s", line)[1]) > 0
