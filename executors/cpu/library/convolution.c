// Convolution as a matrix product whose rows, the patches of the input, are read where they lie.
#include "convolution.h"

#define MAX_DEPTH 1152  // rows of packed weights; a window has no more taps than this
#define BAND 48         // pixels whose epilogue runs while they are still in the L1 cache

// Copies one row of the padded, channels-last form of `x`.
static void pad_row(const convolution *m, const images *to, i64 image, i64 row) {
  const images *x = &m->x;
  const i64 source = row - m->down.padding, is_inside = source >= 0 && source < x->height;
  const i64 margin = is_inside ? m->across.padding * x->channels : to->row_stride;
  float *start = pixel(to, image, row, 0), *inside = start + margin;
  __builtin_memset(start, 0, 4 * margin);
  if (!is_inside) return;
  __builtin_memset(start + to->row_stride - margin, 0, 4 * margin);
  const float *from = pixel(x, image, source, 0);
  if (x->channel_stride == 1 && x->pixel_stride == x->channels)
    __builtin_memcpy(inside, from, 4 * x->width * x->channels);
  else if (x->pixel_stride == 1 && x->channels >= 8)
    m->panels->transpose(inside, x->channels, from, x->channel_stride, x->width, x->channels);
  else
    for (i64 c = 0; c < x->channels; c++)
      for (i64 j = 0; j < x->width; j++)
        inside[j * x->channels + c] = from[j * x->pixel_stride + c * x->channel_stride];
}

// A panel of `columns` filters from `filter` on, whose rows are [tap][channel] for `count` channels from `channel` on.
static void pack_weights(const convolution *m, float *to, i64 filter, i64 columns, i64 channel, i64 count) {
  const images *w = &m->weight;
  const i64 taps = w->height * w->width;
  const float *from = w->first + filter * w->image_stride + channel * w->channel_stride;
  if (w->channel_stride == 1) {
    for (i64 tap = 0; tap < taps; tap++)
      m->panels->pack(to + tap * count * PANEL, PANEL, (matrix){from + tap * w->channels, 1, w->image_stride}, count,
                      columns);
    return;
  }
  float rows[4 * LANES * LANES] __attribute__((aligned(64)));
  for (i64 j = 0; j < columns; j += LANES)
    for (i64 first = 0, tap = 0, c = 0; first < count * taps; first += 4 * LANES) {
      const i64 taken = least(4 * LANES, count * taps - first);
      m->panels->pack(rows, LANES, (matrix){from + j * w->image_stride + first, 1, w->image_stride}, taken,
                      least(LANES, columns - j));
      for (i64 r = 0; r < taken; r++) {
        store(to + (tap * count + c) * PANEL + j, load(rows + r * LANES));
        if (++tap == taps) tap = 0, c++;
      }
    }
}

// Where the patches of `count` output pixels from `first` on start.
static void locate(const convolution *m, const images *x, i64 first, i64 count, i64 *offsets) {
  i64 column = first % m->out.width, row = first / m->out.width % m->out.height,
      image = first / m->out.width / m->out.height;
  for (i64 i = 0; i < count; i++) {
    offsets[i] = pixel(x, image, row * m->down.stride, column * m->across.stride) - x->first;
    if (++column == m->out.width) column = 0, row++;
    if (row == m->out.height) row = 0, image++;
  }
}

static void finish_band(const epilogue *ends, i64 start, i64 rows, i64 stride, i64 columns) {
  for (i64 j = 0; j < columns; j += LANES) {
    const epilogue e = ends[j / LANES];
    for (i64 at = start + j; at < start + rows * stride; at += stride) {
      if (e.residual) __builtin_prefetch(e.residual + at + BAND * stride, 0, 2);
      finish(&e, load_some(e.out + at, columns - j), at, columns - j);
    }
  }
}

// The output pixels in `pixels`, for one panel of filters. `x` needs no padding.
static void convolve(const convolution *m, const images *x, range pixels, i64 filter, float *packed) {
  const i64 taps = m->down.size * m->across.size, filters = m->out.channels, columns = least(PANEL, filters - filter);
  const i64 step = ceil_div(x->channels, ceil_div(x->channels, MAX_DEPTH / taps));
  i64 row_offsets[BAND], stretch_offsets[MAX_DEPTH];
  epilogue ends[TILE_VECTORS];
  for (i64 j = 0; j < columns; j += LANES) ends[j / LANES] = epilogue_of(m, filter + j);

  for (i64 channel = 0; channel < x->channels; channel += step) {
    const i64 count = least(step, x->channels - channel);
    pack_weights(m, packed, filter, columns, channel, count);
    // With all channels at once, the taps along a row of the window are neighbours in memory.
    const i64 merged = count == x->pixel_stride && m->across.dilation == 1 ? m->across.size : 1;
    product p = {.columns = columns,
                 .depth = count * merged,
                 .a = x->first + channel,
                 .a_step = 1,
                 .b = packed,
                 .c_stride = filters,
                 .addend_stride = filters,
                 .row_offsets = row_offsets,
                 .stretch_offsets = stretch_offsets};
    for (i64 i = 0; i < m->down.size; i++)
      for (i64 j = 0; j < m->across.size; j += merged)
        stretch_offsets[p.stretches++] =
            i * m->down.dilation * x->row_stride + j * m->across.dilation * x->pixel_stride;

    for (i64 first = pixels.begin; first < pixels.end; first += BAND) {
      p.rows = least(BAND, pixels.end - first);
      p.c = m->out.first + first * filters + filter;
      p.addend = channel ? p.c : 0;
      locate(m, x, first, p.rows, row_offsets);
      m->panels->multiply(&p);
      if (channel + count == x->channels) finish_band(ends, first * filters + filter, p.rows, filters, columns);
    }
  }
}

int kernel(const convolution *m) {
  images x = m->x;
  const int is_copied = m->down.padding || m->across.padding || x.channel_stride != 1;
  if (is_copied) {
    x.first = m->shared, x.height += 2 * m->down.padding, x.width += 2 * m->across.padding;
    x.channel_stride = 1, x.pixel_stride = x.channels, x.row_stride = x.width * x.channels,
    x.image_stride = x.height * x.row_stride;
  }
  const i64 pixels = m->out.count * m->out.height * m->out.width, panels = ceil_div(m->out.channels, PANEL);
  const i64 parts = row_parts(pixels, panels, m->threads, 0, 1), part = round_up(ceil_div(pixels, parts), TILE_ROWS);

#pragma omp parallel num_threads(m->threads)
  {
    if (is_copied) {
#pragma omp for
      for (i64 row = 0; row < x.count * x.height; row++) pad_row(m, &x, row / x.height, row % x.height);
    }
    const range mine = my_share(parts * panels);
    for (i64 task = mine.begin; task < mine.end; task++) {
      const i64 first = task / panels * part;
      convolve(m, &x, (range){first, least(first + part, pixels)}, task % panels * PANEL,
               m->scratch + omp_get_thread_num() * m->scratch_floats);
    }
  }
  return 0;
}
