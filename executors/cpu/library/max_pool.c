// Max pooling of channels-last images. A NaN in a window is its result. As in torch, the index is that of the last NaN,
// or else of the first largest number.
#include "images.h"

typedef struct {
  i64 threads;
  images x, out;
  window down, across;
  i64 *indices;  // optional, and laid out as `out`
} arguments;

int kernel(const arguments *m) {
  const images x = m->x, out = m->out;
  const i64 down = m->down.dilation, across = m->across.dilation;
#pragma omp parallel for collapse(2) num_threads(m->threads) if (x.count * x.channels * x.height * x.width > 32768)
  for (i64 image = 0; image < out.count; image++)
    for (i64 row = 0; row < out.height; row++) {
      const range rows = taps_inside(m->down, row, x.height);
      for (i64 column = 0; column < out.width; column++) {
        const range columns = taps_inside(m->across, column, x.width);
        const i64 top = first_tap(m->down, row) + rows.begin * down;
        const i64 left = first_tap(m->across, column) + columns.begin * across, at = offset(&out, image, row, column);
        for (i64 c = 0; c < x.channels; c += LANES) {
          vec peak = splat_f32(-INF);
          vi32 place = {0};
          for (i64 i = 0; i < rows.end - rows.begin; i++)
            for (i64 j = 0; j < columns.end - columns.begin; j++) {
              const vec next = load_some(pixel(&x, image, top + i * down, left + j * across) + c, x.channels - c);
              if (m->indices)
                place = where_i32((next > peak) | (next != next), splat_i32(i * down * x.width + j * across), place);
              peak = maximum_f32(peak, next);
            }
          store_some(out.first + at + c, peak, x.channels - c);
          if (!m->indices) continue;
          const vi64 index = CONVERT(place, vi64) + (top * x.width + left);
          if (c + LANES <= x.channels) __builtin_memcpy(m->indices + at + c, &index, sizeof index);
          else EACH_LANE(x.channels - c) m->indices[at + c + lane] = index[lane];
        }
      }
    }
  return 0;
}
