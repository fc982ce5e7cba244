"""Landmark schemes: the names and groups of a model's landmarks. They are data files, so no count is hard-coded."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

from facetrail.core.errors import UsageError
from facetrail_kernels import MAX_LANDMARKS

SCHEME_DIRECTORY = Path(__file__).parent
PUPIL_NAMES = ["right_pupil", "left_pupil"]
MIN_LANDMARKS = 4
# The minimum length of each list of landmark indices in a scheme.
MIN_INDEX_COUNTS = {"distinct": 4, "outline": 0, "right_eye": 1, "left_eye": 1, "outer_eye_corners": 2}


def _flip_landmark_name(landmark_name: str) -> str:
    """Return `landmark_name` with the words "right" and "left" swapped."""
    opposite_sides = {"right": "left", "left": "right"}
    return "_".join(opposite_sides.get(word, word) for word in landmark_name.split("_"))


@dataclass(frozen=True)
class Scheme:
    """A landmark scheme. The field names are the keys of scheme files and of stored models."""

    name: str
    points: list[str]  # the name of each point; the lists of int below are indices into it
    distinct: list[int]  # the points with a distinctive appearance, to which RANSAC fits the pose
    outline: list[int]  # the points that slide along the silhouette as the head rotates
    right_eye: list[int]  # the points whose mean estimates the right pupil
    left_eye: list[int]
    outer_eye_corners: list[int]  # right, then left
    parts: dict[str, list[int]]  # a partition of the points into named groups
    pupils_added: bool = False  # whether the last two points are pupils, which a table stores apart from x and y

    def __post_init__(self) -> None:
        """Raise ValueError if the fields are inconsistent."""
        point_count = len(self)
        if not MIN_LANDMARKS <= point_count <= MAX_LANDMARKS or len(set(self.points)) < point_count:
            raise ValueError(f"points must have {MIN_LANDMARKS} to {MAX_LANDMARKS} unique names")
        for name in self.points:
            if _flip_landmark_name(name) not in self.points:
                raise ValueError(f"{name} has no {_flip_landmark_name(name)}")
        all_indices = list(range(point_count))
        if sorted(index for group in self.parts.values() for index in group) != all_indices:
            raise ValueError("every point must be in exactly one of the parts")
        for field_name, min_count in MIN_INDEX_COUNTS.items():
            indices = getattr(self, field_name)
            if len(indices) < min_count or not set(indices) <= set(all_indices):
                raise ValueError(f"{field_name} must have {min_count} or more indices from 0 to {point_count - 1}")

    def __len__(self) -> int:
        """Return the number of points, including added pupils."""
        return len(self.points)

    @property
    def landmark_count(self) -> int:
        """The number of points, excluding added pupils."""
        return len(self) - len(PUPIL_NAMES) if self.pupils_added else len(self)

    @property
    def pupil_indices(self) -> list[int]:
        """The indices of the right and the left pupil, or an empty list if the scheme has none."""
        return [self.points.index(name) for name in PUPIL_NAMES if name in self.points]

    def copy_with_pupils(self) -> Scheme:
        """Return the scheme with two pupils appended, each in the part of its eye, unless it has pupils already."""
        if self.pupil_indices:
            return self
        pupil_by_eye_index = {self.right_eye[0]: len(self), self.left_eye[0]: len(self) + 1}
        parts_with_pupils = {
            part_name: point_indices
            + [pupil_by_eye_index[point_index] for point_index in point_indices if point_index in pupil_by_eye_index]
            for part_name, point_indices in self.parts.items()
        }
        return replace(self, points=self.points + PUPIL_NAMES, parts=parts_with_pupils, pupils_added=True)

    @property
    def flip_indices(self) -> list[int]:
        """For each point, the index of its counterpart in a horizontally flipped image."""
        return [self.points.index(_flip_landmark_name(name)) for name in self.points]

    @property
    def rigid_indices(self) -> list[int]:
        """The indices of the landmarks that stay fixed on the head as it rotates: all but the outline."""
        return [index for index in range(self.landmark_count) if index not in self.outline]


def list_bundled_schemes() -> list[str]:
    """Return the sorted names of the bundled schemes."""
    return sorted(path.stem for path in SCHEME_DIRECTORY.glob("*.toml"))


def load_scheme(name_or_path: str) -> Scheme:
    """Return the bundled scheme named `name_or_path`, or else the scheme in the TOML file at that path.

    Raise UsageError if the file is unreadable or is not a valid scheme.
    """
    bundled_names = list_bundled_schemes()
    path = SCHEME_DIRECTORY / f"{name_or_path}.toml" if name_or_path in bundled_names else Path(name_or_path)
    try:
        return Scheme(**tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{name_or_path}: not one of {', '.join(bundled_names)}, nor a scheme file ({error})"
        ) from error


def landmark_groups(scheme: str = "ibug68") -> dict[str, list[int]]:
    """Return the landmark indices of each part of the face in `scheme`. Right and left are the subject's own.

    `scheme` is a bundled scheme's name or a scheme file's path. Raise UsageError if it can't be loaded.
    """
    return load_scheme(scheme).parts
