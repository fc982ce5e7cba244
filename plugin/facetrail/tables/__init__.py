"""The table formats, with their readers and writers. Importing this package alone loads no third-party library."""

from enum import StrEnum
from pathlib import Path

FORMAT_VERSION = 2
# Increment this with any change that alters the rows for the same input, model and options. Runs then recompute their
# tables and discard their finished segments. tests/runner/test_results_revision.py detects many such changes.
RESULTS_REVISION = 1


class Format(StrEnum):
    """The file format of a table. The members are in descending order of the information that they preserve."""

    PARQUET = "parquet"
    JSON = "json"
    JSONL = "jsonl"
    NPZ = "npz"
    OPENFACE = "openface"  # the default for the extension .csv
    CSV = "csv"

    @property
    def extension(self) -> str:
        """The file name extension, with its dot."""
        return ".csv" if self == Format.OPENFACE else f".{self}"

    @property
    def has_embedded_metadata(self) -> bool:
        """Whether the file itself stores the table's metadata."""
        return self in (Format.PARQUET, Format.JSON, Format.NPZ)

    @property
    def is_text(self) -> bool:
        """Whether the format is text, as opposed to binary."""
        return self not in (Format.PARQUET, Format.NPZ)

    @staticmethod
    def from_path(path: Path) -> Format | None:
        """Return the first format that has the extension of `path`, or None if there is none."""
        return next((table_format for table_format in Format if path.suffix.lower() == table_format.extension), None)
