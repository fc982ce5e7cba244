"""Face alignment, from an ROI of a frame to landmarks and a pose: crop, network, rigid pose and regression trees.

Array shapes use N for the number of faces, L for the number of landmarks, S for a crop's side and M for a heatmap's.
A shape is [L, 3]: each landmark's x and y, normalized by the crop's side, and its visibility.
"""
