"""The manifest that a run stores for each table: its input, its settings, and the result of its job."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from facetrail.core.filenames import list_sequence_images

STATE_DIRECTORY = "_facetrail"  # the subdirectory of an output directory with the manifests, locks and logs
SAMPLE_BYTES = 1 << 16  # the number of bytes that are hashed at each end of an input file


@dataclass(frozen=True)
class JobResult:
    """The result of one job. The field names are stored in manifests."""

    frames: int = 0  # the number of frames processed
    faces: int | None = None  # the number of rows with a face
    damage: str | None = None  # a description of the input's corruption; the table has the decodable frames
    failure: str | None = None  # the error message, if no new table was written
    decoder: str = "cpu"  # or "nvdec"
    remark: str | None = None  # a warning about a table that is complete, but may not be what the user expects
    metadata: dict[str, Any] | None = None  # the table's metadata, if its format can't store it

    @property
    def status(self) -> str:
        """One of "failed", "damaged" and "done"."""
        if self.failure:
            return "failed"
        return "damaged" if self.damage else "done"


@dataclass(frozen=True)
class Manifest:
    """The manifest of one table. The field names are stored. The last two are None until the job has finished."""

    source: str  # the input's absolute path
    size_bytes: int
    modified_ns: int
    sample_hash: str  # identifies a moved input without reading all of it
    settings: dict[str, Any]
    outcome: JobResult | None = None  # the result of the job that wrote the table
    table_hash: str | None = None  # the SHA-256 of the table file

    def is_up_to_date(self, planned_manifest: Manifest) -> bool:
        """Return whether the job of `planned_manifest` would reproduce this table. The input may have been moved."""
        return replace(self, source=planned_manifest.source, outcome=None, table_hash=None) == planned_manifest

    def is_for_source(self, source: Path) -> bool:
        """Return whether `source` has the size and sample hash of this table's input. False if it is unreadable."""
        try:
            size_bytes = sum(path.stat().st_size for path in list_source_files(source))
            return size_bytes == self.size_bytes and compute_sample_hash(source) == self.sample_hash
        except OSError:
            return False


def list_source_files(source: Path) -> list[Path]:
    """Return the files of an input: the images of a directory in frame order, or else `source` itself."""
    return list_sequence_images(source) if source.is_dir() else [source]


def compute_sample_hash(source: Path) -> str:
    """Return the SHA-256 of both ends of a file or, for a directory, of its images' names and sizes and first image."""
    if source.is_dir():
        image_paths = list_source_files(source)
        names_and_sizes = [(path.name, path.stat().st_size) for path in image_paths]
        first_image_hashes = [compute_sample_hash(path) for path in image_paths[:1]]
        return hashlib.sha256(json.dumps([names_and_sizes, first_image_hashes]).encode()).hexdigest()
    with source.open("rb") as file:
        head = file.read(SAMPLE_BYTES)
        file.seek(max(0, source.stat().st_size - SAMPLE_BYTES))
        return hashlib.sha256(head + file.read(SAMPLE_BYTES)).hexdigest()


def compute_table_hash(path: Path) -> str:
    """Return the SHA-256 of the entire file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_state_path(output_directory: Path, table_path: Path, suffix: str) -> Path:
    """Return the path of the state file with `suffix` for `table_path`, which is below `output_directory`.

    The file name is a hash of the table's relative path, so it is identical in every run.
    """
    key = hashlib.sha256(os.fsencode(table_path.relative_to(output_directory))).hexdigest()[:32]
    return output_directory / STATE_DIRECTORY / f"{key}{suffix}"


def find_manifest(table_path: Path) -> Manifest | None:
    """Return the manifest whose hash matches `table_path`, from the nearest ancestor directory, or None."""
    table_path = Path(os.path.abspath(table_path))
    for directory in table_path.parents:
        with suppress(PermissionError):  # a distant ancestor may belong to another user
            manifest = load_manifest(directory, table_path)
            if manifest:
                return manifest
    return None


def load_manifest(output_directory: Path, table_path: Path) -> Manifest | None:
    """Return the manifest in `output_directory` whose hash matches the table, or None if there is no valid one.

    A manifest file may also contain the manifest that it replaces, which is valid until the table is replaced. Raises
    OSError if the manifest file or the table exists but cannot be read.
    """
    if not os.path.isfile(table_path):
        return None
    try:
        latest_fields = json.loads(get_state_path(output_directory, table_path, ".record").read_bytes())
        previous_fields = latest_fields.pop("replaces", None)
        manifests = [_parse_manifest(fields) for fields in (latest_fields, previous_fields) if fields]
    except FileNotFoundError, ValueError, KeyError, TypeError, AttributeError:
        return None
    table_hash = compute_table_hash(table_path)
    return next((manifest for manifest in manifests if manifest.table_hash == table_hash), None)


def _parse_manifest(fields: dict[str, Any]) -> Manifest:
    """Return the manifest with the stored `fields`. Raises ValueError, KeyError or TypeError if they are invalid."""
    if "decoder" not in fields["outcome"]:
        raise ValueError("the manifest has no outcome.decoder key, so it predates the first release")
    return replace(Manifest(**fields), outcome=JobResult(**fields["outcome"]))
