// The gradient of a 3x3 weight by Winograd's method: winograd.c's steps, transposed. It sums over tiles at each point.
#include "weight_gradient.h"
#include "winograd.h"

#define TILES 72  // that are transformed at a time

// The transposes of `interpolate` and `evaluate_filter`.
INLINE void spread(vec first, vec second, vec *to, int to_step) {
  to[0] = first, to[to_step] = first + second, to[2 * to_step] = first - second, to[3 * to_step] = second;
}

INLINE void gather(const vec *s, vec *to, int to_step) {
  const vec both = (s[1] + s[2]) * 0.5f;
  to[0] = s[0] + both, to[to_step] = (s[1] - s[2]) * 0.5f, to[2 * to_step] = both + s[3];
}

static void transform_gradient(const images *grad, corner at, i64 filter, planes to) {
  const i64 columns = least(PANEL, grad->channels - filter);
  const int has_right = at.column + 1 < grad->width, has_below = at.row + 1 < grad->height;
  for (i64 j = 0; j < columns; j += LANES) {
    const float *top = pixel(grad, at.image, at.row, at.column) + filter + j, *bottom = top + grad->row_stride;
    const vec zero = {0};
    vec half[8], result[4];
    spread(load(top), has_right ? load(top + grad->pixel_stride) : zero, half, 1);
    spread(has_below ? load(bottom) : zero, has_below && has_right ? load(bottom + grad->pixel_stride) : zero, half + 4,
           1);
    UNROLLED for (int k = 0; k < 4; k++) {
      spread(half[k], half[4 + k], result, 1);
      UNROLLED for (int i = 0; i < 4; i++) store(to.first + (4 * i + k) * to.point_stride + j, result[i]);
    }
  }
}

static void add_taps(planes products, i64 channels, float *sums, int is_first) {
  for (i64 at = 0; at < channels * PANEL; at += LANES) {
    vec half[12], line[4], result[3];
    UNROLLED for (int k = 0; k < 4; k++) {
      UNROLLED for (int i = 0; i < 4; i++) line[i] = load(products.first + (4 * i + k) * products.point_stride + at);
      gather(line, half + k, 4);
    }
    UNROLLED for (int i = 0; i < 3; i++) {
      gather(half + 4 * i, result, 1);
      UNROLLED for (int k = 0; k < 3; k++) {
        float *to = sums + (3 * i + k) * channels * PANEL + at;
        store(to, is_first ? result[k] : load(to) + result[k]);
      }
    }
  }
}

static void sum(const gradient *m, const task *t) {
  const i64 channels = t->x.channels, tiles = count_tiles(&t->grad);
  const i64 begin = tiles * t->slab / t->slabs, end = tiles * (t->slab + 1) / t->slabs;
  const planes inputs = planes_at(sums_of(m, t, round_up(t->grad.channels, PANEL)), TILES, channels);
  const planes grads = planes_at(end_of(inputs), TILES, PANEL), products = planes_at(end_of(grads), channels, PANEL);
  corner corners[TILES];
  for (i64 first = begin, count; first < end; first += count) {
    count = ceil_div(end - first, ceil_div(end - first, TILES));
    for (i64 i = 0; i < count; i++) {
      corners[i] = corner_of(&t->grad, first + i);
      transform_tile(&t->x, corners[i], m->down.padding, m->across.padding, from_row(inputs, i, 0));
    }
    for (i64 filter = 0; filter < t->grad.channels; filter += PANEL) {
      for (i64 i = 0; i < count; i++) transform_gradient(&t->grad, corners[i], filter, from_row(grads, i, 0));
      for (i64 point = 0, fetched = 0; point < POINTS; point++, fetched += channels / TILE_ROWS) {
        product p = {.rows = channels,
                     .columns = least(PANEL, t->grad.channels - filter),
                     .depth = count,
                     .a = inputs.first + point * inputs.point_stride,
                     .a_stride = 1,
                     .a_step = channels,
                     .b = grads.first + point * grads.point_stride,
                     .c = products.first + point * products.point_stride,
                     .c_stride = PANEL};
        if (first + count == end && fetched < PANEL) fetch_destination(&p, m, t, filter + fetched);
        m->panels->multiply(&p);
      }
      add_taps(products, channels, sums_of(m, t, filter), first == begin);
    }
  }
}

// Where few pixels have a gradient, many taps may have none at all, and must get exact zeros.
static int suits(const gradient *m) {
  const survey grads = survey_of(&m->grad, m->threads);
  const i64 count = m->grad.count * m->grad.channels * m->grad.height * m->grad.width;
  return is_measured(grads) && 16 * grads.count >= count && is_measured(survey_of(&m->x, m->threads));
}

const method kernel = {suits, sum};
