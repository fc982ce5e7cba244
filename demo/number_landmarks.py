"""Writes docs/landmarks.svg: the default model's mean face, with the index of each landmark."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from facetrail.model.bundle import BUNDLED_MODELS_DIRECTORY

# The first and last landmark index of each contour, and its SVG element. A polygon is closed.
CONTOURS = [
    (0, 16, "polyline"),
    (17, 21, "polyline"),
    (22, 26, "polyline"),
    (27, 30, "polyline"),
    (31, 35, "polyline"),
    (36, 41, "polygon"),
    (42, 47, "polygon"),
    (48, 59, "polygon"),
    (60, 67, "polygon"),
]
LOWER_LIP_INDICES = [55, 56, 57, 58, 59, 65, 66, 67]
INNER_MOUTH_CORNER_INDICES = [60, 64]
SCALE_PX_PER_MM = 4.4
PADDING_PX = 24


def load_mean_face_px() -> np.ndarray:
    """Return the integer positions [68, 2] of the landmarks in the drawing."""
    face_mm = load_file(BUNDLED_MODELS_DIRECTORY / "default/cascade.safetensors")["face_mm"][:68, :2].astype(float)
    # The mouth is opened and its inner corners are moved inward, so that the labels do not overlap.
    face_mm[LOWER_LIP_INDICES, 1] += 4
    face_mm[INNER_MOUTH_CORNER_INDICES, 0] += 3, -3
    return ((face_mm - face_mm.min(0)) * SCALE_PX_PER_MM + PADDING_PX).round().astype(int)


def build_svg(points_px: np.ndarray) -> str:
    """Return an SVG document with the contours of `points_px` [68, 2], and a labeled circle for each point."""
    width, height = points_px.max(0) + PADDING_PX
    font_attributes = 'font-family="sans-serif" font-size="12" text-anchor="middle"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {font_attributes}>']
    for first_index, last_index, tag in CONTOURS:
        coordinates = " ".join(map(str, points_px[first_index : last_index + 1].ravel()))
        lines.append(f'<{tag} fill="none" stroke="#999" points="{coordinates}"/>')
    for index, (x, y) in enumerate(points_px):
        circle = f'<circle cx="{x}" cy="{y}" r="10" fill="#1b5e9e"/>'
        lines.append(f'{circle}<text x="{x}" y="{y + 4}" fill="#fff">{index}</text>')
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/landmarks.svg").write_text(build_svg(load_mean_face_px()))
