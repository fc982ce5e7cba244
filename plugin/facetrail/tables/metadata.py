"""A table's metadata, parsed from its stored JSON object, with the default of every key that a table may lack."""

from dataclasses import dataclass
from typing import Any

from facetrail.core.options import PoseFrom
from facetrail.core.rotations import KEYSTONE_MM
from facetrail.tables import FORMAT_VERSION

type JsonObject = dict[str, Any]

PARQUET_METADATA_KEY = b"facetrail"
DEFAULT_LANDMARK_COUNT = 68  # of a table that has neither a face nor a scheme
# The metadata of a run, which always has a source, may omit options that have these values.
RUN_OPTION_DEFAULTS = {"pose_from": PoseFrom.LENS, "track": True}
# The JSON key of each field that is copied unchanged.
OPTION_KEYS = {
    "pose_from": "pose_from",
    "is_tracked": "track",
    "is_smoothed": "smooth",
    "start_s": "start_s",
    "end_s": "end_s",
    "frame_stride": "every",
    "sequence_fps": "sequence_fps",
}
METADATA_KEYS = {
    "format_version": "format_version",
    "facetrail_version": "facetrail_version",
    "source": "source",
    "width": "width",
    "height": "height",
    "pixel_aspect": "pixel_aspect",
    "focal_px": "focal_px",
    "keystone_mm": "keystone_mm",
    "has_timestamps_from_rate": "timestamps_from_rate",
    "frame_count": "frames",
    "is_complete": "complete",
    "damage": "damage",
}


@dataclass(frozen=True)
class TableOptions:
    """The subset of a table's run options that readers need. None means that the option is not stored."""

    stored: JsonObject  # all options, as in the file
    pose_from: str | None = None  # the reference of the angles: "lens" (line of sight) or "axis" (optical axis)
    is_tracked: bool | None = None
    is_smoothed: bool | None = None
    start_s: float | None = None
    end_s: float | None = None
    frame_stride: int = 1
    sequence_fps: float | None = None


@dataclass(frozen=True)
class TableMetadata:
    """The metadata of one table. None means that the key is not stored."""

    stored: JsonObject  # as in the file, unknown keys included; exports copy this
    options: TableOptions
    format_version: int = FORMAT_VERSION
    facetrail_version: str | None = None
    source: str | None = None  # the path of the input video
    width: int | None = None
    height: int | None = None
    pixel_aspect: float = 1
    focal_px: float | None = None
    # The perspective correction between lens and axis angles. The default is valid for a table that is being written.
    # For a table that is being read, use `conventions.find_keystone_mm`.
    keystone_mm: float = KEYSTONE_MM
    landmark_count: int = DEFAULT_LANDMARK_COUNT
    has_timestamps_from_rate: bool = False
    frame_count: int | None = None
    is_complete: bool = True
    damage: str | None = None  # a description of the video's corruption, if the table is incomplete

    @classmethod
    def from_json(cls, stored: JsonObject) -> TableMetadata:
        """Parse the decoded JSON object `stored`, which may be empty."""
        stored_options = stored.get("options", {})
        option_defaults = RUN_OPTION_DEFAULTS if "source" in stored else {}
        options = TableOptions(stored_options, **_extract_fields(option_defaults | stored_options, OPTION_KEYS))
        fields = _extract_fields(stored, METADATA_KEYS)
        fields |= _extract_fields(stored.get("scheme", {}), {"landmark_count": "points"})
        return cls(stored, options, **fields)

    @property
    def are_angles_from_lens(self) -> bool:
        """Whether the angles are relative to the line of sight (the default), and not to the optical axis."""
        return self.options.pose_from in (None, PoseFrom.LENS)

    def has_key(self, key: str) -> bool:
        """Return whether `stored` has the top-level JSON key `key`, such as "frames" for the field `frame_count`."""
        return key in self.stored

    def override_options(self, options: JsonObject) -> TableMetadata:
        """Return this metadata with `options`, given by their JSON keys, added or replaced."""
        if not options:
            return self
        return TableMetadata.from_json(self.stored | {"options": self.options.stored | options})


def _extract_fields(json_object: JsonObject, keys_by_field: dict[str, str]) -> dict[str, Any]:
    """Return the values in `json_object` by field name, for each JSON key in `keys_by_field` that it has."""
    return {field: json_object[key] for field, key in keys_by_field.items() if key in json_object}
