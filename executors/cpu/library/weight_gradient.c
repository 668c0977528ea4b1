// The gradient of a convolution's weight: the patches of the input, transposed, times the result's gradient.
//
// The pixels are cut into slabs only where the weight is too small to share out. The number of slabs follows from the
// sizes alone, and their sums are added in order.
#include "weight_gradient.h"

#define CHUNK 160      // pixels of the gradient that are packed at a time, in whole lines or a part of one
#define SHORT_LINE 8   // a product of fewer terms is slow
#define LEAST_SLAB 1024

// Copies `count` pixels of a row, `step` apart, from `column` on. Each may overwrite the start of the next.
static void copy_pixels(const images *x, i64 image, i64 row, i64 column, i64 step, i64 count, float *to, i64 pitch) {
  const i64 channels = x->channels, stride = step * x->pixel_stride;
  const i64 end = row < 0 || row >= x->height ? 0 : least(count, most(0, ceil_div(x->width - column, step)));
  const i64 begin = least(end, most(0, ceil_div(-column, step)));
  const float *from = pixel(x, image, row, column) + begin * stride;
  for (i64 at = 0; at < begin * pitch; at += LANES) store(to + at, (vec){0});
  if (stride == pitch && channels == pitch)
    for (i64 at = 0, floats = (end - begin) * pitch; at < floats; at += LANES)
      store(to + begin * pitch + at, load_some(from + at, floats - at));
  else
    for (i64 i = begin; i < end; i++, from += stride)
      for (i64 c = 0; c < channels; c += LANES) {
        __builtin_prefetch(from + 8 * stride + c);
        store(to + i * pitch + c, load_some(from + c, channels - c));
      }
  for (i64 at = end * pitch; at < count * pitch; at += LANES) store(to + at, (vec){0});
}

// A chunk's patches are copied as strips, one for each row of the window. Where neighbouring taps share no pixels, or
// lines are short, each tap has a strip, and the chunk is one stretch.
static void sum_directly(const gradient *m, const task *t) {
  const images *x = &t->x, *grad = &t->grad;
  const window down = m->down, across = m->across;
  const i64 rows = rows_of(m, t), channels = rows / (down.size * across.size);
  const i64 pitch = x->channels + 16 * (x->channels % 32 == 0);  // so that pixels spread over the cache's sets
  const int has_short_lines = most(grad->width, across.size) < SHORT_LINE && !m->depthwise;
  const int are_joined = across.dilation == 1 && across.stride < across.size && !has_short_lines;
  const i64 joined = are_joined ? across.size : 1, step = are_joined ? across.stride : 1;
  const i64 pieces = ceil_div(grad->width, CHUNK), lines = grad->count * grad->height * pieces;
  const i64 begin = lines * t->slab / t->slabs, end = lines * (t->slab + 1) / t->slabs;
  float *panel = sums_of(m, t, round_up(grad->channels, PANEL)), *strips = panel + (CHUNK + 1) * PANEL;
  i64 row_offsets[rows], stretch_offsets[CHUNK], panel_offsets[CHUNK], grads[CHUNK];

  for (i64 first = begin, count, known = 0; first < end; first += count) {
    const i64 column = grad->width * (first % pieces) / pieces,
              width = grad->width * (first % pieces + 1) / pieces - column;
    count = ceil_div(end - first, ceil_div(end - first, pieces > 1 ? 1 : CHUNK / width));
    const i64 span = (width - 1) * step + joined, strip = count * span * pitch;
    for (i64 tap = 0; tap < down.size * across.size; tap += joined) {
      const i64 below = tap / across.size * down.dilation, beside = tap % across.size * across.dilation;
      i64 image = first / pieces / grad->height, row = first / pieces % grad->height;
      for (i64 line = 0; line < count; line++) {
        copy_pixels(x, image, first_tap(down, row) + below, first_tap(across, column) + beside, across.stride / step,
                    span, strips + tap / joined * strip + line * span * pitch, pitch);
        for (i64 i = 0; i < width && !tap; i++) grads[line * width + i] = offset(grad, image, row, column + i);
        if (++row == grad->height) row = 0, image++;
      }
      for (i64 j = 0; j < joined && strip != known; j++)
        for (i64 c = 0; c < channels; c++) row_offsets[(tap + j) * channels + c] = tap / joined * strip + j * pitch + c;
    }
    known = strip;

    product p = {.rows = rows, .a_step = step * pitch, .b = panel, .c_stride = PANEL, .addend_stride = PANEL,
                 .row_offsets = row_offsets, .stretch_offsets = stretch_offsets, .panel_offsets = panel_offsets};
    p.depth = m->depthwise ? 1 : are_joined ? width : count * width;
    for (i64 line = 0; line < count; line += ceil_div(p.depth, width))
      for (i64 i = 0; i < width; i += p.depth, p.stretches++) {
        stretch_offsets[p.stretches] = (line * span + i * step) * pitch;
        panel_offsets[p.stretches] = (line * width + i) * PANEL;
      }
    for (i64 filter = 0; filter < grad->channels; filter += PANEL) {
      const i64 columns = least(PANEL, grad->channels - filter);
      for (i64 i = 0; i < count * width; i++) {
        const float *from = grad->first + grads[i] + filter;
        __builtin_prefetch(from + PANEL, 0, 2);
        UNROLLED for (int j = 0; j < PANEL; j += LANES) store(panel + i * PANEL + j, load_some(from + j, columns - j));
      }
      p.columns = m->depthwise ? columns : round_up(columns, LANES), p.a = strips + (m->depthwise ? filter : 0);
      p.c = sums_of(m, t, filter), p.addend = first > begin ? p.c : 0;
      if (first + count == end && !m->depthwise) fetch_destination(&p, m, t, filter);
      (m->depthwise ?: m->panels->multiply)(&p);
    }
  }
}

static void store_sums(const gradient *m, const task *t) {
  const images *w = &m->out;
  const i64 rows = rows_of(m, t), taps = w->height * w->width, channels = rows / taps;
  float ordered[64 * PANEL] __attribute__((aligned(64)));
  for (i64 filter = 0; filter < t->grad.channels; filter += PANEL) {
    const i64 columns = least(PANEL, t->grad.channels - filter);
    const float *sums = sums_of(m, t, filter);
    float *to = t->out + filter * w->image_stride;
    for (i64 tap = 0; tap < taps && w->channel_stride == 1; tap++)
      m->panels->transpose(to + tap * w->pixel_stride, w->image_stride, sums + tap * channels * PANEL, PANEL, columns,
                           channels);
    for (i64 first = 0, tap = 0, c = 0; first < rows && w->channel_stride != 1; first += 64) {  // as [channel][tap]
      for (i64 r = 0; r < least(64, rows - first); r++) {
        UNROLLED for (int j = 0; j < PANEL; j += LANES)
            store(ordered + r * PANEL + j, load(sums + (tap * channels + c) * PANEL + j));
        if (++tap == taps) tap = 0, c++;
      }
      m->panels->transpose(to + first, w->image_stride, ordered, PANEL, columns, least(64, rows - first));
    }
  }
}

int kernel(const gradient *m) {
  const images w = m->out;
  const i64 lines = m->grad.count * m->grad.height, pixels = lines * m->grad.width;
  const i64 slabs = least(m->slabs, most(1, pixels / LEAST_SLAB)),
            size = m->groups * w.count * w.channels * w.height * w.width;
  const i64 across = ceil_div(w.channels, m->channels), down = ceil_div(w.count, m->filters);
  void (*sum)(const gradient *, const task *) = m->winograd && m->winograd->suits(m) ? m->winograd->sum : sum_directly;
#pragma omp parallel num_threads(m->threads) if (pixels * size > 131072)
  {
#pragma omp for schedule(dynamic)
    for (i64 at = 0; at < slabs * m->groups * down * across; at++) {
      const i64 channel = at % across * m->channels, filter = at / across % down * m->filters;
      const i64 group = at / across / down % m->groups, slab = at / across / down / m->groups;
      task t = {slab, slabs, m->x, m->grad, m->scratch + omp_get_thread_num() * m->scratch_floats};
      t.grad.first += group * w.count + filter, t.grad.channels = least(m->filters, w.count - filter);
      t.x.first += m->depthwise ? filter : group * w.channels + channel;
      t.x.channels = m->depthwise ? t.grad.channels : least(m->channels, w.channels - channel);
      t.out = slab ? m->partial + (slab - 1) * size : w.first;
      t.out += group * m->group_stride + filter * w.image_stride + channel * w.channel_stride;
      sum(m, &t);
      store_sums(m, &t);
    }
    const range mine = my_share(slabs > 1 ? ceil_div(size, LANES) : 0);
    for (i64 at = mine.begin * LANES; at < mine.end * LANES; at += LANES) {
      vec total = load_some(w.first + at, size - at);
      for (i64 slab = 1; slab < slabs; slab++) total += load_some(m->partial + (slab - 1) * size + at, size - at);
      store_some(w.first + at, total, size - at);
    }
  }
  return 0;
}
