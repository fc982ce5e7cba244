"""The options that determine a table's contents, and validators for arguments of the Python API.

Importing this module loads no third-party library.
"""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import StrEnum
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from facetrail.core.errors import UsageError

# The lower bound of --min-face. Frames are upscaled to detect small faces, so memory grows with its inverse square.
MIN_FACE_LOWER_BOUND_PX = 12


class NumericOption(NamedTuple):
    """The validation rule of a numeric field of `Options`."""

    field_name: str
    flag_name: str  # on the command line
    number_type: type
    minimum: float


NUMERIC_OPTIONS = (
    NumericOption("min_face_px", "--min-face", float, MIN_FACE_LOWER_BOUND_PX),
    NumericOption("max_faces", "--max-faces", int, 1),
    NumericOption("start_s", "--start", float, 0),
    NumericOption("end_s", "--end", float, 0),
    NumericOption("every", "--every", int, 1),
    NumericOption("focal_px", "--focal-px", float, 1),
    NumericOption("sequence_fps", "--sequence", float, 0.001),
)
BOOLEAN_OPTIONS = ("track", "exact", "smooth")


def validate_bool(argument_name: str, value: object) -> bool:
    """Return `value` as a bool, or raise a UsageError that names `argument_name`.

    Only scalars equal to True or False are accepted. A string is rejected, since "false" is truthy.
    """
    is_scalar = getattr(value, "ndim", 0) == 0
    if not is_scalar or value not in (False, True):
        raise UsageError(f"{argument_name} {value!r}: give True or False")
    return bool(value)


def validate_number(
    argument_name: str, value: Any, number_type: type, minimum: float, maximum: float = math.inf
) -> Any:
    """Return `value` as `number_type`, int or float. Use the result, since Numba accepts no other type.

    Any finite real number from `minimum` to `maximum` is accepted: also a Fraction, a Decimal, PyAV's AVRational and a
    NumPy scalar. Anything else, including a bool, or a non-integer where `number_type` is int, raises a UsageError that
    names `argument_name`.
    """
    float_value = math.nan
    value_text = repr(value)
    if isinstance(value, Real | Decimal) and not isinstance(value, bool):
        with suppress(ArithmeticError, ValueError):  # beyond a float's range, or a denominator of 0
            float_value = float(value)
            value_text = f"{float_value:g}"
    is_in_range = math.isfinite(float_value) and minimum <= float_value <= maximum
    if not is_in_range or (number_type is not float and not float_value.is_integer()):
        expected_type_text = "an integer" if number_type is int else "a number"
        bounds_text = f", {minimum} or more" if maximum == math.inf else f" from {minimum} to {maximum}"
        raise UsageError(f"{argument_name} {value_text}: give {expected_type_text}{bounds_text}")
    return number_type(float_value)


def validate_path(argument_name: str, value: object) -> Path:
    """Return `value`, a str or os.PathLike, as a Path. Otherwise raise a UsageError that names `argument_name`."""
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{argument_name} {value!r}: give a path")
    return Path(value)


def require_type(argument_name: str, value: object, expected_type: Any, description: str) -> None:
    """Raise a UsageError unless `value` is an instance of `expected_type`.

    The message names `argument_name`, and uses `description` as the text for `expected_type`.
    """
    if not isinstance(value, expected_type):
        raise UsageError(f"{argument_name} {value!r}: give {description}")


class PoseFrom(StrEnum):
    """The reference direction of head pose: where a head points when all its angles are zero."""

    LENS = "lens"  # along the line from the head to the lens
    AXIS = "axis"  # along the camera's optical axis


def validate_pose_from(value: object) -> PoseFrom:
    """Return `value` as a PoseFrom, or raise UsageError."""
    if not isinstance(value, str) or value not in list(PoseFrom):
        raise UsageError(f"--pose-from {value!r}: use {' or '.join(PoseFrom)}")
    return PoseFrom(value)


@dataclass(frozen=True)
class Options:
    """The options of inference. An invalid value raises UsageError."""

    track: bool = True  # whether faces are tracked; otherwise every frame is processed independently
    min_face_px: float = 32.0  # the size of the smallest face to detect
    exact: bool = False  # whether the detector and the landmark network run on every frame
    smooth: bool = False  # whether each track is filtered over time
    max_faces: int | None = None  # per frame
    start_s: float | None = None  # inclusive
    end_s: float | None = None  # exclusive
    every: int = 1  # the frame stride: only frames whose index is a multiple of it are processed
    focal_px: float | None = None  # the camera's focal length; None estimates it from the frame size
    pose_from: PoseFrom = PoseFrom.LENS  # the reference direction of the head pose angles
    sequence_fps: float | None = None  # if set, a directory of images is one video at this frame rate

    def __post_init__(self) -> None:
        """Validate the fields, and convert them to built-in types, since NumPy scalars are not JSON-serializable."""
        validated_values: dict[str, object] = {
            name: validate_bool(name, getattr(self, name)) for name in BOOLEAN_OPTIONS
        }
        for field_name, flag_name, number_type, minimum in NUMERIC_OPTIONS:
            value = getattr(self, field_name)
            is_optional = getattr(Options, field_name) is None
            if value is not None or not is_optional:
                validated_values[field_name] = validate_number(flag_name, value, number_type, minimum)
        validated_values["pose_from"] = validate_pose_from(self.pose_from)
        for field_name, value in validated_values.items():
            object.__setattr__(self, field_name, value)
        start_s = self.start_s or 0
        if self.end_s is not None and self.end_s <= start_s:
            raise UsageError(f"--end: {self.end_s:g} s is not after the start, {start_s:g} s")
        if self.smooth and not self.track:
            raise UsageError("--smooth requires tracks, so it can't be combined with --no-track")

    def copy_without_tracking(self) -> Options:
        """Return a copy without tracking and smoothing, for a still image.

        Starting a track has a higher threshold than a single detection, and an image has no later frame to reach it.
        """
        return replace(self, track=False, smooth=False)
