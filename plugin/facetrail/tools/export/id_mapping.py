"""Assigns new ids from the tracks' positions and sizes, for --by-place and --main."""

from collections import defaultdict

import numpy as np

from facetrail.tools.export.track_extents import TrackExtent

MAX_CENTER_DISTANCE = 1.0  # between two tracks that are merged, in units of the larger one's size
MAX_SIZE_RATIO = 2.0  # between two tracks that are merged, and from a shot's top-ranked main track to its others


def merge_ids_by_position(extents: dict[int, TrackExtent]) -> dict[int, int]:
    """Return the new id of each id in `extents`.

    A track takes the id of the nearest track that ended before it at a similar position and size, or keeps its own.
    """
    new_ids = {}
    latest_extents: dict[int, TrackExtent] = {}  # by new id
    for face_id, extent in sorted(extents.items(), key=lambda item: item[1].first_frame):
        relative_distances = {
            new_id: np.linalg.norm(extent.center_px - earlier_extent.center_px)
            / max(extent.size_px, earlier_extent.size_px)
            for new_id, earlier_extent in latest_extents.items()
            if earlier_extent.last_frame < extent.first_frame
            and 1 / MAX_SIZE_RATIO < extent.size_px / earlier_extent.size_px < MAX_SIZE_RATIO
        }
        nearest_id = min(relative_distances, key=relative_distances.__getitem__, default=face_id)
        new_ids[face_id] = nearest_id if relative_distances.get(nearest_id, np.inf) < MAX_CENTER_DISTANCE else face_id
        latest_extents[new_ids[face_id]] = extent
    return new_ids


def select_main_ids(extents: dict[int, TrackExtent]) -> set[int]:
    """Return the ids of the main tracks, chosen greedily in each shot by frame count times area.

    No two main tracks of a shot overlap in time, and each exceeds 1 / MAX_SIZE_RATIO of the first one's size.
    """
    main_extents_by_shot = defaultdict[int, list[TrackExtent]](list)
    main_ids = set()
    for face_id, extent in sorted(extents.items(), key=lambda item: -item[1].frame_count * item[1].size_px ** 2):
        main_extents = main_extents_by_shot[extent.shot]
        has_overlap = any(
            extent.first_frame <= main_extent.last_frame and main_extent.first_frame <= extent.last_frame
            for main_extent in main_extents
        )
        is_large_enough = not main_extents or MAX_SIZE_RATIO * extent.size_px > main_extents[0].size_px
        if is_large_enough and not has_overlap:
            main_extents.append(extent)
            main_ids.add(face_id)
    return main_ids
