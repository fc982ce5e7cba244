"""Transcodes a file with the code that writes the outputs of `blur` and `render`, without a model."""

from facetrail.tools.visualization.render import open_transcoder
from facetrail.video.yuv import convert_yuv_to_rgb


def transcode_file(source, output):
    """Transcode `source` to `output`, and return the lists of corruption messages and of notices."""
    damage_messages = []
    notice_messages = []
    with open_transcoder(
        source, output, True, None, lambda fraction: None, damage_messages, notice_messages.append
    ) as (
        video,
        write_frame,
    ):
        for frame in video:
            write_frame(frame, convert_yuv_to_rgb(frame.image))
    return damage_messages, notice_messages
