// The highest peaks and the centroid of heatmaps. __init__.py and cpu.py document the constants.

constexpr int MAX_HEATMAP_SIDE = 64;
constexpr int THREADS_PER_BLOCK = 128;
constexpr int PEAK_COUNT = 3;
constexpr float MIN_PEAK_HEIGHT = 1e-3f;

struct Peak {
  float height;  // 0 in an empty slot
  int cell_index;
};

// Returns whether `peak` ranks above `other`. A tie goes to the lower index, so the result is independent of threads.
__device__ bool is_higher(Peak peak, Peak other) {
  return peak.height > other.height || (peak.height == other.height && peak.cell_index < other.cell_index);
}

// Inserts `peak` into the sorted `top_peaks` [PEAK_COUNT] if it ranks above the last of them, which is dropped.
__device__ void insert_peak(Peak* top_peaks, Peak peak) {
  int rank = PEAK_COUNT - 1;
  if (!is_higher(peak, top_peaks[rank])) return;
  for (; rank > 0 && is_higher(peak, top_peaks[rank - 1]); --rank) top_peaks[rank] = top_peaks[rank - 1];
  top_peaks[rank] = peak;
}

// Returns the horizontal filter [1, 2, 1] of `heatmap` [side, side] at (x, y), with zero padding.
__device__ float filter_row(const float* heatmap, int side, int x, int y) {
  if (y < 0 || y >= side) return 0.0f;
  const float* cell = heatmap + y * side + x;
  return (x > 0 ? cell[-1] : 0.0f) + 2.0f * cell[0] + (x < side - 1 ? cell[1] : 0.0f);
}

// Returns whether no cell in the 3 x 3 neighborhood of `peak` ranks above it.
__device__ bool is_local_maximum(const float* smoothed, int side, Peak peak) {
  const int x = peak.cell_index % side, y = peak.cell_index / side;
  for (int neighbor_y = max(y - 1, 0); neighbor_y < min(y + 2, side); ++neighbor_y) {
    for (int neighbor_x = max(x - 1, 0); neighbor_x < min(x + 2, side); ++neighbor_x) {
      const int neighbor_index = neighbor_y * side + neighbor_x;
      if (is_higher(Peak{smoothed[neighbor_index], neighbor_index}, peak)) return false;
    }
  }
  return true;
}

// Writes the normalized centroid of the 3 x 3 neighborhood of `peak`, and its height, to `output` [3].
__device__ void write_peak(const float* smoothed, int side, Peak peak, float* output) {
  const int x = peak.cell_index % side, y = peak.cell_index / side;
  float mass = 0.0f, sum_x = 0.0f, sum_y = 0.0f;
  for (int neighbor_y = max(y - 1, 0); neighbor_y < min(y + 2, side); ++neighbor_y) {
    for (int neighbor_x = max(x - 1, 0); neighbor_x < min(x + 2, side); ++neighbor_x) {
      const float value = smoothed[neighbor_y * side + neighbor_x];
      mass += value;
      sum_x += value * neighbor_x;
      sum_y += value * neighbor_y;
    }
  }
  output[0] = (sum_x / mass + 0.5f) / side;
  output[1] = (sum_y / mass + 0.5f) / side;
  output[2] = peak.height;
}

// Writes the peaks and centroid of one heatmap per block. Each thread ranks its cells, and thread 0 merges them.
extern "C" __global__ void find_peaks(
    const float* heatmaps,  // [N * L, side, side]
    int side,
    float* peaks,        // [N * L, PEAK_COUNT, 3], zeroed
    float* centroids) {  // [N * L, 2]
  __shared__ float smoothed[MAX_HEATMAP_SIDE * MAX_HEATMAP_SIDE];
  __shared__ float partial_sums_x[THREADS_PER_BLOCK], partial_sums_y[THREADS_PER_BLOCK];
  __shared__ Peak top_peaks[THREADS_PER_BLOCK][PEAK_COUNT];
  const long long n = blockIdx.x;
  const int thread = threadIdx.x;
  const int cell_count = side * side;
  const float* heatmap = heatmaps + n * cell_count;

  float sum_x = 0.0f, sum_y = 0.0f;
  for (int cell_index = thread; cell_index < cell_count; cell_index += THREADS_PER_BLOCK) {
    const int x = cell_index % side, y = cell_index / side;
    sum_x += heatmap[cell_index] * x;
    sum_y += heatmap[cell_index] * y;
    const float weighted_sum = filter_row(heatmap, side, x, y - 1) + 2.0f * filter_row(heatmap, side, x, y) +
                               filter_row(heatmap, side, x, y + 1);
    smoothed[cell_index] = weighted_sum / 16;
  }
  partial_sums_x[thread] = sum_x;
  partial_sums_y[thread] = sum_y;
  __syncthreads();

  for (int rank = 0; rank < PEAK_COUNT; ++rank) top_peaks[thread][rank] = Peak{0.0f, 0};
  for (int cell_index = thread; cell_index < cell_count; cell_index += THREADS_PER_BLOCK) {
    const Peak peak{smoothed[cell_index], cell_index};
    if (peak.height > MIN_PEAK_HEIGHT && is_local_maximum(smoothed, side, peak)) insert_peak(top_peaks[thread], peak);
  }
  __syncthreads();

  if (thread != 0) return;
  for (int other_thread = 1; other_thread < THREADS_PER_BLOCK; ++other_thread) {
    sum_x += partial_sums_x[other_thread];
    sum_y += partial_sums_y[other_thread];
    for (int rank = 0; rank < PEAK_COUNT && top_peaks[other_thread][rank].height > 0.0f; ++rank) {
      insert_peak(top_peaks[0], top_peaks[other_thread][rank]);
    }
  }
  centroids[2 * n] = (sum_x + 0.5f) / side;
  centroids[2 * n + 1] = (sum_y + 0.5f) / side;
  for (int rank = 0; rank < PEAK_COUNT && top_peaks[0][rank].height > 0.0f; ++rank) {
    write_peak(smoothed, side, top_peaks[0][rank], peaks + 3 * (n * PEAK_COUNT + rank));
  }
}
