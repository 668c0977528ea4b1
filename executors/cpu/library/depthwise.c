// Convolution of channels-last images in which each channel has one filter of its own.
#include "convolution.h"

#define TOGETHER 4  // vectors of channels, whose sums hide each other's latency

// `count` vectors of one output pixel, from channel `c` on. `corner` is the window's first pixel, which may be padding.
INLINE void convolve(const convolution *m, const float *corner, range rows, range columns, const float *filters,
                     const epilogue *ends, i64 at, i64 c, const int count) {
  const i64 channels = m->x.channels, padded = round_up(channels, LANES),
            left = count > 1 ? count * LANES : channels - c;
  vec sums[TOGETHER] = {0};
  for (i64 i = rows.begin; i < rows.end; i++) {
    const float *x = corner + i * m->down.dilation * m->x.row_stride + c,
                *w = filters + i * m->across.size * padded + c;
    for (i64 j = columns.begin; j < columns.end; j++)
      UNROLLED for (int v = 0; v < count; v++) sums[v] +=
          load_some(x + j * m->across.dilation * m->x.pixel_stride + v * LANES, left - v * LANES) *
          load(w + j * padded + v * LANES);
  }
  UNROLLED for (int v = 0; v < count; v++) finish(ends + c / LANES + v, sums[v], at + c + v * LANES, left - v * LANES);
}

int kernel(const convolution *m) {
  const images x = m->x, out = m->out;
  const i64 taps = m->down.size * m->across.size, padded = round_up(x.channels, LANES);
  epilogue *ends = (epilogue *)m->shared;
  float *filters = (float *)(ends + padded / LANES);
  m->panels->pack(filters, padded, (matrix){m->weight.first, 1, taps}, taps, x.channels);
  for (i64 c = 0; c < x.channels; c += LANES) ends[c / LANES] = epilogue_of(m, c);

#pragma omp parallel for num_threads(m->threads)
  for (i64 line = 0; line < out.count * out.height; line++) {
    const i64 image = line / out.height, row = line % out.height;
    const range rows = taps_inside(m->down, row, x.height);
    for (i64 column = 0, at = line * out.row_stride; column < out.width; column++, at += x.channels) {
      const range columns = taps_inside(m->across, column, x.width);
      const float *corner = pixel(&x, image, first_tap(m->down, row), first_tap(m->across, column));
      i64 c = 0;
      for (; c + TOGETHER * LANES <= x.channels; c += TOGETHER * LANES)
        convolve(m, corner, rows, columns, filters, ends, at, c, TOGETHER);
      for (; c < x.channels; c += LANES) convolve(m, corner, rows, columns, filters, ends, at, c, 1);
    }
  }
  return 0;
}
