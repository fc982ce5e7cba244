"""Converts finished tables to other files. Importing this package alone loads no third-party library."""

from enum import StrEnum

from facetrail.tables import Format


class DerivedOutput(StrEnum):
    """An export that is not a table: labels, a summary, or commands for ffmpeg."""

    PTS = "pts"
    COCO = "coco"
    MEASURES = "measures"
    BLINKS = "blinks"
    TRACKS = "tracks"
    SENDCMD = "sendcmd"


# The values of --to.
EXPORT_TARGETS: list[Format | DerivedOutput] = [*Format, *DerivedOutput]
