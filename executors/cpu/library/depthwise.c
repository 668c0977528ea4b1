// What takes the place of a convolution's matrix product if each channel has one filter of its own.
//
// Each stretch has a depth of one. Its row of the panel multiplies a row of `a`, column by column.
#include "panels.h"

INLINE void tile(const product *p, i64 first, i64 column, const int height, const int width) {
  const i64 left = width > 1 ? PANEL : p->columns - column;
  const float *a[TILE_ROWS];
  vec sums[TILE_ROWS][TILE_VECTORS];
  UNROLLED for (int r = 0; r < height; r++) {
    a[r] = p->a + p->row_offsets[least(first + r, p->rows - 1)] + column;
    UNROLLED for (int v = 0; v < width; v++) sums[r][v] = (vec){0};
  }
  for (i64 stretch = 0; stretch < p->stretches; stretch++) {
    const i64 at = p->stretch_offsets[stretch];
    UNROLLED for (int v = 0; v < width; v++) {
      const vec taps = load(p->b + p->panel_offsets[stretch] + column + v * LANES);
      UNROLLED for (int r = 0; r < height; r++) sums[r][v] += load_some(a[r] + at + v * LANES, left - v * LANES) * taps;
    }
  }
  float *c = p->c + first * p->c_stride + column;
  const i64 c_stride = p->c_stride;
  const int adds = p->addend != 0;
  UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < width; v++) {
    float *to = c + r * c_stride + v * LANES;
    store(to, adds ? load(to) + sums[r][v] : sums[r][v]);
  }
}

// It stores whole tiles, so `c` must have room for them. An addend must be `c`.
void kernel(const product *p) {
  const char *ahead = p->ahead;
  for (i64 first = 0; first < p->rows; first += TILE_ROWS, ahead += p->ahead_jump) {
    for (i64 at = 0; at < p->ahead_jump; at += 64) __builtin_prefetch(ahead + at, 0, 2);
    if (p->columns < PANEL)
      for (i64 column = 0; column < p->columns; column += LANES) tile(p, first, column, TILE_ROWS, 1);
    else if (p->rows - first <= 2) tile(p, first, 0, 2, TILE_VECTORS);
    else tile(p, first, 0, TILE_ROWS, TILE_VECTORS);
  }
}
