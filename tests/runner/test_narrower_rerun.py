"""A second run does not drop frames or faces of a table without --overwrite."""

import shutil

import pytest

from support.commands import DEMO_VIDEO, run_facetrail


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The output directory of a run on every second frame of the demo clip."""
    output_directory = tmp_path_factory.mktemp("first_run")
    run_facetrail("run", DEMO_VIDEO, "-o", output_directory, "--every", 2)
    return output_directory


@pytest.fixture
def table_path(first_run, tmp_path):
    """The table in a fresh copy of the first run's output directory."""
    return shutil.copytree(first_run, tmp_path / "out") / "astronaut.mp4.parquet"


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [
        ("--every 2 --end 1", "--end"),
        ("--every 2 --start 1 --smooth --focal-px 900", "--start"),
        ("--every 4 --max-faces 1", "--every and --max-faces"),
        ("--min-face 64", "--min-face"),
        ("--boxes boxes.csv", "--boxes"),
    ],
)
def test_narrower_options_are_refused_by_name(table_path, tmp_path, options, expected_names):
    (tmp_path / "boxes.csv").write_text("frame,x,y,w,h\n0,145,98,148,145\n")
    original_bytes = table_path.read_bytes()
    stderr = run_facetrail(
        "run", DEMO_VIDEO, "-o", table_path.parent, *options.split(), expected_status=1, cwd=tmp_path
    ).stderr.decode()
    assert f"that {expected_names} would drop; use another -o, or --overwrite" in stderr
    assert table_path.read_bytes() == original_bytes


def test_a_refusal_leaves_the_table_a_result_of_the_run(table_path):
    run_facetrail("run", DEMO_VIDEO, "-o", table_path.parent, "--end", 1, expected_status=1)
    assert (
        run_facetrail("export", table_path.parent, "--to", "tracks", "-o", "-", expected_status=0).stdout.count(b"\n")
        == 2
    )


@pytest.mark.parametrize("options", ["--every 2 --end 60", "--min-face 24", "--every 4 --overwrite"])
def test_options_that_drop_nothing_and_overwrite_recompute_the_table(table_path, options):
    assert b"1 done, 0 skipped" in run_facetrail("run", DEMO_VIDEO, "-o", table_path.parent, *options.split()).stderr
