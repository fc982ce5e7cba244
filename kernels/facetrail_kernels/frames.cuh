// The frame descriptor that frames.py writes. This header is prepended to the source of every operation.

struct Plane {
  const unsigned char* pixels;
  long long row_stride, pixel_stride;  // in bytes; negative in a rotated or flipped frame
};

struct Frame {
  Plane planes[3];  // Y, U and V
  long long width, height;
  float to_rgb[12];  // 3 x 4: maps (Y, U, V, 1) to RGB
  float pixel_aspect, padding;
};

// Returns the value at column x and row y, which must lie inside the plane.
__device__ inline int read_pixel(const Plane& plane, int x, int y) {
  return plane.pixels[y * plane.row_stride + x * plane.pixel_stride];
}

