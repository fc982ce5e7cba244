"""Writes the demo clip and the sample clip of `facetrail doctor`.

Both show NASA's public-domain portrait of Eileen Collins, from scikit-image. In the demo it translates and rolls.
"""

from pathlib import Path

import av
import cv2
import numpy as np
from skimage.data import astronaut

FRAME_RATE_HZ = 25
DEMO_FRAME_COUNT = 50
DEMO_SIZE_PX = 384
PHOTO_FACE_CENTER_PX = np.array([224.0, 120.0])
DEMO_FACE_CENTER_PX = np.array([192.0, 150.0])  # the mean position of the face in the demo
ZOOM_FACTOR = 1.6
ROLL_AMPLITUDE_DEG = 8
TRANSLATION_AMPLITUDE_PX = np.array([24, 8])
SAMPLE_FRAME_COUNT = 8
SAMPLE_CROP = np.s_[32:192, 144:304]


def render_demo_frame(photo: np.ndarray, phase_rad: float) -> np.ndarray:
    """Return the RGB frame at `phase_rad` of the periodic motion."""
    matrix = cv2.getRotationMatrix2D(tuple(PHOTO_FACE_CENTER_PX), ROLL_AMPLITUDE_DEG * np.sin(phase_rad), ZOOM_FACTOR)
    offset_px = TRANSLATION_AMPLITUDE_PX * [np.cos(phase_rad), np.sin(2 * phase_rad)]
    matrix[:, 2] += DEMO_FACE_CENTER_PX - PHOTO_FACE_CENTER_PX + offset_px
    size_px = DEMO_SIZE_PX, DEMO_SIZE_PX
    return cv2.warpAffine(photo, matrix, size_px, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)


def write_video(path: Path, images: list[np.ndarray]) -> None:
    """Encode the RGB `images` (uint8 [H, W, 3]) as H.264 in `path`."""
    height, width = images[0].shape[:2]
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE_HZ, {"crf": "21"}, width=width, height=height)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())


def main() -> None:
    photo = astronaut()
    demo_directory = Path(__file__).parent
    phases_rad = np.linspace(0, 2 * np.pi, DEMO_FRAME_COUNT, endpoint=False)
    write_video(demo_directory / "astronaut.mp4", [render_demo_frame(photo, phase_rad) for phase_rad in phases_rad])
    sample_path = demo_directory.parent / "plugin/facetrail/tools/sample.mp4"
    write_video(sample_path, [photo[SAMPLE_CROP].copy()] * SAMPLE_FRAME_COUNT)


if __name__ == "__main__":
    main()
