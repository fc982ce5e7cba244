"""Creates videos from a video and its faces: crops and masked copies. Importing this package loads no library."""

from enum import StrEnum


class CropTarget(StrEnum):
    """The part of a face that a cropped clip shows."""

    FACE = "face"
    MOUTH = "mouth"


class MaskStyle(StrEnum):
    """What replaces the pixels of a masked face."""

    BLUR = "blur"
    FILL = "fill"
