"""The types of jobs, and planning a job and a table path for each input."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self
from uuid import uuid4

import numpy as np

from facetrail.core.errors import UsageError
from facetrail.core.filenames import build_table_path, decode_filename
from facetrail.core.options import Options
from facetrail.core.output import STDIO_PATH
from facetrail.core.types import Segment
from facetrail.model.bundle import ModelBundle
from facetrail.runner.inputs import InputFiles, get_input_name
from facetrail.tables import Format
from facetrail.tables.manifest import get_state_path
from facetrail.video.input_version import InputVersion


@dataclass(frozen=True)
class RunSettings:
    """The settings that all jobs of a run share."""

    model: ModelBundle
    device: str
    options: Options
    nvdec: bool = False  # whether a GPU decodes the codecs that it supports

    @property
    def decoder(self) -> str:
        """The decoder that the run prefers: "nvdec" or "cpu"."""
        return "nvdec" if self.nvdec and self.device != "cpu" else "cpu"


def make_attempt_id() -> str:
    """Return a random id of 32 hexadecimal digits."""
    return uuid4().hex


@dataclass(frozen=True)
class Job:
    """Computes the table of one input. For a long video it is replaced by `SegmentJob`s and then a `StitchJob`."""

    source: Path
    video_name: str  # the value of the table's `video` column
    table_path: Path
    table_format: Format
    output_directory: Path  # contains the state directory
    boxes: np.ndarray | None = field(default=None, compare=False)  # BOX_DTYPE records, which replace the detector
    attempt_id: str = field(default_factory=make_attempt_id)
    input_version: InputVersion | None = field(default=None, compare=False)  # of the source, when the job was claimed

    def get_state_path(self, suffix: str) -> Path:
        """Return the path of the table's file with `suffix` in the state directory."""
        return get_state_path(self.output_directory, self.table_path, suffix)

    @property
    def partial_path(self) -> Path:
        """The file that the worker writes. Each attempt has its own, as a killed run's worker may still be writing."""
        return self.get_state_path(f".{self.attempt_id}.partial")


@dataclass(frozen=True, kw_only=True)
class SegmentJob(Job):
    """Computes one segment of a long video. Its partial file is a segment file, not a table."""

    segment: Segment

    @classmethod
    def from_job(cls, job: Job, segment: Segment) -> Self:
        """Return the job for `segment` of the input of `job`, with a partial file of its own."""
        return cls(**vars(replace(job, attempt_id=make_attempt_id())), segment=segment)


@dataclass(frozen=True, kw_only=True)
class StitchJob(Job):
    """Writes the table of a long video from the files of all its segments."""

    segment_files: Mapping[Segment, Path] = field(compare=False)

    @classmethod
    def from_job(cls, job: Job, segment_files: Mapping[Segment, Path]) -> Self:
        """Return the job that stitches `segment_files` into the partial file of `job`."""
        return cls(**vars(job), segment_files=segment_files)


def get_output_file_format(output: Path, requested_format: Format | None) -> Format | None:
    """Return the table format of `output` if its extension makes it a single file, or None if it is a directory.

    `requested_format` takes precedence among formats with that extension. Raises UsageError if it has another one.
    """
    extension_format = None if os.path.isdir(output) else Format.from_path(output)
    if extension_format is None:
        return None
    if requested_format and requested_format.extension != extension_format.extension:
        raise UsageError(f"-o {output}: is named as {extension_format}, but the requested format is {requested_format}")
    return requested_format or extension_format


def select_shard(jobs: Sequence[Job], shard_spec: str) -> list[Job]:
    """Return the `jobs` in shard I of N, where `shard_spec` is "I/N". Shard N is the same as shard 0.

    A job's shard depends only on a hash of its `video_name`, so it is stable when inputs are added or removed. Raises
    UsageError if `shard_spec` is malformed or out of range.
    """
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", shard_spec)
    shard_index, shard_count = map(int, match.groups()) if match else (0, 0)
    if not shard_count or shard_index > shard_count:
        raise UsageError(f"--shard {shard_spec}: give I/N, with I from 0 to N-1 or from 1 to N")
    selected_jobs = []
    for job in jobs:
        name_hash = int.from_bytes(hashlib.sha256(job.video_name.encode()).digest())
        if name_hash % shard_count == shard_index % shard_count:
            selected_jobs.append(job)
    return selected_jobs


def plan_jobs(inputs: InputFiles, output: Path, requested_format: Format | None) -> list[Job]:
    """Return a job for each of `inputs`, with its table in the directory `output` or as that file. Write nothing.

    Raises UsageError if two inputs map to the same table path, or `requested_format` conflicts with `output`.
    """
    file_format = get_output_file_format(output, requested_format)
    if file_format and len(inputs.named_paths) > 1:
        raise UsageError(f"-o {output}: one file can't hold {len(inputs.named_paths)} inputs; give a directory")
    table_format = file_format or requested_format or Format.PARQUET
    output_directory = output.parent if file_format else output
    jobs_by_table: dict[Path, Job] = {}
    for source, input_name in inputs.named_paths:
        table_path = output if file_format else output / build_table_path(input_name, table_format.extension)
        if table_path in jobs_by_table:
            other_source = jobs_by_table[table_path].source
            raise UsageError(f"{other_source} and {source} would share {table_path}; give a --root that contains both")
        jobs_by_table[table_path] = Job(
            source, decode_filename(input_name.as_posix()), table_path, table_format, output_directory
        )
    return list(jobs_by_table.values())


def plan_stream(
    sources: Sequence[Path], output: Path, requested_format: Format | None, root: Path | None, are_sequences: bool
) -> Job:
    """Return the job of a run whose input or output is `-`. Raise UsageError unless `sources` is a single video."""
    if len(sources) != 1 or (os.path.isdir(sources[0]) and not are_sequences):
        raise UsageError("-: standard input and output support only a single video")
    [source] = sources
    file_format = get_output_file_format(output, requested_format)
    input_name = Path("stdin") if source == STDIO_PATH else get_input_name(source, root)
    table_format = file_format or requested_format or Format.PARQUET
    table_path = (
        output if file_format or output == STDIO_PATH else output / build_table_path(input_name, table_format.extension)
    )
    return Job(source, decode_filename(input_name.as_posix()), table_path, table_format, table_path.parent)
