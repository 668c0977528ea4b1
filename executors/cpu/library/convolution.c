// Convolution as a matrix product whose rows, the patches of the input, are read where they lie.
//
// The outputs are cut into rectangles in which the same taps of the window meet a pixel: the middle, each edge and each
// corner, and in a transposed convolution each remainder by the stride. So no padding is stored or multiplied.
#include "convolution.h"

#define BAND 48             // pixels whose sums are finished together
#define MOST_COLUMNS 256    // of a block of panels, which each band meets before the next band is read
#define BLOCK_FLOATS 65536  // the same block's size, unless a single panel is larger
#define DEEPEST 1152        // rows of a panel that a band's tiles go through in turn
#define OWN_PIXELS \
  192  // with as many for each thread, threads share out pixels, which stay in one cache between layers

// Along one axis: evenly spaced outputs that use the same taps. The first reads `source` through `tap`.
typedef struct {
  i64 first, step, count;
  i64 source, source_step;
  i64 tap, tap_step, taps, spread;  // `spread` is the distance in the input between those taps
} span;

static span span_from(window w, int is_transposed, i64 inputs, i64 outputs, i64 first) {
  const i64 step = is_transposed ? w.stride : 1;
  span s = {first, step, ceil_div(outputs - first, step), .source_step = w.stride / step, .tap_step = 1, .spread = 1};
  for (i64 tap = 0; tap < w.size; tap++) {
    i64 source = is_transposed ? first + w.padding - tap * w.dilation : first_tap(w, first) + tap * w.dilation;
    if (source % step || (source /= step) >= inputs) continue;
    s.count = least(s.count, ceil_div(source < 0 ? -source : inputs - source, s.source_step));
    if (source < 0) continue;
    if (s.taps == 0) s.tap = tap, s.source = source;
    if (s.taps++ == 1) s.tap_step = tap - s.tap, s.spread = source - s.source;
  }
  return s;
}

// Where the next span starts, or `outputs` after the last.
static i64 after(span s, i64 outputs) {
  const i64 next = s.first + s.count * s.step, remainder = s.first % s.step + 1;
  return next < outputs ? next : remainder < s.step ? least(remainder, outputs) : outputs;
}

// A panel's rows are [tap][channel].
INLINE i64 panel_floats(const convolution *m) { return m->down.size * m->across.size * m->weight.channels * PANEL; }

INLINE void fetch(const float *from, i64 floats) {
  for (i64 at = 0; at < floats; at += 16) __builtin_prefetch(from + at, 0, 2);
}

static void pack_panel(const convolution *m, float *to, bank filters) {
  const images *w = &m->weight;
  const i64 taps = w->height * w->width, columns = filters.count;
  const float *from = filters.first;
  if (taps == 1 || w->pixel_stride != 1 || w->channel_stride != taps) {
    const i64 step = w->channel_stride == 1 ? w->channels : LANES;
    for (i64 c = 0; c < w->channels; c += step)
      for (i64 tap = 0; tap < taps; tap++) {
        const matrix part = {from + c * w->channel_stride + tap * w->pixel_stride, w->channel_stride, w->image_stride};
        for (i64 next = tap; next < step && w->image_stride == taps; next += taps)
          fetch(from + (c + step + next) * w->channel_stride, taps * columns);
        m->panels->pack(to + (tap * w->channels + c) * PANEL, PANEL, part, least(step, w->channels - c), columns);
      }
    return;
  }
  // Each filter is [channel][tap], so it is transposed in that order, and its rows are then dealt out.
  float rows[64 * PANEL] __attribute__((aligned(64)));
  for (i64 first = 0, tap = 0, c = 0; first < w->channels * taps; first += 64) {
    const i64 taken = least(64, w->channels * taps - first);
    for (i64 j = 0; j < columns; j++) fetch(from + j * w->image_stride + first + 128, 64);
    m->panels->pack(rows, PANEL, (matrix){from + first, 1, w->image_stride}, taken, columns);
    for (i64 r = 0; r < taken; r++) {
      float *row = to + (tap * w->channels + c) * PANEL;
      UNROLLED for (int j = 0; j < PANEL; j += LANES) store(row + j, load(rows + r * PANEL + j));
      if (++tap == taps) tap = 0, c++;
    }
  }
}

// Consecutive panels, and where one band's sums for them go.
typedef struct {
  i64 panels;
  const float *packed;
  float *sums;
  i64 stride;
  bank banks[MOST_COLUMNS / PANEL];
} block;

// `patches` has the rows and the stretches of one band.
static void multiply(const convolution *m, const block *b, const product *patches) {
  const i64 step = m->depthwise ? patches->stretches : most(1, DEEPEST / patches->depth);
  product p = *patches;
  if (!p.stretches) __builtin_memset(b->sums, 0, 4 * p.rows * b->stride);
  for (i64 at = 0; at < b->panels; at++) {
    const bank *filters = b->banks + at;
    p.columns = m->depthwise ? filters->count : round_up(filters->count, LANES);  // the next overwrites the excess
    p.a = m->x.first + filters->channel, p.b = b->packed + at * panel_floats(m);
    p.c = b->sums + filters->column - b->banks->column;
    for (i64 first = 0; first < patches->stretches; first += step) {
      p.stretch_offsets = patches->stretch_offsets + first, p.panel_offsets = patches->panel_offsets + first;
      p.stretches = least(step, patches->stretches - first), p.addend = first ? p.c : 0;
      (m->depthwise ?: m->panels->multiply)(&p);
      if (p.ahead) p.ahead += p.ahead_jump * ceil_div(p.rows, TILE_ROWS);
    }
  }
}

// The epilogue takes as many rows at once as are evenly spaced in the output.
static void finish(const convolution *m, const block *b, const i64 *targets, i64 rows) {
  const i64 columns = b->banks[b->panels - 1].column + b->banks[b->panels - 1].count - b->banks->column;
  for (i64 first = 0, end; first < rows; first = end) {
    const i64 step = first + 1 < rows ? targets[first + 1] - targets[first] : 0;
    for (end = first + 1; end < rows && targets[end] - targets[end - 1] == step;) end++;
    run_block(&m->finish, b->sums + first * b->stride, b->stride, targets[first] + b->banks->column, step, end - first,
              columns);
  }
}

// One of `parts` shares of a rectangle, which goes through all the images.
static void convolve(const convolution *m, const block *b, span down, span across, i64 part, i64 parts) {
  const images *x = &m->x, *out = &m->out;
  i64 sources[BAND], targets[BAND], stretch_offsets[down.taps * across.taps + 1],
      panel_offsets[down.taps * across.taps + 1];
  // The taps along a row of the window may be neighbours both in the input and in the panel.
  const int are_joined = !m->depthwise && across.tap_step == 1 && across.spread * x->pixel_stride == m->weight.channels;
  const i64 joined = are_joined ? most(1, across.taps) : 1;
  product p = {.depth = joined * m->weight.channels,
               .a_step = 1,
               .c_stride = b->stride,
               .addend_stride = b->stride,
               .row_offsets = sources,
               .stretch_offsets = stretch_offsets,
               .panel_offsets = panel_offsets};
  for (i64 i = 0; i < down.taps; i++)
    for (i64 j = 0; j < across.taps; j += joined, p.stretches++) {
      const i64 tap = (down.tap + i * down.tap_step) * m->across.size + across.tap + j * across.tap_step;
      stretch_offsets[p.stretches] = i * down.spread * x->row_stride + j * across.spread * x->pixel_stride;
      panel_offsets[p.stretches] = tap * m->weight.channels * PANEL;
    }

  const i64 pixels = out->count * down.count * across.count, begin = pixels * part / parts;
  i64 image = begin / across.count / down.count, i = begin / across.count % down.count, j = begin % across.count;
  const int is_streamed =
      p.stretches && 2 * across.count * across.step > out->width && p.depth * p.stretches <= DEEPEST;
  for (i64 fetched = 0, left = pixels * (part + 1) / parts - begin; left > 0; left -= p.rows) {
    p.rows = left < BAND + TILE_ROWS && left > BAND ? BAND / 2 : least(BAND, left);
    for (i64 r = 0; r < p.rows; r++) {
      sources[r] = offset(x, image, down.source + i * down.source_step, across.source + j * across.source_step);
      targets[r] = offset(out, image, down.first + i * down.step, across.first + j * across.step);
      if (++j == across.count) j = 0, i++;
      if (i == down.count) i = 0, image++;
    }
    if (is_streamed) {  // the products fetch what the next band will read
      const i64 reach = sources[p.rows - 1] + most(0, stretch_offsets[p.stretches - 1]) + p.depth +
                        BAND * across.source_step * x->pixel_stride;
      const i64 tiles = ceil_div(p.rows, TILE_ROWS) * b->panels;
      fetched = most(fetched, sources[p.rows - 1]);
      p.ahead = (const char *)(x->first + fetched);
      p.ahead_jump =
          least(4 * ceil_div(most(0, reach - fetched), tiles), (m->depthwise ? 256 : 32) * p.depth * p.stretches);
      p.ahead_step = ceil_div(p.ahead_jump, p.depth * p.stretches), fetched += p.ahead_jump * tiles / 4;
    }
    multiply(m, b, &p);
    finish(m, b, targets, p.rows);
  }
}

static void run_task(const convolution *m, range panels, i64 part, i64 parts, float *scratch) {
  const i64 count = panels.end - panels.begin;
  float *packed =
      m->kept_panels ? m->kept_panels + HEADER + panels.begin * panel_floats(m) : scratch + BAND * (MOST_COLUMNS + 16);
  block b = {count, packed, scratch, count * PANEL + 16};
  for (i64 at = 0; at < count; at++) {
    b.banks[at] = bank_of(m, panels.begin + at);
    if (!m->kept_panels) pack_panel(m, packed + at * panel_floats(m), b.banks[at]);
  }
  for (i64 row = 0; row < m->out.height;) {
    const span down = span_from(m->down, m->is_transposed, m->x.height, m->out.height, row);
    for (i64 column = 0; column < m->out.width;) {
      const span across = span_from(m->across, m->is_transposed, m->x.width, m->out.width, column);
      convolve(m, &b, down, across, part, parts);
      column = after(across, m->out.width);
    }
    row = after(down, m->out.height);
  }
}

int kernel(const convolution *m) {
  const i64 pixels = m->out.count * m->out.height * m->out.width, panels = m->groups * panels_in_group(m);
  if (m->kept_panels && held_in(m->kept_panels) == NOTHING_YET) {
    for (i64 panel = 0; panel < panels; panel++)
      pack_panel(m, m->kept_panels + HEADER + panel * panel_floats(m), bank_of(m, panel));
    mark(m->kept_panels, PACKED);
  }
  const i64 block_panels = least(MOST_COLUMNS / PANEL, most(1, BLOCK_FLOATS / panel_floats(m)));
#pragma omp parallel num_threads(m->threads) if ((pixels + 24) * panels * (panel_floats(m) + 16 * PANEL) > 262144)
  {
    const i64 team = omp_get_num_threads();
    const i64 parts = pixels >= OWN_PIXELS * team ? team : row_parts(pixels, panels, team, 0.25f, block_panels);
    const range mine = my_share(parts * panels);
    for (i64 task = mine.begin, taken; task < mine.end; task += taken) {
      const i64 panel = task % panels, left = least(mine.end - task, panels - panel);
      taken = ceil_div(left, ceil_div(left, block_panels));
      run_task(m, (range){panel, panel + taken}, task / panels, parts,
               m->scratch + omp_get_thread_num() * m->scratch_floats);
    }
  }
  return 0;
}
