"""The processing steps that are not networks, each as a CUDA kernel (`op.cu`) and a Numba equivalent (`cpu.py`).

Array shapes use N for the batch size, L for the number of landmarks and M for a heatmap's side. Normalized coordinates
are divided by the crop's side: 0 is its left or top edge, and 1 its right or bottom edge.
"""

# Limits the points of a scheme, because the CUDA kernel of the trees runs one thread of a block for each.
MAX_LANDMARKS = 256


def check_landmark_count(landmark_count: int) -> None:
    """Raise ValueError if `landmark_count` exceeds MAX_LANDMARKS."""
    if landmark_count > MAX_LANDMARKS:
        raise ValueError(f"{landmark_count} landmarks exceed the limit of {MAX_LANDMARKS}")
