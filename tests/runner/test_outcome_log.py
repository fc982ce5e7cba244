"""The outcome log has each input's latest outcome, from all runs in the output directory."""

import os
from pathlib import Path

import pytest
from pyarrow.json import read_json

from facetrail.runner.outcome_log import OutcomeLog
from facetrail.tables.manifest import JobResult
from support.copy_jobs import make_jobs, run_copy_jobs, write_text_file

pytestmark = pytest.mark.usefixtures("empty_working_directory")


def read_log_rows():
    """Return the rows of the outcome log in out/, as dicts."""
    return read_json("out/_facetrail/outcomes.ndjson").to_pylist()


def test_the_log_is_one_table_with_a_row_for_each_input():
    for path, text in [("in/=1+1.mp4", "video"), ("in/b.mp4", "damaged"), ("in/c.mp4", "raise"), ("other/b.mp4", "B")]:
        write_text_file(path, text)
    run_copy_jobs("in")
    run_copy_jobs("other", "missing.mp4")
    Path("in").rename("moved")
    write_text_file("moved/c.mp4")
    run_copy_jobs("moved")
    rows = read_log_rows()
    rows_by_source = {os.path.relpath(row["source"]): row for row in rows}
    assert len(rows) == 5
    assert {
        source: (row["video"], row["status"], row["frames"], row["faces"]) for source, row in rows_by_source.items()
    } == {
        "moved/=1+1.mp4": ("=1+1.mp4", "done", 1, 2),
        "moved/b.mp4": ("b.mp4", "damaged", 1, 2),
        "moved/c.mp4": ("c.mp4", "done", 1, 2),
        "other/b.mp4": ("b.mp4", "failed", None, None),
        "missing.mp4": ("missing.mp4", "failed", None, None),
    }
    assert "is the table of" in rows_by_source["other/b.mp4"]["reason"]


def test_saving_keeps_the_rows_of_a_concurrent_run():
    Path("out/_facetrail").mkdir(parents=True)
    logs = [OutcomeLog(Path("out")), OutcomeLog(Path("out"))]
    for log, job in zip(logs, make_jobs("a.mp4", "b.mp4"), strict=True):
        log.add_outcome(job, JobResult())
    for log in logs:
        log.save_rows()
    assert [row["video"] for row in read_log_rows()] == ["a.mp4", "b.mp4"]
