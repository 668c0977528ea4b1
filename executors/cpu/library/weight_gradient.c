// The gradient of a convolution's weight: the result's gradient, transposed, times the patches of the input.
//
// A task sums some channels of some filters over one slab of the pixels. There are several slabs only where the weight
// is too small to share out. Their number follows from the sizes alone, and their sums are added in order.
#include "images.h"
#include "panels.h"

#define CHUNK 256  // pixels that are packed at a time

typedef struct {
  i64 threads;
  const panel_routines *panels;
  images x, grad;  // channels-last
  images out;      // one group's part of a dense weight: an image for each filter, whose taps are evenly spaced
  i64 groups, group_stride;
  window down, across;
  i64 is_depthwise;  // then there is one group, whose filters each read their own channel
  i64 filters, channels, slabs;  // a task's filters and channels
  float *partial, *scratch;
  i64 scratch_floats;  // of each thread
} arguments;

typedef struct {
  i64 count;
  i64 grads[CHUNK], corners[CHUNK], rows[CHUNK], columns[CHUNK];  // a window's first pixel may be padding
} chunk;

static void locate(const arguments *m, chunk *k, i64 first) {
  i64 column = first % m->grad.width, row = first / m->grad.width % m->grad.height;
  for (i64 i = 0, image = first / m->grad.width / m->grad.height; i < k->count; i++) {
    k->rows[i] = first_tap(m->down, row), k->columns[i] = first_tap(m->across, column);
    k->grads[i] = offset(&m->grad, image, row, column), k->corners[i] = offset(&m->x, image, k->rows[i], k->columns[i]);
    if (++column == m->grad.width) column = 0, row++;
    if (row == m->grad.height) row = 0, image++;
  }
}

// The pixel that one tap of each window meets, or null in the padding.
static void follow_tap(const arguments *m, const chunk *k, i64 tap, const float *x, const float **pixels) {
  const i64 down = tap / m->across.size * m->down.dilation, across = tap % m->across.size * m->across.dilation;
  const uint64_t height = m->x.height, width = m->x.width;
  x += offset(&m->x, 0, down, across);
  for (i64 i = 0; i < k->count; i++)
    pixels[i] =
        (uint64_t)(k->rows[i] + down) < height && (uint64_t)(k->columns[i] + across) < width ? x + k->corners[i] : 0;
}

// Adds to sums[filter][tap][channel]. `x` and `grad` start at the task's first channel and filter.
static void add_products(const arguments *m, const chunk *k, const float *x, const float *grad, i64 filters,
                         i64 channels, float *sums, i64 stride, int is_first) {
  static const float zeros[PANEL];
  const i64 width = m->down.size * m->across.size * channels, tile_floats = k->count * TILE_ROWS + LANES;
  float *panel = sums + filters * stride, *tiles = panel + CHUNK * PANEL;
  const float *pixels[CHUNK];
  i64 row_offsets[filters];
  for (i64 f = 0; f < filters; f++) row_offsets[f] = f / TILE_ROWS * tile_floats + f % TILE_ROWS;
  for (i64 i = 0; i < k->count; i++) {  // the next pixel overwrites the lanes that are too many
    float *to = tiles + i * TILE_ROWS;
    for (i64 f = 0; f < filters; f += TILE_ROWS, to += tile_floats)
      store(to, load_some(grad + k->grads[i] + f, filters - f));
  }

  for (i64 first = 0, followed = -1; first < width; first += PANEL) {
    const i64 columns = least(PANEL, width - first);
    if (columns % LANES) __builtin_memset(panel, 0, 4 * k->count * PANEL);
    for (i64 j = 0, count; j < columns; j += count) {
      const i64 tap = (first + j) / channels, channel = (first + j) % channels;
      if (tap != followed) follow_tap(m, k, followed = tap, x, pixels);
      count = least(columns - j, channels - channel);
      for (i64 i = 0; i < k->count; i++) {
        const float *from = pixels[i] ? pixels[i] + channel : zeros;
        float *to = panel + i * PANEL + j;
        i64 c = 0;
        if (count == PANEL) UNROLLED for (; c < PANEL; c += LANES) store(to + c, load(from + c));
        for (; c + LANES <= count; c += LANES) store(to + c, load(from + c));
        for (; c < count; c++) to[c] = from[c];
      }
    }
    m->panels->multiply(&(product){.rows = filters,
                                   .columns = round_up(columns, LANES),
                                   .depth = k->count,
                                   .a = tiles,
                                   .a_step = TILE_ROWS,
                                   .b = panel,
                                   .c = sums + first,
                                   .c_stride = stride,
                                   .addend = is_first ? 0 : sums + first,
                                   .addend_stride = stride,
                                   .row_offsets = row_offsets});
  }
}

INLINE void add_vectors(const chunk *k, const float **pixels, const float *grad, i64 c, i64 left, float *to,
                        const int count) {
  vec sums[4] = {0};
  for (i64 i = 0; i < k->count; i++)
    if (pixels[i]) UNROLLED for (int v = 0; v < count; v++) sums[v] +=
        load_some(pixels[i] + c + v * LANES, left) * load_some(grad + k->grads[i] + c + v * LANES, left);
  UNROLLED for (int v = 0; v < count; v++) store(to + c + v * LANES, load(to + c + v * LANES) + sums[v]);
}

// Adds to sums[tap][filter].
static void add_depthwise(const arguments *m, const chunk *k, const float *x, const float *grad, i64 filters,
                          float *sums, i64 stride, int is_first) {
  const float *pixels[CHUNK];
  for (i64 tap = 0, c; tap < m->down.size * m->across.size; tap++, sums += stride) {
    if (is_first) __builtin_memset(sums, 0, 4 * stride);
    follow_tap(m, k, tap, x, pixels);
    for (c = 0; c + 4 * LANES <= filters; c += 4 * LANES) add_vectors(k, pixels, grad, c, LANES, sums, 4);
    for (; c < filters; c += LANES) add_vectors(k, pixels, grad, c, filters - c, sums, 1);
  }
}

static void run_task(const arguments *m, range pixels, i64 group, i64 filter, i64 channel, float *to) {
  const images w = m->out;
  const i64 filters = least(m->filters, w.count - filter), channels = least(m->channels, w.channels - channel);
  const i64 taps = w.height * w.width, stride = round_up(m->is_depthwise ? filters : taps * channels, 16) | 16;
  const float *x = m->x.first + (m->is_depthwise ? filter : group * w.channels + channel);
  const float *grad = m->grad.first + group * w.count + filter;
  float *sums = m->scratch + omp_get_thread_num() * m->scratch_floats;
  chunk k;
  for (i64 first = pixels.begin; first < pixels.end; first += k.count) {
    k.count = ceil_div(pixels.end - first, ceil_div(pixels.end - first, m->is_depthwise ? CHUNK / 4 : CHUNK));
    locate(m, &k, first);
    if (m->is_depthwise) add_depthwise(m, &k, x, grad, filters, sums, stride, first == pixels.begin);
    else add_products(m, &k, x, grad, filters, channels, sums, stride, first == pixels.begin);
  }

  to += group * m->group_stride + filter * w.image_stride + channel * w.channel_stride;
  for (i64 f = 0; f < filters; f++, to += w.image_stride)
    for (i64 tap = 0; tap < taps; tap++) {
      const float *from = sums + (m->is_depthwise ? tap * stride + f : f * stride + tap * channels);
      float *row = to + tap * w.pixel_stride;
      __builtin_prefetch(to + 2 * w.image_stride + tap * channels, 1),
          __builtin_prefetch(to + 2 * w.image_stride + tap * channels + 16, 1);
      if (w.channel_stride == 1) __builtin_memcpy(row, from, 4 * channels);
      else _Pragma("GCC unroll 4") for (i64 c = 0; c < channels; c++) row[c * w.channel_stride] = from[c];
    }
}

int kernel(const arguments *m) {
  const images w = m->out;
  const i64 pixels = m->grad.count * m->grad.height * m->grad.width,
            slabs = least(m->slabs, ceil_div(pixels, 4 * CHUNK));
  const i64 size = m->groups * w.count * w.channels * w.height * w.width;
  const i64 across = ceil_div(w.channels, m->channels), down = ceil_div(w.count, m->filters),
            blocks = m->groups * down * across;
#pragma omp parallel num_threads(m->threads) if (pixels * size > 131072)
  {
#pragma omp for schedule(dynamic)
    for (i64 task = 0; task < slabs * blocks; task++) {
      const i64 slab = task / blocks, block = task % blocks;
      run_task(m, (range){pixels * slab / slabs, pixels * (slab + 1) / slabs}, block / across / down,
               block / across % down * m->filters, block % across * m->channels,
               slab ? m->partial + (slab - 1) * size : w.first);
    }
    const range mine = my_share(slabs > 1 ? ceil_div(size, LANES) : 0);
    for (i64 at = mine.begin * LANES; at < mine.end * LANES; at += LANES) {
      vec sum = load_some(w.first + at, size - at);
      for (i64 slab = 1; slab < slabs; slab++) sum += load_some(m->partial + (slab - 1) * size + at, size - at);
      store_some(w.first + at, sum, size - at);
    }
  }
  return 0;
}
