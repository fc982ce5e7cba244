"""The `export` function: validates its arguments, chooses the output paths, and calls the writers."""

import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from facetrail.core.errors import DamageWarning, UsageError
from facetrail.core.options import PoseFrom, require_type, validate_bool, validate_path
from facetrail.core.output import STDIO_PATH, is_directory_path, open_output
from facetrail.core.rotations import KEYSTONE_MM
from facetrail.core.version import __version__
from facetrail.runner.jobs import get_output_file_format
from facetrail.tables import FORMAT_VERSION, Format
from facetrail.tables.metadata import JsonObject
from facetrail.tables.readers import TableReader
from facetrail.tables.schema import convert_to_batch
from facetrail.tables.writers import WRITERS, write_openface
from facetrail.tools.export import EXPORT_TARGETS, DerivedOutput
from facetrail.tools.export.run_directory import DatasetGuard
from facetrail.tools.export.selection import FilteredTable, Selection, require_pose_reference
from facetrail.tools.export.sources import SourceTables

DEFAULT_SELECTION = Selection()  # all rows, unchanged


class ExportResult(NamedTuple):
    """The outputs of one call of `export`."""

    paths: list[Path]  # the files written; for pts, their directory
    commands: list[str]  # for sendcmd, the ffmpeg command of each file
    is_complete: bool  # whether no table was incomplete, unreadable or missing


def issue_damage_warning(message: str) -> None:
    """Issue `message` as a DamageWarning."""
    warnings.warn(message, DamageWarning, stacklevel=2)


def export(
    source: str | os.PathLike[str],
    to: str,
    output: str | os.PathLike[str] | None = None,
    selection: Selection = DEFAULT_SELECTION,
    *,
    aspect: str | None = None,
    videos: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    on_warning: Callable[[str], None] = issue_damage_warning,
) -> ExportResult:
    """Convert `source`, a table or a run's output directory, to the target `to`, as `facetrail export` does.

    `output` is a file, a directory or "-", and by default the current directory. `selection` filters the rows and
    merges ids. `aspect`, such as "9:16", is the shape of sendcmd's crop. `videos` is the directory that the videos were
    moved to, for pts and coco. `on_warning` gets a message for each table that is incomplete, unreadable or missing.
    Raises UsageError for an invalid argument and, if `source` is one table, InputError if that is invalid.
    """
    if to not in EXPORT_TARGETS:
        raise UsageError(f"--to {to}: use one of {', '.join(EXPORT_TARGETS)}")
    require_type("selection", selection, Selection, "a facetrail.Selection")
    require_type("aspect", aspect, str | None, "a width and a height as text, such as '9:16'")
    require_type("on_warning", on_warning, Callable, "a function")
    overwrite = validate_bool("overwrite", overwrite)
    for name, path in {"output": output, "videos": videos}.items():
        if path is not None:
            validate_path(name, path)
    if aspect and to != DerivedOutput.SENDCMD:
        raise UsageError("--aspect: is valid only with --to sendcmd")
    sources = SourceTables(validate_path("source", source), on_warning)
    people_file = selection.people_file
    if sources.is_directory and people_file and people_file.is_for_any_video and len(sources.table_paths) > 1:
        raise UsageError(f"{selection.people}: needs a video on each line, since ids restart from 0 in each table")

    exporter = _Exporter(sources, selection, output, Path(videos) if videos else None, overwrite)
    commands: list[str] = []
    if to in Format:
        paths = exporter.export_tables(Format(to))
    elif to == DerivedOutput.SENDCMD:
        paths, commands = exporter.export_sendcmd(aspect)
    elif to in (DerivedOutput.PTS, DerivedOutput.COCO):
        paths = [exporter.export_labels(DerivedOutput(to))]
    else:
        paths = [exporter.export_summary(DerivedOutput(to))]
    if people_file and people_file.unmatched_videos and (sources.is_directory or not exporter.has_matched_people):
        sources.report_warning(
            f"{selection.people}: no source table matches the video {min(people_file.unmatched_videos)}"
        )
    return ExportResult(paths, commands, is_complete=not sources.has_warnings)


def _build_metadata(filtered_table: FilteredTable) -> JsonObject:
    """Return the source table's metadata, updated with the selection's options and the current versions.

    It also records the source's facetrail version if that differs, and a non-default `keystone_mm`.
    """
    metadata = filtered_table.metadata.stored | {"format_version": FORMAT_VERSION, "facetrail_version": __version__}
    source_version = filtered_table.metadata.facetrail_version
    if source_version != __version__:
        metadata.setdefault("source_facetrail_version", source_version)
    if filtered_table.table.keystone_mm != KEYSTONE_MM:
        metadata["keystone_mm"] = filtered_table.table.keystone_mm
    return metadata


class _Exporter:
    """Writes the outputs of one call of `export`. Its methods import only the modules that their target needs."""

    def __init__(
        self,
        sources: SourceTables,
        selection: Selection,
        output: str | os.PathLike[str] | None,
        video_directory: Path | None,
        overwrite: bool,
    ) -> None:
        self._sources = sources
        self._selection = selection
        self._video_directory = video_directory
        self._overwrite = overwrite
        self._output_path = Path(output or ".")
        self._has_explicit_output = output is not None
        self._is_output_directory = output is None or is_directory_path(os.fspath(output))
        self._source_directory = sources.path if sources.is_directory else sources.path.parent
        self._dataset_guard = DatasetGuard(sources.path if sources.is_directory else None, sources.table_paths)
        self.has_matched_people = False  # whether the --people file has matched at least one table

    def export_tables(self, table_format: Format) -> list[Path]:
        """Convert each table to `table_format`, and return the paths written.

        Raises UsageError if the source is a directory and the output is not an explicit directory.
        """
        is_output_file = (
            self._output_path == STDIO_PATH or get_output_file_format(self._output_path, table_format) is not None
        )
        if self._sources.is_directory and (is_output_file or not self._has_explicit_output):
            raise UsageError(f"{self._sources.path}: is a directory of tables, so give a directory as -o")
        if is_output_file:
            if not os.path.isfile(self._output_path):  # a table that replaces another adds no rows to a data set
                self._dataset_guard.check_output(self._output_path)
            output_paths = {self._sources.path: self._output_path}
        else:
            output_paths = {
                path: self._choose_table_output_path(path, table_format.extension) for path in self._sources.table_paths
            }

        def convert_table(table: TableReader) -> Path:
            """Write `table` to its output path, and return that."""
            if table_format == Format.OPENFACE:
                require_pose_reference(table)
            filtered_table = self._filter_table(table)
            batches = (convert_to_batch(table.video, rows) for rows in filtered_table.iter_rows())
            metadata = _build_metadata(filtered_table)
            with open_output(output_paths[table.path], self._overwrite, [table.path], table_format.is_text) as file:
                if table_format == Format.OPENFACE:
                    write_from_lens = self._selection.pose_from == PoseFrom.LENS
                    read_from_axis = not table.metadata.are_angles_from_lens
                    write_openface(file, batches, lambda: metadata, write_from_lens, read_from_axis)
                else:
                    WRITERS[table_format](file, batches, lambda: metadata)
            return output_paths[table.path]

        return self._sources.map_tables(convert_table)

    def export_summary(self, target: DerivedOutput) -> Path:
        """Write the measures, blinks or tracks of all tables to one file, and return its path.

        Raises UsageError if the output is an .npz file, or would be read as a run's table.
        """
        from facetrail.tools.export.summaries import build_summary_schema, iter_summary_batches, write_summary

        is_output_file = self._output_path == STDIO_PATH or get_output_file_format(self._output_path, None) is not None
        output_path = self._output_path if is_output_file else self._choose_single_output_path(f".{target}.csv")
        file_format = Format.from_path(output_path)
        if file_format == Format.NPZ:
            raise UsageError(f"-o {output_path}: {target} are written as .csv, .parquet, .json or .jsonl")
        self._dataset_guard.check_output(output_path)
        schema = build_summary_schema(target, include_person=bool(self._selection.people))

        def summarize_table(table: TableReader) -> Iterator[pa.RecordBatch]:
            """Return an iterator over the batches of the summary `target` for `table`."""
            return iter_summary_batches(self._filter_table(table), target, schema)

        with open_output(output_path, self._overwrite, self._sources.table_paths, is_text=True) as file:
            write_summary(file, self._sources.flat_map_tables(summarize_table), schema, file_format)
        return output_path

    def export_labels(self, target: DerivedOutput) -> Path:
        """Write the labels and images of all tables. Return the directory of the .pts files, or the COCO file.

        Raises UsageError if the output is standard output, or would be read as a run's table.
        """
        from facetrail.tools.export.labels import CocoWriter, iter_labeled_frames, write_pts

        if self._output_path == STDIO_PATH:
            raise UsageError(f"--to {target}: writes images too, so give a path as -o")
        if target == DerivedOutput.PTS:
            self._dataset_guard.check_output(self._output_path / "*.pts")
            self._sources.map_tables(
                lambda table: write_pts(
                    self._filter_table(table), self._find_video_path(table), self._output_path, self._overwrite
                )
            )
            return self._output_path
        is_output_file = get_output_file_format(self._output_path, Format.JSON) is not None
        output_path = self._output_path if is_output_file else self._choose_single_output_path(".coco.json")
        self._dataset_guard.check_output(output_path)
        with open_output(output_path, self._overwrite, self._sources.table_paths) as file:
            writer = CocoWriter(output_path, file, self._overwrite, label_outside_points=False)
            labeled_frames = self._sources.flat_map_tables(
                lambda table: iter_labeled_frames(self._filter_table(table), self._find_video_path(table))
            )
            for image_name, rgb, faces in labeled_frames:
                writer.add_image(image_name, rgb, faces)
            writer.finish()
        return output_path

    def export_sendcmd(self, aspect_ratio_text: str | None) -> tuple[list[Path], list[str]]:
        """Write a sendcmd file for each table and selected face. Return their paths and their ffmpeg commands.

        `aspect_ratio_text` is the value of --aspect, such as "9:16". Raises UsageError if it or the output is invalid.
        """
        from facetrail.tools.export.ffmpeg_command import build_ffmpeg_command
        from facetrail.tools.export.sendcmd import compute_crop_trajectory, iter_sendcmd_lines, parse_aspect_ratio

        face_ids: list[int | None] = list(dict.fromkeys(self._selection.faces))
        aspect_ratio = parse_aspect_ratio(aspect_ratio_text) if aspect_ratio_text else None
        if self._output_path == STDIO_PATH or (self._sources.is_directory and not self._has_explicit_output):
            raise UsageError("--to sendcmd: give a directory as -o or, for one table, a file")
        is_output_file = not (self._is_output_directory or self._sources.is_directory)
        if is_output_file:
            if len(face_ids) > 1:
                raise UsageError(
                    f"-o {self._output_path}: each face id needs a separate sendcmd file; "
                    f"for {len(face_ids)} ids, give a directory"
                )
            self._dataset_guard.check_output(self._output_path)
        elif self._sources.is_directory:
            self._dataset_guard.check_output(self._output_path / "*.cmd")
        output_paths = []
        commands = []

        def write_sendcmd_files(table: TableReader) -> None:
            """Write the files of `table`, and append to `output_paths` and `commands`."""
            # All are computed first, so that nothing is written if one face is missing.
            trajectories = [
                compute_crop_trajectory(self._filter_table(table), face_id, aspect_ratio)
                for face_id in face_ids or [None]
            ]
            for trajectory in trajectories:
                output_path = self._output_path
                if not is_output_file:
                    output_path = self._choose_table_output_path(table.path, f".face{trajectory.face_id}.cmd")
                output_paths.append(output_path)
                with open_output(output_path, self._overwrite, [table.path, table.source]) as file:
                    file.writelines(line.encode() for line in iter_sendcmd_lines(trajectory))
                commands.append(build_ffmpeg_command(table, trajectory, output_path))

        self._sources.map_tables(write_sendcmd_files)
        return output_paths, commands

    def _filter_table(self, table: TableReader) -> FilteredTable:
        """Return `table` with the selection applied, and set `has_matched_people` if --people lists one of its ids.

        Raises InputError if the selection needs tracks or a pose reference that `table` lacks or, for a single source
        table, if a selected face id is missing. Raises UsageError for conflicting entries in the --people file.
        """
        if self._selection.pose_from:
            require_pose_reference(table)
        filtered_table = FilteredTable(table, self._selection)
        if filtered_table.people_by_id:
            self.has_matched_people = True
        if not self._sources.is_directory:  # in a directory, another table may have the selected faces
            filtered_table.require_faces()
        return filtered_table

    def _find_video_path(self, table: TableReader) -> Path:
        """Return the path of the video of `table`. Raises UsageError if it does not exist."""
        video_path = Path(self._video_directory, table.video) if self._video_directory else table.source
        if not os.path.exists(video_path):
            raise UsageError(
                f"{table.path}: its video, {video_path}, is needed for the images; if it was moved, give --videos"
            )
        return video_path

    def _choose_single_output_path(self, suffix: str) -> Path:
        """Return the path of the combined output file: the source's name plus `suffix`, in the output directory.

        The name gets the prefix _ if it would be read as a run's table. Raises UsageError if it still would be.
        """
        if not self._sources.is_directory:
            return self._dataset_guard.choose_safe_name(self._output_path / f"{self._sources.path.stem}{suffix}")
        run_directory = self._sources.path.resolve()
        prefix = "_" if self._output_path.resolve().is_relative_to(run_directory) else ""
        return self._dataset_guard.choose_safe_name(self._output_path / f"{prefix}{run_directory.name}{suffix}")

    def _choose_table_output_path(self, table_path: Path, suffix: str) -> Path:
        """Return the output directory joined with the relative `table_path`, with its extension replaced by `suffix`.

        Raises UsageError if the file would be read as a run's table. For a single source table, the prefix _ is tried
        first.
        """
        output_path = self._output_path / table_path.relative_to(self._source_directory).with_suffix(suffix)
        if os.path.realpath(output_path) == os.path.realpath(table_path):
            return output_path  # open_output refuses to replace the input
        if self._sources.is_directory:
            self._dataset_guard.check_output(output_path)
            return output_path
        return self._dataset_guard.choose_safe_name(output_path)
