// 3x3 convolution of stride 1 by Winograd's method.
#include "convolution.h"
#include "winograd.h"

#define FEWEST_TAPS_PER_ZERO 256
#define CHANNELS 64  // of the filters that are transformed at a time
#define FEW_TILES 48
#define MANY_TILES 198
#define SIDE_BY_SIDE 16

INLINE void evaluate_filter(vec first, vec middle, vec last, vec *to, int to_step) {
  to[0] = first, to[3 * to_step] = last;
  to[to_step] = (first + last + middle) * 0.5f, to[2 * to_step] = (first + last - middle) * 0.5f;
}

INLINE void interpolate(const vec *s, vec *to, int to_step) {
  to[0] = s[0] + s[1] + s[2], to[to_step] = s[1] - s[2] + s[3];
}

// A transposed convolution is a plain one with its filters turned round, and this padding.
INLINE i64 padding(const convolution *m, window w) { return m->is_transposed ? 2 - w.padding : w.padding; }

static void transform_input(const convolution *m, const images *x, i64 tile, planes to) {
  transform_tile(x, corner_of(&m->out, tile), padding(m, m->down), padding(m, m->across), to);
}

// LANES channels of at most LANES filters.
static void transform_filters(const convolution *m, const float *from, i64 columns, planes to) {
  const images *w = &m->weight;
  vec taps[LANES * 9];
  if (w->pixel_stride == 1 && w->channel_stride == 9 && !m->is_transposed)
    m->panels->pack((float *)taps, LANES, (matrix){from, 1, w->image_stride}, 9 * LANES, columns);
  else
    for (int tap = 0; tap < 9; tap++) {
      const matrix part = {from + tap * w->pixel_stride, w->channel_stride, w->image_stride};
      m->panels->pack((float *)(taps + (m->is_transposed ? 8 - tap : tap)), 9 * LANES, part, LANES, columns);
    }

  for (int c = 0; c < LANES; c++) {
    const vec *g = taps + 9 * c;
    vec half[12], result[4];
    UNROLLED for (int j = 0; j < 3; j++) evaluate_filter(g[j], g[3 + j], g[6 + j], half + j, 3);
    float *point = to.first + c * to.row_stride;
    UNROLLED for (int i = 0; i < 4; i++) {
      evaluate_filter(half[3 * i], half[3 * i + 1], half[3 * i + 2], result, 1);
      UNROLLED for (int j = 0; j < 4; j++, point += to.point_stride) store(point, result[j]);
    }
  }
}

// Transformed filters lie a vector of filters after the other, so each is written as 16 streams.
static void transform_panel(const convolution *m, bank filters, i64 channel, i64 count, planes to) {
  for (i64 j = 0; j < filters.count; j += LANES)
    for (i64 c = 0; c < count; c += LANES) {
      const float *from = filters.first + j * m->weight.image_stride + (channel + c) * m->weight.channel_stride;
      transform_filters(m, from, least(LANES, filters.count - j), from_row(to, c, j));
    }
}

// The epilogue takes the two rows of outputs of some tiles that lie side by side.
static void finish_tiles(const convolution *m, range tiles, i64 filter, i64 columns, planes sums) {
  const images *out = &m->out;
  float rows[2][2 * SIDE_BY_SIDE * PANEL] __attribute__((aligned(64)));
  for (i64 tile = tiles.begin, count; tile < tiles.end; tile += count) {
    const corner at = corner_of(out, tile);
    count = least(least(tiles.end - tile, SIDE_BY_SIDE), ceil_div(out->width - at.column, 2));
    for (i64 t = 0; t < count; t++, sums.first += sums.row_stride)
      for (i64 j = 0; j < columns; j += LANES) {
        vec half[8], line[4], result[2];
        UNROLLED for (int k = 0; k < 4; k++) {
          UNROLLED for (int i = 0; i < 4; i++) line[i] = load(sums.first + (4 * i + k) * sums.point_stride + j);
          interpolate(line, half + k, 4);
        }
        UNROLLED for (int i = 0; i < 2; i++) {
          interpolate(half + 4 * i, result, 1);
          UNROLLED for (int k = 0; k < 2; k++) store(rows[i] + (2 * t + k) * PANEL + j, result[k]);
        }
      }
    for (i64 i = 0; i < least(2, out->height - at.row); i++)
      run_block(&m->finish, rows[i], PANEL, offset(out, at.image, at.row + i, at.column) + filter, out->pixel_stride,
                least(2 * count, out->width - at.column), columns);
  }
}

INLINE product product_at(int point, planes inputs, planes filters, planes sums, i64 tiles, i64 columns, i64 depth) {
  return (product){.rows = tiles,
                   .columns = round_up(columns, LANES),
                   .depth = depth,
                   .a = inputs.first + point * inputs.point_stride,
                   .a_stride = inputs.row_stride,
                   .a_step = 1,
                   .b = filters.first + point * filters.point_stride,
                   .c = sums.first + point * sums.point_stride,
                   .c_stride = sums.row_stride,
                   .addend_stride = sums.row_stride};
}

INLINE void fetch_next_point(product *p, planes filters) {
  p->ahead = (const char *)(p->b + filters.point_stride);
  p->ahead_step = least(64, 4 * PANEL / ceil_div(p->rows, TILE_ROWS)), p->ahead_jump = p->ahead_step * p->depth;
}

// Each tile fetches one of the pieces, from `piece` on, in which the next filters lie: a filter, or else a channel.
INLINE void fetch_next_filters(product *p, const images *w, const float *next, i64 piece) {
  const int by_filter = w->channel_stride == 9;
  const i64 apart = by_filter ? w->image_stride : w->channel_stride;
  if (w->pixel_stride != 1 || piece >= (by_filter ? PANEL : CHANNELS)) return;
  p->ahead = (const char *)(next + piece * apart), p->ahead_jump = 4 * apart;
  p->ahead_step = by_filter ? 4 * 9 : ceil_div(4 * 9 * PANEL + 64, p->depth);
}

// One panel among all the transformed filters.
INLINE planes panel_of(const convolution *m, float *all, i64 panel) {
  const i64 channels = m->weight.channels;
  return planes_at(all + panel * POINTS * planes_at(0, channels, PANEL).point_stride, channels, PANEL);
}

static void transform_all(const convolution *m, float *all) {
  const i64 vectors = m->weight.channels / LANES;
#pragma omp for
  for (i64 task = 0; task < m->groups * panels_in_group(m) * vectors; task++) {
    const i64 panel = task / vectors, channel = task % vectors * LANES;
    transform_panel(m, bank_of(m, panel), channel, LANES, from_row(panel_of(m, all, panel), channel, 0));
  }
}

// For large images, and for groups: the threads transform all filters together, then each takes a few tiles from start
// to end. It transforms them for several narrow groups at once.
static void with_shared_filters(const convolution *m, i64 tiles, float *scratch) {
  const i64 channels = m->weight.channels, together = least(m->groups, most(1, CHANNELS / channels));
  float *all = m->kept_transforms ? m->kept_transforms + HEADER : m->shared;
  if (!m->kept_transforms) transform_all(m, all);
  const planes inputs = planes_at(scratch, FEW_TILES, together * channels);
  const planes sums = planes_at(end_of(inputs), FEW_TILES, PANEL);
  const range mine = my_share(tiles);
  for (i64 first = mine.begin, count; first < mine.end; first += count) {
    count = least(mine.end - first, round_up(ceil_div(mine.end - first, ceil_div(mine.end - first, FEW_TILES)), 2));
    for (i64 panel = 0; panel < m->groups * panels_in_group(m); panel++) {
      const bank filters = bank_of(m, panel);
      if (panel % (together * panels_in_group(m)) == 0) {
        images x = m->x;
        x.first += filters.channel, x.channels = least(inputs.row_stride, x.channels - filters.channel);
        for (i64 i = 0; i < count; i++) transform_input(m, &x, first + i, from_row(inputs, i, 0));
      }
      const planes own = from_row(inputs, 0, filters.channel % inputs.row_stride),
                   transformed = panel_of(m, all, panel);
      for (int point = 0; point < POINTS; point++) {
        product p = product_at(point, own, transformed, sums, count, filters.count, channels);
        fetch_next_point(&p, transformed);
        m->panels->multiply(&p);
      }
      finish_tiles(m, (range){first, first + count}, filters.column, filters.count, sums);
    }
  }
}

// For small images with many filters: the threads transform all tiles together, then each takes a panel of filters,
// whose transforms never leave its cache.
static void with_shared_inputs(const convolution *m, i64 tiles, float *scratch) {
  const i64 channels = m->x.channels, panels = ceil_div(m->out.channels, PANEL);
  const planes inputs = planes_at(m->shared, tiles, channels + 16);
#pragma omp for
  for (i64 tile = 0; tile < tiles; tile++) transform_input(m, &m->x, tile, from_row(inputs, tile, 0));

  const i64 blocks = most(ceil_div(tiles, MANY_TILES), omp_get_num_threads() / panels),
            block = round_up(ceil_div(tiles, blocks), 2);
  const planes own = planes_at(scratch, CHANNELS, PANEL), sums = planes_at(end_of(own), block, PANEL);
  const images *w = &m->weight;
  const range mine = my_share(panels * blocks);
  for (i64 task = mine.begin; task < mine.end; task++) {
    const i64 filter = task / blocks * PANEL, columns = least(PANEL, m->out.channels - filter);
    const i64 first = task % blocks * block, count = least(block, tiles - first), turns = ceil_div(count, TILE_ROWS);
    const planes filters = m->kept_transforms ? panel_of(m, m->kept_transforms + HEADER, task / blocks) : own;
    for (i64 channel = 0, depth; channel < channels && count > 0; channel += depth) {
      depth = m->kept_transforms ? channels : least(CHANNELS, channels - channel);
      if (!m->kept_transforms) transform_panel(m, bank_of(m, task / blocks), channel, depth, own);
      const int is_last = channel + depth == channels;
      const float *next =
          w->first + (filter + is_last * PANEL) * w->image_stride + !is_last * (channel + depth) * w->channel_stride;
      for (i64 point = 0; point < POINTS; point++) {
        product p = product_at(point, from_row(inputs, first, channel), filters, sums, count, columns, depth);
        p.addend = channel ? p.c : 0;
        if (m->kept_transforms) fetch_next_point(&p, filters);
        else fetch_next_filters(&p, w, next, point * turns);
        m->panels->multiply(&p);
      }
    }
    finish_tiles(m, (range){first, first + count}, filter, columns, sums);
  }
}

static int filters_allow_winograd(const convolution *m) {
  const i64 filters = m->out.channels, length = 9 * m->weight.channels;
  const survey taps = survey_of(&(images){m->weight.first, 1, length, filters, 1, 0, 1, length, 0}, m->threads);
  // A filter that was masked or made by hand must ignore the pixels under its zeros.
  return is_moderate(taps) && (filters * length - taps.count) * FEWEST_TAPS_PER_ZERO <= taps.count;
}

int kernel(const convolution *m) {
  int held = held_in(m->kept_transforms);
  if (held == NOTHING_YET) {
    held = filters_allow_winograd(m) ? PACKED : UNSUITED;
    if (m->kept_transforms && held == PACKED) {
#pragma omp parallel num_threads(m->threads)
      transform_all(m, m->kept_transforms + HEADER);
    }
    if (m->kept_transforms) mark(m->kept_transforms, held);
  }
  if (held == UNSUITED || !is_measured(survey_of(&m->x, m->threads))) return m->direct(m);
  const i64 tiles = count_tiles(&m->out);
#pragma omp parallel num_threads(m->threads)
  {
    float *scratch = m->scratch + omp_get_thread_num() * m->scratch_floats;
    (m->shares_filters ? with_shared_filters : with_shared_inputs)(m, tiles, scratch);
  }
  return 0;
}
