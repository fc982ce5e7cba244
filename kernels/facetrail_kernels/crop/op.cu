// Affine RGB or luma crops from YUV 4:2:0 frames. cpu.py documents the constants.

constexpr int MAX_TAPS = 4;
constexpr float PX_PER_TAP = 1.7f;
constexpr float LUMA_PX_PER_TAP = 2.8f;

// Returns the bilinear interpolation of a plane of width x height pixels at (x, y). Edge pixels are replicated.
__device__ float sample_bilinear(const Plane& plane, int width, int height, float x, float y) {
  x = fminf(fmaxf(x, 0.0f), width - 1.0f);
  y = fminf(fmaxf(y, 0.0f), height - 1.0f);
  const int left = (int)x, top = (int)y;
  const int right = min(left + 1, width - 1), bottom = min(top + 1, height - 1);
  const float top_left = read_pixel(plane, left, top), top_right = read_pixel(plane, right, top);
  const float bottom_left = read_pixel(plane, left, bottom), bottom_right = read_pixel(plane, right, bottom);
  const float top_value = top_left + (top_right - top_left) * (x - left);
  const float bottom_value = bottom_left + (bottom_right - bottom_left) * (x - left);
  return top_value + (bottom_value - top_value) * (y - top);
}

// Returns the mean of up to MAX_TAPS x MAX_TAPS samples of a plane over the crop's pixel (column, row). `affine` [2, 3]
// maps the crop to the frame, and `scale` is the plane's resolution relative to the frame's.
__device__ float average_taps(
    const Plane& plane,
    int width,
    int height,
    float scale,
    float px_per_tap,
    const float* affine,
    int column,
    int row) {
  const float step_px = fmaxf(hypotf(affine[0], affine[3]), hypotf(affine[1], affine[4])) * scale;
  const int tap_count = (int)fminf(fmaxf(ceilf(step_px / px_per_tap), 1.0f), MAX_TAPS);
  float sum = 0.0f;
  for (int tap_row = 0; tap_row < tap_count; ++tap_row) {
    for (int tap_column = 0; tap_column < tap_count; ++tap_column) {
      const float crop_x = column + (tap_column + 0.5f) / tap_count - 0.5f;
      const float crop_y = row + (tap_row + 0.5f) / tap_count - 0.5f;
      const float plane_x = (affine[0] * crop_x + affine[1] * crop_y + affine[2] + 0.5f) * scale - 0.5f;
      const float plane_y = (affine[3] * crop_x + affine[4] * crop_y + affine[5] + 0.5f) * scale - 0.5f;
      sum += sample_bilinear(plane, width, height, plane_x, plane_y);
    }
  }
  return sum / (tap_count * tap_count);
}

// Writes one crop of each frame, black outside the frame. The grid is (block of pixels, crop), with a thread per pixel.
extern "C" __global__ void crop_frames(
    const long long* descriptors,  // [N] of Frame
    const float* crop_to_frame,    // [N, 2, 3]
    int row_count,
    int column_count,
    int channel_count,       // 3 for RGB, or 1 for luma
    unsigned char* crops) {  // [N, row_count, column_count, channel_count]
  const long long n = blockIdx.y;
  const int pixel_index = blockIdx.x * blockDim.x + threadIdx.x;
  if (pixel_index >= row_count * column_count) return;
  const int row = pixel_index / column_count, column = pixel_index % column_count;
  const Frame& frame = reinterpret_cast<const Frame*>(descriptors)[n];
  const int width = (int)frame.width, height = (int)frame.height;
  const float* affine = crop_to_frame + 6 * n;
  unsigned char* output_pixel = crops + channel_count * (n * row_count * column_count + pixel_index);

  const float x = affine[0] * column + (affine[1] * row + affine[2]);
  const float y = affine[3] * column + (affine[4] * row + affine[5]);
  if (!(x >= -0.5f && x < width - 0.5f && y >= -0.5f && y < height - 0.5f)) {
    for (int channel = 0; channel < channel_count; ++channel) output_pixel[channel] = 0;
    return;
  }
  const int chroma_width = (width + 1) / 2, chroma_height = (height + 1) / 2;
  const float px_per_tap = channel_count == 1 ? LUMA_PX_PER_TAP : PX_PER_TAP;
  const float luma = average_taps(frame.planes[0], width, height, 1.0f, px_per_tap, affine, column, row);
  if (channel_count == 1) {
    output_pixel[0] = (unsigned char)(luma + 0.5f);
    return;
  }
  const float u = average_taps(frame.planes[1], chroma_width, chroma_height, 0.5f, PX_PER_TAP, affine, column, row);
  const float v = average_taps(frame.planes[2], chroma_width, chroma_height, 0.5f, PX_PER_TAP, affine, column, row);
  for (int channel = 0; channel < 3; ++channel) {
    const float* weights = frame.to_rgb + 4 * channel;
    const float value = weights[0] * luma + weights[1] * u + weights[2] * v + weights[3];
    output_pixel[channel] = (unsigned char)(fminf(fmaxf(value, 0.0f), 255.0f) + 0.5f);
  }
}
