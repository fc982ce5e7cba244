"""The scheme files that a recipe can name."""

import numpy as np
import pytest

from facetrail.core.errors import UsageError
from facetrail.core.schemes import SCHEME_DIRECTORY, list_bundled_schemes, load_scheme


@pytest.mark.parametrize("scheme_name", list_bundled_schemes())
def test_flipping_swaps_the_eyes_and_parts_of_a_scheme(scheme_name):
    scheme = load_scheme(scheme_name)
    flipped_indices = np.array(scheme.flip_indices)
    assert scheme_name.endswith(str(len(scheme)))
    assert sorted(flipped_indices[scheme.right_eye]) == scheme.left_eye
    assert [scheme.points[landmark_index] for landmark_index in scheme.outer_eye_corners] == [
        "right_eye_outer",
        "left_eye_outer",
    ]
    assert sorted(sorted(flipped_indices[part_indices]) for part_indices in scheme.parts.values()) == sorted(
        scheme.parts.values()
    )
    assert sorted(flipped_indices[scheme.distinct]) == scheme.distinct


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "cause"),
    [("left_earlobe", "left_ear", "has no left_earlobe"), ("chin = [20]", "", "parts"), ("[7]", "[21]", "right_eye")],
)
def test_invalid_scheme_error_names_the_file_and_cause(tmp_path, valid_text, invalid_text, cause):
    (tmp_path / "custom.toml").write_text(
        (SCHEME_DIRECTORY / "aflw21.toml").read_text().replace(valid_text, invalid_text)
    )
    with pytest.raises(UsageError, match=f"custom.toml: .*{cause}"):
        load_scheme(str(tmp_path / "custom.toml"))
