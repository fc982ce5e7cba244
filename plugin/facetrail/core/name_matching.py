"""Matches the video names in a user's file with those of the inputs, ignoring differences in normalization."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import PureWindowsPath

# The start of a CSV cell that is escaped with a leading apostrophe, since a spreadsheet would evaluate it as a formula.
# Apostrophes before the formula count too, so that escaping is reversible.
FORMULA_PATTERN = r"'* *[=+\-@\t\r]"


def unescape_formula(cell: str) -> str:
    """Return `cell` without the leading apostrophe that escapes a formula, if it has one."""
    return re.sub(f"^'(?={FORMULA_PATTERN})", "", cell)


def normalize_video_name(video_name: str) -> str:
    """Return `video_name` in Unicode form NFC, without surrounding whitespace. Use the result only for comparisons."""
    return unicodedata.normalize("NFC", video_name.strip())


def normalize_video_path(video_name: str) -> str:
    """Return `normalize_video_name(video_name)` as a normalized path with forward slashes.

    Backslashes become slashes, repeated slashes are collapsed, and `.` components and a trailing slash are removed.
    """
    return PureWindowsPath(normalize_video_name(video_name)).as_posix()


def _casefold_video_path(video_name: str) -> str:
    """Return `normalize_video_path(video_name)` case-folded, for case-insensitive comparisons."""
    return normalize_video_path(video_name).casefold()


def match_video_names(listed_names: Collection[str], video_names: Collection[str], ignore_case: bool) -> dict[str, str]:
    """Return a mapping from each of `listed_names` to the element of `video_names` that it refers to.

    Names are compared exactly, then after Unicode normalization, then as normalized paths, and then case-folded if
    `ignore_case` is True: first all of these for the likelier reading of a name's CSV formula escape, then for the
    other. The first comparison with a match is used. A name with no match, or with several in it, is omitted.
    """
    normalizers: list[Callable[[str], str]] = [str, normalize_video_name, normalize_video_path]
    if ignore_case:
        normalizers.append(_casefold_video_path)
    lookup_tables = [defaultdict[str, set[str]](set) for _ in normalizers]
    for normalize, videos_by_key in zip(normalizers, lookup_tables, strict=True):
        for video_name in video_names:
            videos_by_key[normalize(video_name)].add(video_name)
    # In a file with an unescaped formula, nothing was escaped, and an apostrophe is more likely part of the name.
    is_escaped = not any(
        re.match(FORMULA_PATTERN, listed_name) and not listed_name.startswith("'") for listed_name in listed_names
    )
    video_by_listed_name = {}
    for listed_name in listed_names:
        spellings = (
            [unescape_formula(listed_name), listed_name] if is_escaped else [listed_name, unescape_formula(listed_name)]
        )
        candidate_sets = (
            videos_by_key.get(normalize(spelling))
            for spelling in spellings
            for normalize, videos_by_key in zip(normalizers, lookup_tables, strict=True)
        )
        candidates = next(filter(None, candidate_sets), set())
        if len(candidates) == 1:
            [video_by_listed_name[listed_name]] = candidates
    return video_by_listed_name
