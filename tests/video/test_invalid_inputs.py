"""An input that cannot be read is rejected with a message that names it and the cause."""

import os
from pathlib import Path

import pillow_heif
import pytest
from PIL import Image

from support.clips import (
    create_noise_images,
    create_quadrant_image,
    read_packet_spans,
    write_clip,
)
from support.decoding import assert_input_rejected


@pytest.mark.parametrize(
    "filename, content, pattern",
    [
        ("missing.mp4", None, "No such file"),
        ("empty.mp4", b"", "empty"),
        ("text.mp4", b"some notes\n" * 200, "not a video"),
        ("text.jpg", b"some notes\n" * 200, "not a video"),
        ("text.txt", b"some notes\n" * 200, "no video stream"),
    ],
)
def test_non_video_is_rejected_with_a_one_line_message(tmp_path, monkeypatch, filename, content, pattern):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        Path(filename).write_bytes(content)
    assert_input_rejected(tmp_path / filename, f": .*{pattern}")


def test_mp4_without_its_index_is_rejected(tmp_path):
    path = write_clip(tmp_path / "a.mp4", create_noise_images(10))
    os.truncate(path, read_packet_spans(path)[-1][0])
    assert_input_rejected(path, "index is missing")


@pytest.mark.parametrize("suffix", [".heic", ".tif", ".webp"])
def test_truncated_image_is_rejected(tmp_path, suffix):
    pillow_heif.register_heif_opener()
    path = tmp_path / f"a{suffix}"
    Image.fromarray(create_noise_images(1)[0]).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert_input_rejected(path, "damaged")


@pytest.mark.parametrize("image_size_px", [(8200, 8200), (8193, 16), (16, 8193)])
def test_oversized_image_is_rejected(tmp_path, image_size_px):
    Image.new("1", image_size_px).save(tmp_path / "a.png")
    assert_input_rejected(tmp_path / "a.png", "8192x8192")


def test_oversized_video_is_rejected(tmp_path):
    assert_input_rejected(
        write_clip(tmp_path / "a.mkv", [create_quadrant_image(8200, 16)], codec="ffv1"), "8200x16 is over the limit"
    )


PLAYLISTS = {
    "concat": "ffconcat version 1.0\nfile real.ts\n",
    "m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\nreal.ts\n#EXT-X-ENDLIST\n",
    "mpd": '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011" type="static" mediaPresentationDuration="PT1S">'
    '<Period><AdaptationSet contentType="video"><Representation id="0" mimeType="video/mp4" bandwidth="1">'
    "<BaseURL>real.mp4</BaseURL></Representation></AdaptationSet></Period></MPD>",
}


@pytest.mark.parametrize("playlist_format", PLAYLISTS)
def test_playlist_does_not_open_the_files_it_lists(tmp_path, monkeypatch, playlist_format):
    monkeypatch.chdir(tmp_path)
    for filename in ("real.ts", "real.mp4"):
        write_clip(tmp_path / filename, create_noise_images(5))
    for path in (Path("list.mp4"), Path(f"list.{playlist_format}")):
        path.write_text(PLAYLISTS[playlist_format])
        assert_input_rejected(path, "not a video")
