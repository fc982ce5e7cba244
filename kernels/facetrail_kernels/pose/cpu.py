"""The pose kernels for the CPU. Each POSIT iteration takes the depths from the previous pose, so its fit is linear.

A pose is [3, 4]: a rotation and a translation in mm. `equations` is float64 [4, 6]: the matrix of the normal equations
in (x, y, z, 1), followed by the right-hand sides for the image coordinates u and v.
"""

import numpy as np

from facetrail_kernels.compilation import jit_cached, jit_internal

# The focal length of the crop's virtual camera, divided by the crop's side.
FOCAL_LENGTH_NORMALIZED = 3.0
# The depth of the initial pose. The first iteration has no depth estimates, and this makes it orthographic.
INITIAL_DEPTH_MM = 1e6
# The number of iterations of weighted POSIT.
POSIT_ITERATIONS = 8
# The number of annealing iterations of softPOSIT, after one that weights the peaks by their height alone.
ANNEALING_ITERATIONS = 6
# The normalized distance from its projected landmark within which a peak matches, in the first annealing iteration.
INITIAL_MATCH_SIGMA = 0.16
# The factor by which each annealing iteration reduces that distance.
ANNEALING_RATE = 0.7
# The weight of the "no match" hypothesis, which a landmark's peaks must exceed for a match probability over 0.5.
NO_MATCH_WEIGHT = 0.003
# The normalized distance from its projected landmark at which a peak's support for a pose is halved.
SUPPORT_SIGMA = 0.05


@jit_internal
def _reset_pose(pose: np.ndarray) -> None:
    """Set `pose` to a frontal face on the optical axis, at INITIAL_DEPTH_MM."""
    pose[:] = 0
    pose[0, 0] = pose[1, 1] = pose[2, 2] = 1
    pose[2, 3] = INITIAL_DEPTH_MM


@jit_internal
def _project_point(pose: np.ndarray, x: float, y: float, z: float) -> tuple[float, float]:
    """Return the normalized image coordinates (u, v) of the model point (x, y, z), in mm, under `pose`."""
    scale = FOCAL_LENGTH_NORMALIZED / max(pose[2, 0] * x + pose[2, 1] * y + pose[2, 2] * z + pose[2, 3], 1.0)
    return (
        0.5 + scale * (pose[0, 0] * x + pose[0, 1] * y + pose[0, 2] * z + pose[0, 3]),
        0.5 + scale * (pose[1, 0] * x + pose[1, 1] * y + pose[1, 2] * z + pose[1, 3]),
    )


@jit_internal
def _add_correspondence(
    equations: np.ndarray, pose: np.ndarray, point_mm: tuple[float, float, float], u: float, v: float, weight: float
) -> None:
    """Add to `equations` the constraint that `point_mm` projects to the normalized (u, v), scaled by `weight`.

    The perspective correction uses the point's depth under `pose`, that of the previous iteration.
    """
    x, y, z = np.float64(point_mm[0]), np.float64(point_mm[1]), np.float64(point_mm[2])
    relative_depth = 1 + (pose[2, 0] * x + pose[2, 1] * y + pose[2, 2] * z) / pose[2, 3]
    terms = (x, y, z, 1.0, (u - 0.5) * relative_depth, (v - 0.5) * relative_depth)
    for i in range(4):
        for j in range(6):
            equations[i, j] += weight * terms[i] * terms[j]


@jit_internal
def _solve_pose(equations: np.ndarray, pose: np.ndarray) -> None:
    """Set `pose` to the solution of `equations`, which are overwritten. If they are singular, `pose` is unchanged."""
    total_weight = equations[3, 3]
    model_centroid = (equations[0, 3] / total_weight, equations[1, 3] / total_weight, equations[2, 3] / total_weight)
    image_centroid = (equations[3, 4] / total_weight, equations[3, 5] / total_weight)
    # Gauss-Jordan elimination. The negated comparisons are also true for NaN.
    for pivot in range(4):
        if not equations[pivot, pivot] > 1e-9:
            return
        for i in range(4):
            if i != pivot:
                factor = equations[i, pivot] / equations[pivot, pivot]
                for j in range(6):
                    equations[i, j] -= factor * equations[pivot, j]

    # Columns 4 and 5 become the scaled rotation's first two rows, u and v. Their Gram matrix is 2 x 2.
    gram_uu, gram_uv, gram_vv = 0.0, 0.0, 0.0
    for i in range(3):
        equations[i, 4] /= equations[i, i]
        equations[i, 5] /= equations[i, i]
        gram_uu += equations[i, 4] ** 2
        gram_uv += equations[i, 4] * equations[i, 5]
        gram_vv += equations[i, 5] ** 2

    # The nearest orthonormal rows, by the closed form of the Gram matrix's inverse square root.
    root_determinant = np.sqrt(max(gram_uu * gram_vv - gram_uv * gram_uv, 0.0))
    if not root_determinant > 1e-12:
        return
    root_trace = np.sqrt(gram_uu + gram_vv + 2 * root_determinant)
    for i in range(3):
        pose[0, i] = ((gram_vv + root_determinant) * equations[i, 4] - gram_uv * equations[i, 5]) / (
            root_determinant * root_trace
        )
        pose[1, i] = ((gram_uu + root_determinant) * equations[i, 5] - gram_uv * equations[i, 4]) / (
            root_determinant * root_trace
        )
    for i in range(3):  # the third row is their cross product
        j, k = (i + 1) % 3, (i + 2) % 3
        pose[2, i] = pose[0, j] * pose[1, k] - pose[0, k] * pose[1, j]

    scale = root_trace / 2
    for i in range(2):
        pose[i, 3] = image_centroid[i] / scale - (
            pose[i, 0] * model_centroid[0] + pose[i, 1] * model_centroid[1] + pose[i, 2] * model_centroid[2]
        )
    pose[2, 3] = FOCAL_LENGTH_NORMALIZED / scale


@jit_internal
def _run_soft_posit(
    peaks: np.ndarray, face_mm: np.ndarray, subset: np.ndarray, equations: np.ndarray, pose: np.ndarray
) -> None:
    """Set `pose` to the softPOSIT fit of `face_mm` [L, 3] to one face's `peaks` [L, P, 3].

    Only the landmark indices in `subset` [K], which is padded with -1, are used. `equations` is scratch.
    """
    _reset_pose(pose)
    for iteration in range(ANNEALING_ITERATIONS + 1):
        inverse_temperature = 0.0
        if iteration > 0:
            inverse_temperature = 0.5 / (INITIAL_MATCH_SIGMA * ANNEALING_RATE ** (iteration - 1)) ** 2
        equations[:] = 0
        for landmark_index in subset:
            if landmark_index < 0:
                break
            point_mm = face_mm[landmark_index, 0], face_mm[landmark_index, 1], face_mm[landmark_index, 2]
            u, v = _project_point(pose, *point_mm)
            total_weight, sum_u, sum_v = 0.0, 0.0, 0.0
            for k in range(peaks.shape[1]):
                peak_u, peak_v, peak_height = (
                    peaks[landmark_index, k, 0],
                    peaks[landmark_index, k, 1],
                    peaks[landmark_index, k, 2],
                )
                if peak_height > 0:
                    match_weight = peak_height * np.exp(-inverse_temperature * ((peak_u - u) ** 2 + (peak_v - v) ** 2))
                    total_weight += match_weight
                    sum_u += match_weight * peak_u
                    sum_v += match_weight * peak_v
            if total_weight > 1e-20:
                mean_u, mean_v = sum_u / total_weight, sum_v / total_weight
                match_probability = total_weight / (total_weight + NO_MATCH_WEIGHT)
                _add_correspondence(equations, pose, point_mm, mean_u, mean_v, match_probability)
        _solve_pose(equations, pose)


@jit_internal
def _store_pose(pose: np.ndarray, face_mm: np.ndarray, output_pose: np.ndarray, projection: np.ndarray) -> None:
    """Copy `pose` to `output_pose`, and write the projection of `face_mm` [L, 3] by it to `projection` [L, 2]."""
    for i in range(12):  # an array assignment would take seconds to compile
        output_pose[i // 4, i % 4] = pose[i // 4, i % 4]
    for i in range(len(face_mm)):
        projection[i, 0], projection[i, 1] = _project_point(pose, face_mm[i, 0], face_mm[i, 1], face_mm[i, 2])


@jit_cached
def fit_pose_ransac(
    peaks: np.ndarray, face_mm: np.ndarray, subsets: np.ndarray, poses: np.ndarray, projections: np.ndarray
) -> None:
    """Fit `face_mm` [L, 3] to `peaks` [N, L, P, 3] once for each of `subsets` [Z, K], and store the best supported fit.

    A pose's support is the sum of all peak heights, each discounted by its distance from its projected landmark. The
    outputs are `poses` [N, 3, 4] and `projections` [N, L, 2].
    """
    equations = np.empty((4, 6))
    pose = np.empty((3, 4))
    for n in range(len(peaks)):
        best_support = -1.0
        for subset in subsets:
            _run_soft_posit(peaks[n], face_mm, subset, equations, pose)
            support = 0.0
            for i in range(len(face_mm)):
                u, v = _project_point(pose, face_mm[i, 0], face_mm[i, 1], face_mm[i, 2])
                for k in range(peaks.shape[2]):
                    squared_distance = (peaks[n, i, k, 0] - u) ** 2 + (peaks[n, i, k, 1] - v) ** 2
                    support += peaks[n, i, k, 2] / (1 + squared_distance / SUPPORT_SIGMA**2)
            if support > best_support:
                best_support = support
                _store_pose(pose, face_mm, poses[n], projections[n])


@jit_cached
def fit_pose(
    points: np.ndarray, weights: np.ndarray, face_mm: np.ndarray, poses: np.ndarray, projections: np.ndarray
) -> None:
    """Fit `face_mm` [L, 3] to `points` [N, L, 2] by POSIT with `weights` [N, L].

    The outputs are `poses` [N, 3, 4] and `projections` [N, L, 2].
    """
    equations = np.empty((4, 6))
    pose = np.empty((3, 4))
    for n in range(len(points)):
        _reset_pose(pose)
        for _ in range(POSIT_ITERATIONS):
            equations[:] = 0
            for i in range(len(face_mm)):
                point_mm = face_mm[i, 0], face_mm[i, 1], face_mm[i, 2]
                _add_correspondence(equations, pose, point_mm, points[n, i, 0], points[n, i, 1], weights[n, i])
            _solve_pose(equations, pose)
        _store_pose(pose, face_mm, poses[n], projections[n])
