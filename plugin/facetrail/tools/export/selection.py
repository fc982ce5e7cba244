"""Filters a table's rows, merges its ids, and smooths or converts its values, as the user's options request."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from facetrail.core.errors import InputError, UsageError
from facetrail.core.options import PoseFrom, validate_bool, validate_number, validate_path, validate_pose_from
from facetrail.core.rotations import convert_pose_reference
from facetrail.core.types import NO_FACE, Rows, filter_faces, get_confidence
from facetrail.tables.metadata import JsonObject
from facetrail.tables.readers import TableReader
from facetrail.tools.export.id_mapping import merge_ids_by_position, select_main_ids
from facetrail.tools.export.people import PeopleFile
from facetrail.tools.export.track_extents import compute_track_extents
from facetrail.track.smoothing import smooth_tracks

MAX_IDS_IN_MESSAGE = 20


@dataclass(frozen=True)
class Selection:
    """The options that choose and transform a table's rows. Invalid values raise UsageError."""

    faces: Sequence[int] = ()  # the ids to keep, as they are after merging; empty keeps all
    min_quality: float | None = None  # drop the faces of a lower quality
    people: str | os.PathLike[str] | None = None  # a CSV file that lists the ids to merge
    by_place: bool = False  # merge by position: consecutive tracks with a similar box center and size get one id
    main: bool = False  # keep only the main face of each shot, as id 0
    smooth: bool = False  # smooth each track, unless the table is smoothed already
    pose_from: PoseFrom | None = None  # the reference to convert the angles to

    def __post_init__(self) -> None:
        """Validate every field, and convert it to a built-in type."""
        if isinstance(self.faces, str | bytes) or not np.iterable(self.faces):
            raise UsageError(f"faces {self.faces!r}: expected a sequence of integer face ids")
        validated_fields: dict[str, object] = {
            name: validate_bool(name, getattr(self, name)) for name in ("by_place", "main", "smooth")
        }
        validated_fields["faces"] = tuple(validate_number("--face", face_id, int, 0) for face_id in self.faces)
        if self.min_quality is not None:
            validated_fields["min_quality"] = validate_number("--min-quality", self.min_quality, float, 0, maximum=1)
        if self.pose_from is not None:
            validated_fields["pose_from"] = validate_pose_from(self.pose_from)
        if self.people is not None:
            validate_path("people", self.people)
        for name, value in validated_fields.items():
            object.__setattr__(self, name, value)
        if [bool(self.people), self.by_place, self.main].count(True) > 1:
            raise UsageError("--people, --by-place and --main are mutually exclusive")

    @cached_property
    def people_file(self) -> PeopleFile | None:
        """The parsed file that `people` names, or None."""
        return PeopleFile(Path(self.people)) if self.people else None


def require_tracks(table: TableReader) -> None:
    """Raise InputError unless each id of `table` follows one face."""
    if table.is_tracked:
        return
    if table.metadata.options.is_tracked is None:
        raise InputError(
            f"{table.path}: does not state whether it was made with --no-track, and an id jumps between positions or "
            "shots; use the table in its run's directory or, if its ids are tracks, add a column track with the value 1"
        )
    raise InputError(f"{table.path}: was made with --no-track, so its ids are not tracks")


def require_pose_reference(table: TableReader) -> None:
    """Raise InputError unless it is known whether the angles of `table` are from the lens or from the axis."""
    if table.metadata.options.pose_from is None:
        raise InputError(
            f"{table.path}: does not state its --pose-from, so its angles can't be converted; use the table in its "
            "run's directory, or add a column pose_from with the value lens (a run's default) or axis"
        )


def build_missing_face_error(table: TableReader, available_ids: list[int], option_name: str = "--face") -> InputError:
    """Return the error that asks the user to give one of `available_ids` with the option `option_name`."""
    if not available_ids:
        return InputError(f"{table.path}: has no face")
    id_list = ", ".join(map(str, available_ids[:MAX_IDS_IN_MESSAGE]))
    if len(available_ids) > MAX_IDS_IN_MESSAGE:
        id_list += ", ..."
    return InputError(f"{table.path}: give {option_name} with one of its ids: {id_list}")


class FilteredTable:
    """A view of a table with a selection applied.

    The constructor raises InputError if the selection needs tracks that the table lacks, or if the --people file is
    inconsistent with the table's ids, and UsageError if that file is invalid.
    """

    def __init__(self, table: TableReader, selection: Selection) -> None:
        self.table = table
        self._selection = selection
        self._new_ids: dict[int, int] = {}  # by stored id; an id that is not listed stays, and NO_FACE drops one
        self.people_by_id: dict[int, str] = {}  # by new id, from the file of --people
        changed_options: JsonObject = {}
        if selection.smooth:
            changed_options["smooth"] = True
        if selection.pose_from:
            changed_options["pose_from"] = selection.pose_from
        if selection.smooth or selection.people or selection.by_place or selection.main:
            require_tracks(table)
            changed_options["track"] = True  # it could not be inferred from merged ids
        self.metadata = table.metadata.override_options(changed_options)  # describes the rows of this view

        if selection.people_file:
            self._new_ids, self.people_by_id = selection.people_file.map_ids(table.video, table.has_sibling)
            self._validate_listed_ids()
        elif selection.by_place:
            self._new_ids = merge_ids_by_position(compute_track_extents(table.iter_rows()))
        elif selection.main:
            extents = compute_track_extents(table.iter_rows())
            main_ids = select_main_ids(extents)
            self._new_ids = {face_id: 0 if face_id in main_ids else NO_FACE for face_id in extents}

    def require_faces(self, option_name: str = "--face") -> None:
        """Raise InputError, which names `option_name`, unless the table has every id in the selection's `faces`."""
        if not self._selection.faces:
            return
        available_ids = {
            self._new_ids.get(face_id, face_id) for face_id in compute_track_extents(self.table.iter_rows())
        }
        if not available_ids.issuperset(self._selection.faces):
            raise build_missing_face_error(self.table, sorted(available_ids - {NO_FACE}), option_name)

    def iter_rows(self) -> Iterator[Rows]:
        """Yield the selected rows, in batches of complete frames. A frame left without faces has a placeholder row.

        Raises InputError if --people assigns two faces of one frame to the same person.
        """
        batches = self.table.iter_rows()
        if self._selection.smooth and not self.table.metadata.options.is_smoothed:
            batches = smooth_tracks(batches)
        for rows in batches:
            if self.metadata.are_angles_from_lens != self.table.metadata.are_angles_from_lens:
                rows = convert_pose_reference(rows, self.metadata.are_angles_from_lens, self.table.keystone_mm)
            if self._new_ids or self._selection.faces or self._selection.min_quality:
                rows = self._filter_rows(rows)
            if self.people_by_id:
                self._require_one_face_per_person(rows)
            yield rows

    def _validate_listed_ids(self) -> None:
        """Raise InputError if --people lists an id that the table lacks, or a new id equals an unlisted stored id."""
        stored_ids = compute_track_extents(self.table.iter_rows()).keys()
        people_path = self._selection.people
        missing_ids = self._new_ids.keys() - stored_ids
        if missing_ids:
            raise InputError(f"{self.table.path}: has no id {min(missing_ids)}, which {people_path} lists")
        colliding_ids = (stored_ids - self._new_ids.keys()) & self.people_by_id.keys()
        if colliding_ids:
            raise InputError(
                f"{self.table.path}: has an id {min(colliding_ids)} already, which collides with a new id; "
                f"add a line for it to {people_path}"
            )

    def _filter_rows(self, rows: Rows) -> Rows:
        """Return `rows` with the new ids, and without the faces that `faces` or `min_quality` excludes."""
        face_ids = np.array([self._new_ids.get(face_id, face_id) for face_id in rows.face_id.tolist()], np.int32)
        keep_mask = ~(get_confidence(rows) < (self._selection.min_quality or 0))  # NaN is kept
        if self._selection.faces:
            keep_mask &= np.isin(face_ids, self._selection.faces)
        return filter_faces(rows._replace(face_id=face_ids), keep_mask)

    def _require_one_face_per_person(self, rows: Rows) -> None:
        """Raise InputError if an id occurs twice in one frame of `rows`, which are sorted by frame and id."""
        duplicate_indices = np.flatnonzero((np.diff(rows.frame) == 0) & (np.diff(rows.face_id) == 0))
        if len(duplicate_indices) > 0:
            person = self.people_by_id[rows.face_id[duplicate_indices[0]]]
            frame_index = rows.frame[duplicate_indices[0]]
            raise InputError(
                f"{self.table.path}: {self._selection.people} gives {person} two faces in frame {frame_index}"
            )
