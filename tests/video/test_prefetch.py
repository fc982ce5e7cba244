"""Frames are read ahead of the consumer on a thread, from a file or a pipe."""

import os
import threading

import pytest

from facetrail.video.prefetch import Prefetcher
from facetrail.video.reader import open_video
from support.clips import (
    create_noise_images,
    create_quadrant_image,
    write_clip,
)
from support.decoding import read_all_frames


def test_named_pipe_is_read(tmp_path):
    content = write_clip(tmp_path / "a.mkv", create_noise_images(9)).read_bytes()
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=(content,), daemon=True).start()
    assert len(read_all_frames(tmp_path / "pipe")[1]) == 9


def test_early_exit_joins_the_prefetch_thread(tmp_path):
    path = write_clip(tmp_path / "a.mp4", [create_quadrant_image()] * 100)
    initial_threads = set(threading.enumerate())
    with open_video(path, threads=2) as video:
        next(iter(video))
        assert set(threading.enumerate()) - initial_threads
    assert not set(threading.enumerate()) - initial_threads


def test_prefetcher_buffers_no_more_than_its_depth():
    produced_items = []
    queue_full_event = threading.Event()

    def generate_items():
        """Yield and record integers, and set `queue_full_event` at the third."""
        for item in range(1000):
            produced_items.append(item)
            if len(produced_items) == 3:
                queue_full_event.set()
            yield item

    prefetcher = Prefetcher(generate_items(), depth=3)
    assert queue_full_event.wait(30)
    prefetcher.close()
    assert produced_items == [0, 1, 2]


def test_prefetcher_raises_the_generators_exception():
    prefetcher = Prefetcher((1 / divisor for divisor in [1, 0]), depth=4)
    assert next(prefetcher) == 1
    with pytest.raises(ZeroDivisionError):
        next(prefetcher)
