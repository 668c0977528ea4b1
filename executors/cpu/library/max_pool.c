// Max pooling of channels-last images. A NaN in a window is its result.
#include "images.h"

typedef struct {
  i64 threads;
  images x, out;
  window down, across;
} arguments;

int kernel(const arguments *m) {
  const images x = m->x, out = m->out;
  const i64 down = m->down.dilation * x.row_stride, across = m->across.dilation * x.pixel_stride;
#pragma omp parallel for num_threads(m->threads) if (x.count * x.channels * x.height * x.width > 32768)
  for (i64 line = 0; line < out.count * out.height; line++) {
    const i64 image = line / out.height, row = line % out.height;
    const range rows = taps_inside(m->down, row, x.height);
    for (i64 column = 0; column < out.width; column++) {
      const range columns = taps_inside(m->across, column, x.width);
      const float *corner = pixel(&x, image, first_tap(m->down, row), first_tap(m->across, column));
      for (i64 c = 0; c < x.channels; c += LANES) {
        vec peak = splat_f32(-INF);
        for (i64 i = rows.begin; i < rows.end; i++)
          for (i64 j = columns.begin; j < columns.end; j++)
            peak = maximum_f32(peak, load_some(corner + i * down + j * across + c, x.channels - c));
        store_some(pixel(&out, image, row, column) + c, peak, x.channels - c);
      }
    }
  }
  return 0;
}
