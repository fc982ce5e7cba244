"""Reading the list of --files-from."""

from pathlib import Path

import pytest

from facetrail.core.errors import UsageError
from facetrail.runner.input_list import read_input_list

pytestmark = pytest.mark.usefixtures("empty_working_directory")


@pytest.mark.parametrize(
    "content",
    [
        "a b.mp4\né/it's.mov".encode(),
        "a b.mp4\r\n\r\n é/it's.mov \r\n".encode("utf-8-sig"),
        "a b.mp4\r\né/it's.mov\r\n".encode("utf-16"),
        "\ufeffa b.mp4\ré/it's.mov\r".encode("utf-16-be"),
        "'a b.mp4'\n\"é/it's.mov\"\n".encode(),
        "./a b.mp4\0./é/it's.mov\0".encode(),
        "\ufeffa b.mp4\n\ufeffé/it's.mov\n".encode(),
    ],
)
def test_common_encodings_separators_and_quotes_are_read(content):
    Path("list").write_bytes(content)
    assert read_input_list(Path("list")) == [Path("a b.mp4"), Path("é/it's.mov")]


def test_a_listed_name_keeps_bytes_that_are_not_utf8():
    Path("list").write_bytes(b"caf\xe9.mp4\n")
    assert bytes(read_input_list(Path("list"))[0]) == b"caf\xe9.mp4"


@pytest.mark.parametrize(
    ("content", "expected_message"), [(None, "No such"), (b" \r\n", "empty"), (b"\xff\xfea\0b", "not text")]
)
def test_a_missing_empty_or_undecodable_list_is_refused(content, expected_message):
    if content:
        Path("list").write_bytes(content)
    with pytest.raises(UsageError, match=expected_message):
        read_input_list(Path("list"))
