"""Planning jobs: the inputs in directories, roots, the names of tables, and shards."""

from pathlib import Path

import pytest

from facetrail.core.errors import UsageError
from facetrail.runner.inputs import InputFiles
from facetrail.runner.jobs import plan_jobs, select_shard
from facetrail.tables import Format
from support.copy_jobs import make_jobs, write_text_file

pytestmark = pytest.mark.usefixtures("empty_working_directory")


def test_the_output_has_the_input_directory_layout_with_underscores_escaped():
    for relative_path in ("a/clip.mp4", "_b/_DSC1.MOV", "._clip.mp4", ".git/x.mp4", "notes.txt"):
        write_text_file(f"in/{relative_path}")
    inputs = InputFiles([Path("in"), Path("in")])
    jobs = plan_jobs(inputs, Path("out"), Format.JSON)
    assert not inputs.errors
    assert [(job.video_name, str(job.table_path)) for job in jobs] == [
        ("_b/_DSC1.MOV", "out/%5Fb/%5FDSC1.MOV.json"),
        ("a/clip.mp4", "out/a/clip.mp4.json"),
    ]


@pytest.mark.parametrize(
    ("paths", "output", "table_format", "expected_message"),
    [
        (["a/x.mp4", "b/x.mp4"], "out", None, "would share"),
        (["x.mp4", "y.mp4"], "t.json", None, "can't hold 2"),
        (["x.mp4"], "t.json", Format.PARQUET, "named as json"),
        ([], "out", None, "no input"),
    ],
)
def test_impossible_plans_are_refused(paths, output, table_format, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        plan_jobs(InputFiles([Path(path) for path in paths]), Path(output), table_format)


def test_names_are_relative_to_the_root_for_relative_absolute_and_linked_paths():
    for path in ("in/a/x.mp4", "in/b/x.mp4", "in/c/x.mp4", "outside.mp4"):
        write_text_file(path)
    Path("alias").symlink_to("in")
    Path("in/link.mp4").symlink_to("../outside.mp4")
    jobs = make_jobs("in/a", Path("in/b/x.mp4").absolute(), "alias/c/x.mp4", "in/link.mp4", root="in")
    assert [job.video_name for job in jobs] == ["a/x.mp4", "b/x.mp4", "c/x.mp4", "link.mp4"]
    for outside_path in ("outside.mp4", "in/../outside.mp4", "."):
        with pytest.raises(UsageError, match="outside --root"):
            make_jobs("in/a", outside_path, root="in")


def test_escaped_and_truncated_table_names_stay_distinct():
    input_names = ["_a.mp4", "%5Fa.mp4", "%255Fa.mp4", "%a.mp4", "x" * 250 + "1.mp4", "x" * 250 + "2.mp4"]
    table_names = [job.table_path.name for job in make_jobs(*input_names)]
    assert table_names[:4] == ["%5Fa.mp4.parquet", "%255Fa.mp4.parquet", "%25255Fa.mp4.parquet", "%a.mp4.parquet"]
    assert table_names[4] != table_names[5]
    assert (len(table_names[4]), Path(table_names[4]).suffix) == (255, ".parquet")


@pytest.mark.parametrize("first_index", [0, 1])
def test_shards_partition_the_inputs_independently_of_the_other_inputs(first_index):
    jobs = make_jobs(*(f"{shard_index}.mp4" for shard_index in range(60)))
    shards = [select_shard(jobs, f"{shard_index}/3") for shard_index in range(first_index, first_index + 3)]
    assert sorted(job.video_name for shard_jobs in shards for job in shard_jobs) == sorted(
        job.video_name for job in jobs
    )
    assert min(map(len, shards)) > 10
    assert select_shard(jobs[1:], f"{first_index}/3") == [job for job in shards[0] if job != jobs[0]]


@pytest.mark.parametrize("shard_spec", ["4/3", "1/0", "1", "/3", "-1/3", ""])
def test_an_invalid_shard_is_refused(shard_spec):
    with pytest.raises(UsageError, match="give I/N"):
        select_shard([], shard_spec)
