"""When memory runs out, the message names the input, and no library adds a traceback or a log line."""

import sys

import pytest

from support.commands import DEMO_VIDEO, run_command

# Runs the command line with one function replaced by a network call whose activations exceed the address space.
OUT_OF_MEMORY_SCRIPT = """
import pkgutil, resource, sys
import numpy as np
from facetrail.cli import main
from facetrail.model.backend import load_onnx_network
from facetrail.model.bundle import find_model

network = load_onnx_network(find_model("default").path / "detector.onnx", 1)

def exhaust_memory(*arguments, **keywords):
    images = np.zeros((16, 4096, 4096, 3), np.uint8)
    used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (100 << 20), -1))
    network(images)

owner, _, name = sys.argv.pop(1).rpartition(".")
setattr(pkgutil.resolve_name(owner), name, exhaust_memory)
main()
"""
INFERENCE_FUNCTION = "facetrail.engine.scheduler.Scheduler.execute_requests"
TABLE_READ_FUNCTION = "facetrail.tables.readers.TableReader.iter_rows"


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize(
    ("patched_function", "command", "options"),
    [
        (INFERENCE_FUNCTION, "run", "-o - --format jsonl"),
        (INFERENCE_FUNCTION, "render", "-o a.mp4"),
        (INFERENCE_FUNCTION, "blur", "-o a.mp4"),
        (INFERENCE_FUNCTION, "crop", "-o clips"),
        (TABLE_READ_FUNCTION, "export", "--to measures -o a.csv"),
    ],
)
def test_out_of_memory_message_names_the_input(finished_run_directory, tmp_path, patched_function, command, options):
    source = finished_run_directory / "out/clip.mp4.parquet" if command == "export" else DEMO_VIDEO
    arguments = patched_function, command, source, *options.split()
    stderr = run_command(
        [sys.executable, "-c", OUT_OF_MEMORY_SCRIPT, *arguments], expected_status=1, cwd=tmp_path
    ).stderr.decode()
    assert stderr.removeprefix("Device: cpu\n") == f"{source}: ran out of memory\n"
