// One stage of regression trees. `Stage` in __init__.py documents the arrays.

// Returns the square root of the bilinear interpolation of `feature_map` [side, side] at the normalized (x, y).
// The root makes narrow and broad heatmaps comparable. Edge values are replicated.
__device__ float sample_feature_map(const float* feature_map, int side, float x, float y) {
  const float cell_x = fminf(fmaxf(x * side - 0.5f, 0.0f), side - 1.0f);
  const float cell_y = fminf(fmaxf(y * side - 0.5f, 0.0f), side - 1.0f);
  const int left = min((int)cell_x, side - 2), top = min((int)cell_y, side - 2);
  const float* corner = feature_map + top * side + left;
  const float top_value = corner[0] + (corner[1] - corner[0]) * (cell_x - left);
  const float bottom_value = corner[side] + (corner[side + 1] - corner[side]) * (cell_x - left);
  return sqrtf(fmaxf(top_value + (bottom_value - top_value) * (cell_y - top), 0.0f));
}

// Writes `shapes` plus the increments of all trees, with a block per face. Its threads divide the samples, then the
// trees, and then each sums the leaves of one landmark. There are no atomics, so the sums have a fixed order.
extern "C" __global__ void apply_stage(
    const float* feature_maps,  // [N, channel_count, side, side]: one for each landmark, or one for all
    const float* shapes,        // [N, landmark_count, 3]
    const float* pattern,       // [pattern_size, 2]
    const int* sample_pairs,    // [tree_count, split_count, 2]
    const float* thresholds,    // [tree_count, split_count]
    const int* part_starts,     // [parts + 1]
    const int* landmark_parts,  // [landmark_count, 2]
    const float* leaves,        // [tree_count, split_count + 1, max_part_size, 3]
    int landmark_count,
    int channel_count,
    int side,
    int pattern_size,
    int tree_count,
    int split_count,
    int max_part_size,
    float* samples,           // [N, landmark_count * pattern_size], scratch
    int* leaf_indices,        // [N, tree_count], scratch
    float* updated_shapes) {  // [N, landmark_count, 3]
  const long long n = blockIdx.x;
  const int thread = threadIdx.x;
  float* face_samples = samples + n * landmark_count * pattern_size;
  for (int k = thread; k < landmark_count * pattern_size; k += blockDim.x) {
    const int landmark = k / pattern_size;
    const float* feature_map = feature_maps + (n * channel_count + min(landmark, channel_count - 1)) * side * side;
    const float* point = shapes + 3 * (n * landmark_count + landmark);
    const float* offset = pattern + 2 * (k % pattern_size);
    face_samples[k] = sample_feature_map(feature_map, side, point[0] + offset[0], point[1] + offset[1]);
  }
  __syncthreads();

  for (int tree = thread; tree < tree_count; tree += blockDim.x) {
    int node = 0;
    while (node < split_count) {
      const int split = tree * split_count + node;
      const float difference = face_samples[sample_pairs[2 * split]] - face_samples[sample_pairs[2 * split + 1]];
      node = 2 * node + (difference > thresholds[split] ? 2 : 1);
    }
    leaf_indices[n * tree_count + tree] = node - split_count;
  }
  __syncthreads();

  if (thread >= landmark_count) return;
  const int part = landmark_parts[2 * thread], index_in_part = landmark_parts[2 * thread + 1];
  float increment[3] = {};
  for (long long tree = part_starts[part]; tree < part_starts[part + 1]; ++tree) {
    const long long leaf_index = tree * (split_count + 1) + leaf_indices[n * tree_count + tree];
    const float* leaf = leaves + 3 * (leaf_index * max_part_size + index_in_part);
    for (int k = 0; k < 3; ++k) increment[k] += leaf[k];
  }
  const long long point_offset = 3 * (n * landmark_count + thread);
  for (int k = 0; k < 3; ++k) updated_shapes[point_offset + k] = shapes[point_offset + k] + increment[k];
}
