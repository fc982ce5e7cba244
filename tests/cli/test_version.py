"""The version of facetrail, and the provenance metadata of a table."""

import importlib.metadata
import json

import pytest

from facetrail import __version__
from support.commands import DEMO_VIDEO, run_facetrail, run_ffmpeg


def test_command_package_and_distribution_versions_match():
    assert run_facetrail("--version").stdout.decode().split()[-1] == __version__
    assert importlib.metadata.version("facetrail") == __version__


@pytest.mark.parametrize("is_piped", [False, True])
def test_metadata_has_the_version_and_the_timestamp_of_time_zero(tmp_path, is_piped):
    video = tmp_path / "offset.mkv"
    run_ffmpeg("-i", DEMO_VIDEO, "-frames:v", 10, "-an", "-output_ts_offset", 12, video)
    output = run_facetrail("run", "-" if is_piped else video, "-o", "-", "--format", "json", input=video.read_bytes())
    table = json.loads(output.stdout)
    assert table["metadata"]["facetrail_version"] == __version__
    assert table["metadata"]["start_time_s"] == pytest.approx(12)
    assert table["rows"][0]["time_s"] == 0
