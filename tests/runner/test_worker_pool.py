"""The worker pool divides the cores, and a crash, a hang or an exception fails only one input."""

import time
from contextlib import closing
from itertools import count
from pathlib import Path
from unittest import mock

import pytest

from facetrail.core.errors import UsageError
from facetrail.runner.outcome import DiskFullError
from facetrail.runner.pool import WorkerPool, compute_pool_size
from support.copy_jobs import (
    SteppedRun,
    fail_to_load_context,
    make_jobs,
    read_table_texts,
    run_copy_jobs,
    write_text_file,
)

pytestmark = pytest.mark.usefixtures("empty_working_directory")


@pytest.fixture(autouse=True)
def mock_gpu_memory(monkeypatch):
    """Give GPU 0 a memory of 80 GiB, and GPU 1 one of 8 GiB."""
    monkeypatch.setattr("facetrail.runner.pool.get_gpu_memory_bytes", lambda gpu_index: (80, 8)[gpu_index] << 30)


def test_the_pool_size_depends_on_the_cores_and_the_gpu_memory():
    assert compute_pool_size(8, ["cpu"], None) == (8, 8)
    assert compute_pool_size(2, ["cpu"], 4) == (4, 4)
    assert compute_pool_size(8, ["cuda:0"], None) == (16, 1)
    assert compute_pool_size(64, ["cuda:0"], None) == (48, 3)
    assert compute_pool_size(64, ["cuda:1"], None) == (16, 1)  # it has less memory
    assert compute_pool_size(1, ["cuda:0", "cuda:1"], None) == (2, 2)


def test_the_last_job_gets_the_cores_of_the_finished_ones():
    write_text_file("in/long.mp4", "wait for all cores")
    for video_stem in "abcd":
        write_text_file(f"in/{video_stem}.mp4")
    assert run_copy_jobs("in", max_concurrency=4, stall_timeout_s=60)


def test_jobs_share_a_gpu_worker_and_a_crash_in_it_fails_only_one(capsys):
    for video_stem in "abc":
        write_text_file(f"in/{video_stem}.mp4", "pid")
    assert run_copy_jobs("in", max_concurrency=4, devices=["cuda:0"])
    assert len(set(read_table_texts().values())) == 1
    for video_stem in ("slow", "crash", "hang"):
        write_text_file(f"more/{video_stem}.mp4", video_stem)
    assert not run_copy_jobs("more", max_concurrency=4, devices=["cuda:0"], stall_timeout_s=6)
    stderr = capsys.readouterr().err
    assert "crash.mp4: its worker died" in stderr
    assert "hang.mp4: no progress" in stderr
    assert read_table_texts()["slow"] == "slow"


@pytest.mark.parametrize("max_concurrency", [1, 2])
def test_a_crash_or_an_exception_fails_one_input(capsys, max_concurrency):
    for video_stem in ("crash", "raise", "ok"):
        write_text_file(f"in/{video_stem}.mp4", video_stem)
    assert not run_copy_jobs("in", max_concurrency=max_concurrency)
    stderr = capsys.readouterr().err
    assert "in/crash.mp4: its worker died" in stderr
    assert "in/raise.mp4: ValueError: two lines" in stderr
    assert read_table_texts() == {"ok": "ok"}
    assert not list(Path("out").rglob("*.partial"))


def test_a_hang_fails_one_input_and_a_slow_job_does_not_time_out(capsys):
    write_text_file("hang.mp4", "hang")
    write_text_file("slow.mp4", "slow")
    assert not run_copy_jobs("hang.mp4", "slow.mp4", max_concurrency=2, stall_timeout_s=6)
    assert "hang.mp4: no progress for 6 s" in capsys.readouterr().err
    assert read_table_texts() == {"slow": "slow"}
    assert not list(Path("out").rglob("*.partial"))


def load_context_slowly():
    """Block for 100 s, to simulate a worker that hangs while it loads its context."""
    time.sleep(100)


def test_suspended_time_does_not_count_toward_the_stall_timeout():
    pool = WorkerPool([load_context_slowly], stall_timeout_s=60, core_count=1, max_concurrency=1, max_worker_count=1)
    with closing(pool):
        pool.submit_jobs(make_jobs("a.mp4"))
        with mock.patch("facetrail.runner.pool.time") as time_mock:
            time_mock.monotonic.side_effect = count(step=3600)
            assert [*pool.poll_updates(), *pool.poll_updates()] == []


def test_a_model_that_does_not_load_ends_the_run():
    write_text_file("a.mp4")
    with pytest.raises(UsageError, match="bad graph"):
        run_copy_jobs("a.mp4", context_loader=fail_to_load_context)


def test_a_full_disk_ends_the_run_and_keeps_earlier_tables():
    write_text_file("in/a.mp4")
    SteppedRun("in").execute_all_jobs()
    write_text_file("in/a.mp4", "full disk")
    write_text_file("in/b.mp4")
    with pytest.raises(DiskFullError, match="out: No space left"):
        run_copy_jobs("in")
    assert read_table_texts() == {"a": "video"}
    assert not list(Path("out").rglob("*.partial"))
