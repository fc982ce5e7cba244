"""A real Ray cluster of two nodes, on loopback."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow.parquet as pq
import pytest

from facetrail.runner.cluster import compute_actor_slots
from support.commands import (
    DEMO_VIDEO,
    FACETRAIL_COMMAND,
    FACETRAIL_ENVIRONMENT,
    read_code_blocks,
    run_facetrail,
    run_ffmpeg,
    run_shell,
)

HOST = "127.0.0.2"  # Ray would swap 127.0.0.1 for the address on the network

pytestmark = pytest.mark.timeout(300)


class RunningCluster(NamedTuple):
    address: str
    environment: dict[str, str]  # the environment variables that a client needs
    second_node: psutil.Popen


def wait_until(get_value):
    """Poll `get_value` until its result is true, and return that result."""
    while not (value := get_value()):
        time.sleep(0.02)
    return value


@pytest.fixture(scope="module")
def cluster():
    """A running cluster of a head node and a second node, each with one core."""
    with ExitStack() as stack:
        # Not tmp_path, because Ray's Unix sockets need a short path.
        home_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        unlistening_socket = stack.enter_context(socket.socket())
        unlistening_socket.bind(("127.0.0.1", 0))
        with socket.create_server((HOST, 0)) as probe_socket:
            port = probe_socket.getsockname()[1]
        # Even with its statistics off, Ray would report that, and without this file ask which cloud it is in.
        (home_directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        environment = FACETRAIL_ENVIRONMENT | {
            "HOME": str(home_directory),
            "RAY_TMPDIR": str(home_directory),
            "RAY_ADDRESS": f"{HOST}:{port}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}",
        }

        def start_node(node_name, *options):
            """Start a node with the further `ray start` arguments `options`, and return its process when it runs."""
            log_path = home_directory / f"{node_name}.log"
            resource_options = "--num-cpus=1", "--num-gpus=0", "--object-store-memory=80000000"
            command = ["ray", "start", "--block", f"--node-ip-address={HOST}", *resource_options, *options]
            log_file = stack.enter_context(log_path.open("wb"))
            node = psutil.Popen(command, env=environment | {"PYTHONUNBUFFERED": "1"}, stdout=log_file, stderr=log_file)
            stack.callback(kill_process_tree, node)
            wait_until(lambda: node.poll() is not None or "Ray runtime started" in log_path.read_text())
            assert node.poll() is None, log_path.read_text()
            return node

        start_node("head", "--head", f"--port={port}", "--include-dashboard=false")
        address = environment["RAY_ADDRESS"]
        yield RunningCluster(address, environment, start_node("second", f"--address={address}"))


def kill_process_tree(root_process):
    """Send SIGKILL to `root_process` and all its descendants."""
    with suppress(psutil.NoSuchProcess):
        for process in [root_process, *root_process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)


def test_the_recipe_gives_the_same_tables_summary_and_resuming_as_one_machine(
    cluster, finished_run_directory, tmp_path
):
    shutil.copytree(finished_run_directory / "videos", tmp_path / "videos")
    [recipe] = (code for _, code in read_code_blocks("docs/recipes.md") if "--ray" in code)
    stderr = run_shell(recipe, cwd=tmp_path, env=cluster.environment, expected_status=1).stderr.decode()
    assert "2 Ray actors" in stderr
    assert "videos/more/empty.mp4: the file is empty" in stderr
    assert "3 done, 0 skipped, 1 damaged, 1 failed: 94 frames, 130 faces" in stderr
    for table_path in (finished_run_directory / "out").rglob("*.parquet"):
        assert pq.read_table(tmp_path / table_path.relative_to(finished_run_directory)).equals(
            pq.read_table(table_path), check_metadata=True
        )
    assert (
        b"0 done, 3 skipped, 1 damaged"
        in run_shell(recipe, cwd=tmp_path, env=cluster.environment, expected_status=1).stderr
    )
    assert b"0 done, 3 skipped" in run_facetrail("run", "videos", "-o", "out", cwd=tmp_path, expected_status=1).stderr


def test_a_cluster_without_the_requested_device_is_refused(cluster, tmp_path):
    process = run_facetrail(
        "run",
        DEMO_VIDEO,
        "-o",
        tmp_path,
        "--ray",
        cluster.address,
        "--device",
        "cuda",
        env=cluster.environment,
        expected_status=2,
    )
    assert b"no node offers a GPU" in process.stderr


def test_a_missing_token_is_a_usage_error(cluster, tmp_path):
    environment = {variable: value for variable, value in cluster.environment.items() if variable != "RAY_AUTH_TOKEN"}
    process = run_facetrail(
        "run", DEMO_VIDEO, "-o", tmp_path, "--ray", cluster.address, env=environment, expected_status=2
    )
    assert process.stderr.startswith(f"--ray {cluster.address}: ".encode())


def test_sigterm_exits_with_status_143(cluster, tmp_path):
    run_ffmpeg("-stream_loop", 99, "-i", DEMO_VIDEO, "-c", "copy", tmp_path / "a.mp4")
    command = [*FACETRAIL_COMMAND, "run", "a.mp4", "-o", "out", "--ray", cluster.address]
    with subprocess.Popen(command, cwd=tmp_path, env=cluster.environment, stderr=subprocess.PIPE) as facetrail_process:
        wait_until(lambda: b"Ray actors" in facetrail_process.stderr.readline() or facetrail_process.poll() is not None)
        facetrail_process.terminate()
        assert facetrail_process.wait() == 143


@pytest.mark.parametrize("killed_component", ["actor", "node"])  # the node comes last, since it stays dead
def test_a_kill_during_the_run_loses_no_input(cluster, tmp_path, killed_component):
    (tmp_path / "in").mkdir()
    for video_index in range(3):
        run_ffmpeg("-stream_loop", 19, "-i", DEMO_VIDEO, "-c", "copy", tmp_path / f"in/{video_index}.mp4")

    def find_busy_worker():
        """Return a process of the second node that has a video open, or None. The run must not have ended."""
        for process in cluster.second_node.children(recursive=True):
            with suppress(psutil.Error):
                if any(file.path.endswith(".mp4") for file in process.open_files()):
                    return process
        assert facetrail_process.poll() is None, facetrail_process.stderr.read()

    command = [*FACETRAIL_COMMAND, "run", "in", "-o", "out", "--exact", "--ray", cluster.address]
    with subprocess.Popen(
        command, cwd=tmp_path, env=cluster.environment, stderr=subprocess.PIPE, text=True
    ) as facetrail_process:
        actor = wait_until(find_busy_worker).parent()
        if killed_component == "actor":
            os.kill(actor.pid, signal.SIGKILL)
        else:
            kill_process_tree(cluster.second_node)
        stderr = facetrail_process.communicate()[1]
    assert facetrail_process.returncode == 0, stderr
    assert "an actor was lost" in stderr
    assert "3 done, 0 skipped, 0 damaged, 0 failed: 3000 frames" in stderr
    assert pq.read_table(tmp_path / "out").num_rows == 3000
    assert not list(tmp_path.rglob("*.partial"))


def test_each_gpu_or_group_of_cores_is_one_actor_slot():
    def get_slot_resources(device, is_alive=True, **resources):
        """Return the core count and the GPU count of each slot of one node with `resources`."""
        node = {"Alive": is_alive, "NodeID": "a", "NodeManagerHostname": "a", "Resources": resources}
        return [(slot.core_count, slot.gpu_count) for slot in compute_actor_slots([node], device)]

    assert get_slot_resources("auto", CPU=17) == [(5, 0), (6, 0), (6, 0)]
    assert get_slot_resources("auto", CPU=16, GPU=2) == [(8, 1), (8, 1)]
    assert get_slot_resources("cpu", CPU=4, GPU=2) == [(4, 0)]
    assert get_slot_resources("cuda", CPU=4) == []
    assert get_slot_resources("auto") == []
    assert get_slot_resources("auto", is_alive=False, CPU=4) == []
