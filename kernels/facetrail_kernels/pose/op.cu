// Rigid pose fitting. Each POSIT iteration takes the depths from the previous pose, so its fit is linear.
// It uses double precision, since the normal equations square the condition number. cpu.py documents the constants.

constexpr int MAX_SUBSETS = 64;
constexpr double FOCAL_LENGTH_NORMALIZED = 3.0;
constexpr double INITIAL_DEPTH_MM = 1e6;
constexpr int POSIT_ITERATIONS = 8;
constexpr int ANNEALING_ITERATIONS = 6;
constexpr double INITIAL_MATCH_SIGMA = 0.16;
constexpr double ANNEALING_RATE = 0.7;
constexpr double NO_MATCH_WEIGHT = 0.003;
constexpr double SUPPORT_SIGMA = 0.05;

using Pose = double[3][4];             // a rotation, and a translation in mm
using NormalEquations = double[4][6];  // the matrix in (x, y, z, 1), and the right-hand sides for u and v

// In coordinates normalized by the crop's side.
struct ImagePoint {
  double u, v;
};

// Sets `pose` to a frontal face on the optical axis, at INITIAL_DEPTH_MM.
__device__ void reset_pose(Pose pose) {
  for (int i = 0; i < 3; ++i) {
    for (int j = 0; j < 4; ++j) pose[i][j] = i == j ? 1.0 : 0.0;
  }
  pose[2][3] = INITIAL_DEPTH_MM;
}

// Returns the dot product of two vectors of three elements.
__device__ double dot(const double* axis, const float* point_mm) {
  return axis[0] * point_mm[0] + axis[1] * point_mm[1] + axis[2] * point_mm[2];
}

// Returns the image position of the model point `point_mm` [3] under `pose`.
__device__ ImagePoint project_point(const Pose pose, const float* point_mm) {
  const double scale = FOCAL_LENGTH_NORMALIZED / fmax(dot(pose[2], point_mm) + pose[2][3], 1.0);
  return ImagePoint{
      0.5 + scale * (dot(pose[0], point_mm) + pose[0][3]), 0.5 + scale * (dot(pose[1], point_mm) + pose[1][3])};
}

// Returns the squared distance from `peak` (x, y, height) to `point`.
__device__ double compute_squared_distance(const float* peak, ImagePoint point) {
  return (peak[0] - point.u) * (peak[0] - point.u) + (peak[1] - point.v) * (peak[1] - point.v);
}

// Adds to `equations` that `point_mm` projects to `observed`, with the perspective correction of the previous `pose`.
__device__ void add_correspondence(
    NormalEquations equations, const Pose pose, const float* point_mm, ImagePoint observed, double weight) {
  const double relative_depth = 1 + dot(pose[2], point_mm) / pose[2][3];
  const double terms[6] = {point_mm[0],
                           point_mm[1],
                           point_mm[2],
                           1.0,
                           (observed.u - 0.5) * relative_depth,
                           (observed.v - 0.5) * relative_depth};
  for (int i = 0; i < 4; ++i) {
    for (int j = 0; j < 6; ++j) equations[i][j] += weight * terms[i] * terms[j];
  }
}

// Sets `pose` to the solution of `equations`, which are overwritten. If they are singular, `pose` is unchanged.
__device__ void solve_pose(NormalEquations equations, Pose pose) {
  const double model_centroid[3] = {
      equations[0][3] / equations[3][3], equations[1][3] / equations[3][3], equations[2][3] / equations[3][3]};
  const double image_centroid[2] = {equations[3][4] / equations[3][3], equations[3][5] / equations[3][3]};
  // Gauss-Jordan elimination. The negated comparisons are also true for NaN.
  for (int pivot = 0; pivot < 4; ++pivot) {
    if (!(equations[pivot][pivot] > 1e-9)) return;
    for (int i = 0; i < 4; ++i) {
      if (i == pivot) continue;
      const double factor = equations[i][pivot] / equations[pivot][pivot];
      for (int j = 0; j < 6; ++j) equations[i][j] -= factor * equations[pivot][j];
    }
  }
  // The scaled rotation's first two rows, and their Gram matrix.
  double u_axis[3], v_axis[3];
  double gram_uu = 0.0, gram_uv = 0.0, gram_vv = 0.0;
  for (int i = 0; i < 3; ++i) {
    u_axis[i] = equations[i][4] / equations[i][i];
    v_axis[i] = equations[i][5] / equations[i][i];
    gram_uu += u_axis[i] * u_axis[i];
    gram_uv += u_axis[i] * v_axis[i];
    gram_vv += v_axis[i] * v_axis[i];
  }
  // The nearest orthonormal rows, by the closed form of the Gram matrix's inverse square root.
  const double root_determinant = sqrt(fmax(gram_uu * gram_vv - gram_uv * gram_uv, 0.0));
  if (!(root_determinant > 1e-12)) return;
  const double root_trace = sqrt(gram_uu + gram_vv + 2 * root_determinant);
  const double scale = root_trace / 2;
  for (int i = 0; i < 3; ++i) {
    pose[0][i] = ((gram_vv + root_determinant) * u_axis[i] - gram_uv * v_axis[i]) / (root_determinant * root_trace);
    pose[1][i] = ((gram_uu + root_determinant) * v_axis[i] - gram_uv * u_axis[i]) / (root_determinant * root_trace);
  }
  for (int i = 0; i < 3; ++i) {  // the third row is their cross product
    const int j = (i + 1) % 3, k = (i + 2) % 3;
    pose[2][i] = pose[0][j] * pose[1][k] - pose[0][k] * pose[1][j];
  }
  for (int i = 0; i < 2; ++i) {
    pose[i][3] = image_centroid[i] / scale -
                 (pose[i][0] * model_centroid[0] + pose[i][1] * model_centroid[1] + pose[i][2] * model_centroid[2]);
  }
  pose[2][3] = FOCAL_LENGTH_NORMALIZED / scale;
}

// Sets `pose` to the softPOSIT fit of `face_mm` [L, 3] to one face's `peaks` [L, peak_count, 3]. Only the landmark
// indices in `subset` [subset_size], which is padded with -1, are used.
__device__ void run_soft_posit(
    const float* peaks, int peak_count, const float* face_mm, const int* subset, int subset_size, Pose pose) {
  reset_pose(pose);
  double sigma = INITIAL_MATCH_SIGMA / ANNEALING_RATE;
  for (int iteration = 0; iteration <= ANNEALING_ITERATIONS; ++iteration, sigma *= ANNEALING_RATE) {
    const double inverse_temperature = iteration != 0 ? 0.5 / (sigma * sigma) : 0.0;
    NormalEquations equations = {};
    for (int i = 0; i < subset_size && subset[i] >= 0; ++i) {
      const int landmark = subset[i];
      const ImagePoint projected = project_point(pose, face_mm + 3 * landmark);
      double total_weight = 0.0, sum_u = 0.0, sum_v = 0.0;
      for (int k = 0; k < peak_count; ++k) {
        const float* peak = peaks + 3 * (landmark * peak_count + k);
        if (!(peak[2] > 0.0f)) continue;
        const double match_weight = peak[2] * exp(-inverse_temperature * compute_squared_distance(peak, projected));
        total_weight += match_weight;
        sum_u += match_weight * peak[0];
        sum_v += match_weight * peak[1];
      }
      if (total_weight > 1e-20) {
        const ImagePoint mean_peak{sum_u / total_weight, sum_v / total_weight};
        const double match_probability = total_weight / (total_weight + NO_MATCH_WEIGHT);
        add_correspondence(equations, pose, face_mm + 3 * landmark, mean_peak, match_probability);
      }
    }
    solve_pose(equations, pose);
  }
}

// Returns the sum of one face's peak heights, each discounted by its distance from its landmark's projection by `pose`.
__device__ double compute_support(
    const Pose pose, const float* peaks, int peak_count, const float* face_mm, int landmark_count) {
  double support = 0.0;
  for (int i = 0; i < landmark_count; ++i) {
    const ImagePoint projected = project_point(pose, face_mm + 3 * i);
    for (int k = 0; k < peak_count; ++k) {
      const float* peak = peaks + 3 * (i * peak_count + k);
      support += peak[2] / (1 + compute_squared_distance(peak, projected) / (SUPPORT_SIGMA * SUPPORT_SIGMA));
    }
  }
  return support;
}

// Copies `pose` to `output_pose` [3, 4], and writes the projection of `face_mm` [L, 3] by it to `projection` [L, 2].
__device__ void store_pose(
    const Pose pose, const float* face_mm, int landmark_count, float* output_pose, float* projection) {
  for (int k = 0; k < 12; ++k) output_pose[k] = (float)pose[k / 4][k % 4];
  for (int i = 0; i < landmark_count; ++i) {
    const ImagePoint projected = project_point(pose, face_mm + 3 * i);
    projection[2 * i] = (float)projected.u;
    projection[2 * i + 1] = (float)projected.v;
  }
}

// Fits a pose to each subset and stores the best supported one. It runs a block per face, and a thread per subset.
extern "C" __global__ void fit_pose_ransac(
    const float* peaks,    // [N, landmark_count, peak_count, 3]
    const float* face_mm,  // [landmark_count, 3]
    const int* subsets,    // [subset_count, subset_size], padded with -1
    int landmark_count,
    int peak_count,
    int subset_count,
    int subset_size,
    float* poses,          // [N, 3, 4]
    float* projections) {  // [N, landmark_count, 2]
  __shared__ double supports[MAX_SUBSETS];
  const long long n = blockIdx.x;
  const int subset_index = threadIdx.x;
  const float* face_peaks = peaks + n * landmark_count * peak_count * 3;
  Pose pose;
  if (subset_index < subset_count) {
    run_soft_posit(face_peaks, peak_count, face_mm, subsets + subset_index * subset_size, subset_size, pose);
    supports[subset_index] = compute_support(pose, face_peaks, peak_count, face_mm, landmark_count);
  }
  __syncthreads();

  if (subset_index >= subset_count) return;
  int best_index = 0;
  for (int i = 1; i < subset_count; ++i) {
    if (supports[i] > supports[best_index]) best_index = i;
  }
  if (subset_index == best_index) {
    store_pose(pose, face_mm, landmark_count, poses + 12 * n, projections + n * landmark_count * 2);
  }
}

// Fits a pose to each face's points by weighted POSIT. It runs a thread per face.
extern "C" __global__ void fit_pose(
    const float* points,   // [face_count, landmark_count, 2]
    const float* weights,  // [face_count, landmark_count]
    const float* face_mm,  // [landmark_count, 3]
    int face_count,
    int landmark_count,
    float* poses,          // [face_count, 3, 4]
    float* projections) {  // [face_count, landmark_count, 2]
  const long long n = blockIdx.x * blockDim.x + threadIdx.x;
  if (n >= face_count) return;
  Pose pose;
  reset_pose(pose);
  for (int iteration = 0; iteration < POSIT_ITERATIONS; ++iteration) {
    NormalEquations equations = {};
    for (int i = 0; i < landmark_count; ++i) {
      const long long point_index = n * landmark_count + i;
      const ImagePoint observed{points[2 * point_index], points[2 * point_index + 1]};
      add_correspondence(equations, pose, face_mm + 3 * i, observed, weights[point_index]);
    }
    solve_pose(equations, pose);
  }
  store_pose(pose, face_mm, landmark_count, poses + 12 * n, projections + n * landmark_count * 2);
}
