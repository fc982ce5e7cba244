"""Reads the CSV file of --people, which lists the ids that belong to one person."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from facetrail.core.errors import UsageError
from facetrail.core.name_matching import match_video_names, normalize_video_path, unescape_formula
from facetrail.core.text_tables import MAX_ID, open_text_table


class PeopleFile:
    """The person of each id, from a CSV with face_id, person and, unless it applies to every table, video."""

    def __init__(self, path: Path) -> None:
        """Read and validate the file at `path`. Raises UsageError."""
        self.path = path
        self._people_by_video = defaultdict[str, dict[int, str]](dict)  # the key "" stands for every video
        first_spellings: dict[str, str] = {}  # of each person, by normalized name
        with open_text_table(path) as (header, _, records):
            column_slices = _find_column_slices(path, header)
            for line_number, cells in records:
                id_text, person, video_name = ("".join(cells[column_slice]) for column_slice in column_slices)
                id_match = re.fullmatch(r"([0-9]{1,9})([.,]0{0,2})?", id_text.strip())
                if not id_match:
                    raise UsageError(
                        f"{path}: line {line_number}: face_id is {id_text!r}, expected a non-negative integer"
                    )
                face_id = int(id_match[1])
                people_by_id = self._people_by_video[video_name if video_name.strip() else ""]
                person = " ".join(unescape_formula(person).split())
                person = first_spellings.setdefault(_normalize_person_name(person), person)
                if person and people_by_id.setdefault(face_id, person) != person:
                    other_person = people_by_id[face_id]
                    raise UsageError(f"{path}: line {line_number}: id {face_id} is both {other_person} and {person}")
        self.unmatched_videos = set(self._people_by_video) - {""}  # `map_ids` removes those that match a table
        # Only names with one normal form can match, so a table is not compared with every listed name.
        self._names_by_normal_form = defaultdict[str, set[str]](set)
        for video_name in self.unmatched_videos:
            for spelling in (video_name, unescape_formula(video_name)):
                self._names_by_normal_form[normalize_video_path(spelling)].add(video_name)

    @property
    def is_for_any_video(self) -> bool:
        """Whether some line has no video, and so applies to every table."""
        return bool(self._people_by_video.get(""))

    def map_ids(self, video_name: str, is_other_video: Callable[[str], bool]) -> tuple[dict[int, int], dict[int, str]]:
        """Return two dicts for `video_name`: the new id by listed id, and the person by new id.

        A person that is an integer up to MAX_ID is itself the new id. Any other person gets the lowest of its ids.
        `is_other_video` returns whether another spelling of `video_name` names a different video. The listed video
        names that match are removed from `unmatched_videos`. Raises UsageError if one id has two persons, or if two
        persons map to the same new id.
        """
        listed_names = self._names_by_normal_form.get(normalize_video_path(video_name), set())
        spellings = listed_names | set(map(unescape_formula, listed_names))
        videos_by_listed_name = match_video_names(
            listed_names, {video_name, *filter(is_other_video, spellings)}, ignore_case=False
        )
        people_by_id: dict[int, str] = {}
        for listed_name in sorted(
            listed_name
            for listed_name, matched_video_name in videos_by_listed_name.items()
            if matched_video_name == video_name
        ):
            self.unmatched_videos.discard(listed_name)
            for face_id, person in self._people_by_video[listed_name].items():
                if people_by_id.setdefault(face_id, person) != person:
                    other_person = people_by_id[face_id]
                    raise UsageError(
                        f"{self.path}: face_id {face_id} of video {video_name} has conflicting person values "
                        f"{other_person!r} and {person!r}"
                    )
        people_by_id = self._people_by_video.get("", {}) | people_by_id
        new_ids_by_person = {person: face_id for face_id, person in sorted(people_by_id.items(), reverse=True)}
        for person in new_ids_by_person:
            if re.fullmatch(r"\d{1,10}", person) and int(person) <= MAX_ID:
                new_ids_by_person[person] = int(person)
        people_by_new_id = {face_id: person for person, face_id in new_ids_by_person.items()}
        if len(people_by_new_id) < len(new_ids_by_person):
            raise UsageError(
                f"{self.path}: two person values of video {video_name} map to the same face_id; "
                "use either only names or only integers in the column person"
            )
        return {face_id: new_ids_by_person[person] for face_id, person in people_by_id.items()}, people_by_new_id


def _find_column_slices(path: Path, header: list[str]) -> list[slice]:
    """Return the slices of a record for face_id, person and video. The last is empty if `header` has no video.

    Raises UsageError, which names `path`, if a required column is missing or a column is duplicated.
    """
    normalized_names = [re.sub(r"[\W_]", "", name.lower()) for name in header]
    indices_by_column = [
        [column_index for column_index, name in enumerate(normalized_names) if name in aliases]
        for aliases in (("faceid", "id"), ("person", "name"), ("video",))
    ]
    if list(map(len, indices_by_column)) not in ([1, 1, 0], [1, 1, 1]):
        raise UsageError(
            f"{path}: needs a header with exactly one face_id column, exactly one person column "
            f"and at most one video column; got: {', '.join(header)[:200]}"
        )
    return [slice(indices[0], indices[0] + 1) if indices else slice(0) for indices in indices_by_column]


def _normalize_person_name(person: str) -> str:
    """Return the form in which names are compared: without case, and without invisible characters such as NUL."""
    visible_text = "".join(filter(str.isprintable, person))
    return unicodedata.normalize("NFKC", visible_text).casefold().strip()
