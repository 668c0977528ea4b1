// Max pooling of channels-last images. A NaN in a window is its result.
#include "images.h"

typedef struct {
  i64 threads;
  images x, out;
  window down, across;
} arguments;

// The taps of a window that fall inside `extent`, as positions.
INLINE range taps_inside(window w, i64 position, i64 extent) {
  i64 begin = position * w.stride - w.padding;
  const i64 end = least(extent, begin + (w.size - 1) * w.dilation + 1);
  while (begin < 0) begin += w.dilation;
  return (range){begin, end};
}

int kernel(const arguments *m) {
  const images x = m->x, out = m->out;
#pragma omp parallel for num_threads(m->threads) if (x.count * x.channels * x.height * x.width > 32768)
  for (i64 line = 0; line < out.count * out.height; line++) {
    const i64 image = line / out.height, row = line % out.height;
    const range rows = taps_inside(m->down, row, x.height);
    for (i64 column = 0; column < out.width; column++) {
      const range columns = taps_inside(m->across, column, x.width);
      for (i64 c = 0; c < x.channels; c += LANES) {
        vec peak = splat_f32(-INF);
        for (i64 i = rows.begin; i < rows.end; i += m->down.dilation)
          for (i64 j = columns.begin; j < columns.end; j += m->across.dilation)
            peak = maximum_f32(peak, load_some(pixel(&x, image, i, j) + c, x.channels - c));
        store_some(pixel(&out, image, row, column) + c, peak, x.channels - c);
      }
    }
  }
  return 0;
}
