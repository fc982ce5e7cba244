"""Reads the times of a file's frames without decoding them."""

from array import array
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from facetrail.video.container import get_start_time_s, open_stream


class Timeline:
    """Reads the frame times of the seekable file at `path`, and calls `on_progress` for each packet read."""

    def __init__(self, path: Path, on_progress: Callable[[], None]) -> None:
        self._path = path
        self._on_progress = on_progress

    def read_index(self) -> tuple[np.ndarray, bool]:
        """Return the times in seconds (float64 [N]) of the container's index entries, and whether the index is sparse.

        The second value is True for Matroska, whose index lists only keyframes. Entries that an edit list discards are
        omitted. Raises InputError.
        """
        with open_stream(self._path) as (container, stream):
            is_matroska = container.format.name.startswith("matroska")
            if is_matroska:
                with suppress(av.FFmpegError):
                    container.seek(0)  # the first seek loads the cues
            timestamps = array("q", (entry.timestamp for entry in stream.index_entries if not entry.is_discard))
            return _convert_to_seconds(timestamps, container, stream), is_matroska

    def scan_packets(self, end_s: float) -> np.ndarray:
        """Demux the video stream, and return the times in seconds (float64 [N]) of its packets in file order.

        The first packet after `end_s` is the last one included. An FFmpegError ends the scan without an exception.
        Raises InputError if the file cannot be opened.
        """
        timestamps = array("q")
        with open_stream(self._path) as (container, stream):
            end_timestamp = (end_s + get_start_time_s(container)) / float(stream.time_base or 1)
            with suppress(av.FFmpegError):  # decoding reports the corruption
                for packet in container.demux(stream):
                    self._on_progress()
                    timestamp = packet.dts if packet.pts is None else packet.pts
                    if timestamp is None or not packet.size or packet.is_discard:
                        continue
                    timestamps.append(timestamp)
                    if timestamp > end_timestamp:
                        break
            return _convert_to_seconds(timestamps, container, stream)


def _convert_to_seconds(timestamps: array[int], container: InputContainer, stream: VideoStream) -> np.ndarray:
    """Return `timestamps`, in the time base of `stream`, as float64 [N] seconds from the container's start."""
    return np.array(timestamps) * float(stream.time_base or 0) - get_start_time_s(container)
