// Luma thumbnails. cpu.py documents the constant.

constexpr int SCANLINES_PER_CELL = 4;

// Writes the rounded mean luma of each square cell. The grid is (block of cells, frame), with a thread per cell.
extern "C" __global__ void downsample_luma(
    const long long* descriptors,  // [N] of Frame
    int row_count,
    int column_count,
    int cell_px,
    unsigned char* thumbnails) {  // [N, row_count, column_count]
  const long long n = blockIdx.y;
  const int cell_index = blockIdx.x * blockDim.x + threadIdx.x;
  if (cell_index >= row_count * column_count) return;
  const Plane& luma = reinterpret_cast<const Frame*>(descriptors)[n].planes[0];
  const int left = cell_index % column_count * cell_px, top = cell_index / column_count * cell_px;
  const int sample_count = SCANLINES_PER_CELL * cell_px;
  int cell_sum = sample_count / 2;  // makes the division round to nearest
  for (int scanline = 0; scanline < SCANLINES_PER_CELL; ++scanline) {
    for (int x = 0; x < cell_px; ++x) {
      cell_sum += read_pixel(luma, left + x, top + (2 * scanline + 1) * cell_px / (2 * SCANLINES_PER_CELL));
    }
  }
  thumbnails[n * row_count * column_count + cell_index] = (unsigned char)(cell_sum / sample_count);
}
