// The tiles of Winograd's F(2x2, 3x3), which needs 4 multiplications in place of 9.
//
// Each 4x4 tile of the input and each filter is evaluated at 16 points. At each point the sum over channels is a matrix
// product, and 2x2 outputs are interpolated from the 16 results. Along one axis the points are 0, 1, -1 and infinity.
// Larger tiles would save more, but they mix in pixels from outside an output's window.
#pragma once
#include "survey.h"

#define POINTS 16

INLINE void evaluate_input(const vec *d, int step, vec *to) {
  to[0] = d[0] - d[2 * step], to[1] = d[step] + d[2 * step];
  to[2] = d[2 * step] - d[step], to[3] = d[3 * step] - d[step];
}

// A matrix for each point. The gap between them keeps the 16 from falling into one set of the cache.
typedef struct {
  float *first;
  i64 row_stride, point_stride;
} planes;

INLINE planes planes_at(float *first, i64 rows, i64 columns) { return (planes){first, columns, rows * columns + 16}; }
INLINE float *end_of(planes x) { return x.first + POINTS * x.point_stride; }
INLINE planes from_row(planes x, i64 row, i64 column) { return x.first += row * x.row_stride + column, x; }

typedef struct {
  i64 image, row, column;
} corner;

INLINE i64 count_tiles(const images *out) { return out->count * ceil_div(out->height, 2) * ceil_div(out->width, 2); }

INLINE corner corner_of(const images *out, i64 tile) {
  const u32 across = ceil_div(out->width, 2), down = ceil_div(out->height, 2), at = tile;
  return (corner){at / across / down, at / across % down * 2, at % across * 2};
}

// `above` and `beside` are the padding.
static void transform_tile(const images *x, corner at, i64 above, i64 beside, planes to) {
  static const float zeros[LANES];
  const float *source[POINTS];
  i64 is_inside[POINTS];  // as a mask for the channel
  for (int i = 0; i < 4; i++)
    for (int j = 0; j < 4; j++) {
      const i64 row = at.row + i - above, column = at.column + j - beside;
      is_inside[4 * i + j] = -(row >= 0 && row < x->height && column >= 0 && column < x->width);
      source[4 * i + j] = is_inside[4 * i + j] ? pixel(x, at.image, row, column) : zeros;
    }
  for (i64 c = 0; c < x->channels; c += LANES) {
    vec half[POINTS], line[4], result[4];
    UNROLLED for (int i = 0; i < POINTS; i += 4) {
      UNROLLED for (int j = 0; j < 4; j++) line[j] = load(source[i + j] + (c & is_inside[i + j]));
      evaluate_input(line, 1, half + i);
    }
    UNROLLED for (int j = 0; j < 4; j++) {
      evaluate_input(half + j, 4, result);
      UNROLLED for (int i = 0; i < 4; i++) store(to.first + (4 * i + j) * to.point_stride + c, result[i]);
    }
  }
}
